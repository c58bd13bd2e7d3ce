#include "model/given_tensors.h"

#include <algorithm>
#include <cstring>
#include <list>
#include <mutex>
#include <utility>

#include "base/fail.h"
#include "model/dlpack.h"
#include "model/text_model.h"

namespace reasoning_core {
namespace {

constexpr int kMostDimensions = 8;
constexpr double kMostTensorBytes = 0x1p46;

// Backends read a row at a time, and each copy from a GPU has a high fixed cost. So this copies
// whole chunks, and keeps the latest few.
class GpuChunks {
 public:
  explicit GpuChunks(ReadGpuMemory copy) : copy_(copy) {}

  // Reads from `offset` in the `memory` of one tensor.
  void read(int ordinal, std::span<const std::byte> memory, std::size_t offset, std::size_t bytes,
            std::byte* out) {
    for (const std::size_t end = offset + bytes; offset < end;) {
      const std::size_t start = offset / kChunkBytes * kChunkBytes;
      const auto chunk =
          find(ordinal, memory.subspan(start, std::min(kChunkBytes, memory.size() - start)));
      const std::size_t piece = std::min(end, start + kChunkBytes) - offset;
      out = std::copy_n(chunk->data() + (offset - start), piece, out);
      offset += piece;
    }
  }

 private:
  static constexpr std::size_t kChunkBytes = std::size_t{4} << 20;
  static constexpr std::size_t kMostChunks = 16;
  using Bytes = std::shared_ptr<std::vector<std::byte>>;

  Bytes find(int ordinal, std::span<const std::byte> memory) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find_if(chunks_, [&](const auto& chunk) {
      return chunk.first == memory.data() && chunk.second->size() == memory.size();
    });
    if (found != chunks_.end()) {
      chunks_.splice(chunks_.begin(), chunks_, found);
      return found->second;
    }
    if (chunks_.size() == kMostChunks) chunks_.pop_back();
    const auto bytes = std::make_shared<std::vector<std::byte>>(memory.size());
    copy_(ordinal, memory.data(), memory.size(), bytes->data());
    return chunks_.emplace_front(memory.data(), bytes).second;
  }

  ReadGpuMemory copy_;
  std::mutex mutex_;
  // Each has its address on the GPU. The one that was used last comes first.
  std::list<std::pair<const std::byte*, Bytes>> chunks_;
};

// Returns safetensors' name for the type, or a description of a type that has none here.
std::string type_of(const DlTensor& tensor) {
  using enum DlTensor::TypeCode;
  const int bits = tensor.bits * tensor.lanes;
  if (tensor.code == kInt) return concat("I", bits);
  if (tensor.code == kUnsigned) return concat("U", bits);
  if (tensor.code == kFloat && tensor.lanes == 1) return concat("F", bits);
  if (tensor.code == kBfloat) return concat("BF", bits);
  if (tensor.code == kFloat8E4M3 && bits == 8) return "F8_E4M3";
  if (tensor.code == kFloat8E8M0 && bits == 8) return "F8_E8M0";
  return concat("DLPack code ", static_cast<int>(tensor.code));
}

// A view has a tensor's elements as runs that are each compact in memory. A compact tensor is one
// run, and a transposed one has a run for each element.
struct View {
  struct Axis {
    std::int64_t size, stride_bytes;
  };

  View(const DlTensor& tensor, std::int64_t element_bytes) : run_bytes(element_bytes) {
    std::int64_t lowest = 0;
    std::int64_t highest = 0;
    for (int axis = tensor.dimensions - 1; axis >= 0; --axis) {
      const std::int64_t size = tensor.shape[axis];
      const std::int64_t stride = tensor.strides ? tensor.strides[axis] * element_bytes : run_bytes;
      if (size == 1 || (axes.empty() && stride == run_bytes)) {
        run_bytes *= size;
        continue;
      }
      axes.push_back({size, stride});
      (stride < 0 ? lowest : highest) += (size - 1) * stride;
    }
    first_offset = -lowest;
    memory = {static_cast<const std::byte*>(tensor.data) + tensor.byte_offset + lowest,
              static_cast<std::size_t>(highest - lowest + run_bytes)};
  }

  // Calls `copy(offset in memory, bytes, out)` for each piece of a range in row-major order.
  template <class Copy>
  void gather(std::int64_t offset, std::int64_t bytes, std::byte* out, const Copy& copy) const {
    for (const std::int64_t end = offset + bytes; offset < end;) {
      std::int64_t place = first_offset + offset % run_bytes;
      std::int64_t run = offset / run_bytes;
      for (const auto [size, stride_bytes] : axes) {
        place += run % size * stride_bytes;
        run /= size;
      }
      const std::int64_t piece = std::min(end - offset, run_bytes - offset % run_bytes);
      copy(place, piece, out);
      offset += piece;
      out += piece;
    }
  }

  std::int64_t run_bytes;
  // These are the axes along which the runs lie, with the innermost first.
  std::vector<Axis> axes;
  // This spans all the elements, and the first of them is at `first_offset`.
  std::span<const std::byte> memory;
  std::int64_t first_offset = 0;
};

class GivenTensors final : public StoredTensors {
 public:
  GivenTensors(std::span<const NamedTensor> tensors, ReadGpuMemory read_gpu_memory)
      : chunks_(std::make_shared<GpuChunks>(read_gpu_memory)) {
    for (const NamedTensor& tensor : tensors) {
      if (!tensor.dl_tensor) fail(ErrorCode::kArgument, "the tensor ", tensor.name, " is null");
      if (tensor.name.find(".lora_") != std::string::npos) {
        fail(ErrorCode::kModel, "the tensor ", tensor.name, " belongs to an adapter. Merge the ",
             "adapter first, or save it and update from its folder.");
      }
      if (!tensors_.emplace(tensor.name, tensor).second)
        fail(ErrorCode::kArgument, "the tensor ", tensor.name, " is given twice");
    }
    tensors_ = text_model_in(tensors_);
  }

  bool contains(const std::string& name) const override { return tensors_.contains(name); }

  StoredTensor get(const std::string& name) const override {
    if (!contains(name)) report_missing(name);
    const NamedTensor& named = tensors_.at(name);
    const DlTensor& given = *static_cast<const DlTensor*>(named.dl_tensor);
    StoredTensor tensor{.label = concat("the tensor ", named.name),
                        .type = type_of(given),
                        .shape = {},
                        .bytes = 0,
                        .read = {}};
    read_shape(given, tensor);
    if (tensor.bytes > 0) tensor.read = reader_of(given, tensor);
    return tensor;
  }

 private:
  // Wrappers such as DistributedDataParallel and torch.compile put a prefix before every name.
  [[noreturn]] void report_missing(const std::string& name) const {
    for (const auto& [given, tensor] : tensors_) {
      if (!given.ends_with(concat(".", name))) continue;
      fail(ErrorCode::kModel, "the update has no tensor ", name, ", though it has ", given,
           ". Give the tensors of the model itself, and not of its wrapper.");
    }
    fail(ErrorCode::kModel, "the update has no tensor ", name, ". It needs all of the model's.");
  }

  static void read_shape(const DlTensor& given, StoredTensor& tensor) {
    if (given.dimensions < 0 || given.dimensions > kMostDimensions ||
        (given.dimensions > 0 && !given.shape))
      tensor.reject("has no valid shape");
    tensor.shape.assign(given.shape, given.shape + given.dimensions);
    auto bytes = static_cast<double>(element_bytes(tensor.type));
    for (const std::int64_t size : tensor.shape) {
      bytes *= static_cast<double>(size);
      if (size < 0 || bytes > kMostTensorBytes) tensor.reject("has no valid shape");
    }
    tensor.bytes = static_cast<std::size_t>(bytes);
  }

  ReadBytes reader_of(const DlTensor& given, const StoredTensor& tensor) const {
    using enum DlTensor::DeviceType;
    const bool on_gpu = given.device_type == kCuda || given.device_type == kCudaManaged;
    if (!on_gpu && given.device_type != kCpu && given.device_type != kCudaHost)
      tensor.reject("is neither on the CPU nor on an NVIDIA GPU");
    if (!given.data) tensor.reject("has no data");
    return [view = View(given, static_cast<std::int64_t>(element_bytes(tensor.type))),
            chunks = on_gpu ? chunks_ : nullptr,
            ordinal = given.device_id](std::uint64_t offset, std::size_t bytes, void* out) {
      view.gather(static_cast<std::int64_t>(offset), static_cast<std::int64_t>(bytes),
                  static_cast<std::byte*>(out),
                  [&](std::size_t place, std::size_t piece, std::byte* to) {
                    if (chunks) {
                      chunks->read(ordinal, view.memory, place, piece, to);
                    } else {
                      std::memcpy(to, &view.memory[place], piece);
                    }
                  });
    };
  }

  std::map<std::string, NamedTensor> tensors_;
  std::shared_ptr<GpuChunks> chunks_;
};

}  // namespace

std::unique_ptr<StoredTensors> open_given_tensors(std::span<const NamedTensor> tensors,
                                                  ReadGpuMemory read_gpu_memory) {
  return std::make_unique<GivenTensors>(tensors, read_gpu_memory);
}

}  // namespace reasoning_core
