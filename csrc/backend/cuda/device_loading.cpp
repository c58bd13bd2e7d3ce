// How a CudaDevice settles its options, packs a model's weights and sizes its pool.
#include <algorithm>
#include <array>
#include <cmath>

#include "backend/cuda/device.h"
#include "backend/cuda/rotations.h"
#include "backend/formats.h"
#include "backend/pool_size.h"
#include "base/fail.h"
#include "base/machine.h"

namespace reasoning_core::cuda {
namespace {

// Raise this with any change to the order or the rounding of the arithmetic.
constexpr int kKernelVersion = 2;
// These rows are enough to reach the arithmetic's peak, and few enough to keep decoding smooth.
constexpr int kPrefillChunk = 1024;
constexpr int kFreeRows = 128;
constexpr std::size_t kWaveBytes = std::size_t{256} << 20;

}  // namespace

std::size_t wave_bytes_for(const Gpu& gpu) { return std::min(kWaveBytes, gpu.memory_bytes / 256); }

DeviceSettings settle_device(const Gpu& gpu, const ModelSpec& spec, const Weights& weights,
                             const EngineOptions& options) {
  return {.gpu = gpu,
          .threads = options.threads.value_or(read_machine_limits().threads()),
          .step_rows = options.max_batch + options.prefill_chunk.value_or(kPrefillChunk),
          .batch = options.max_batch,
          .wave_bytes = wave_bytes_for(gpu),
          .kv_cache_bytes = options.kv_cache_bytes,
          .host_cache_bytes = options.host_cache_bytes,
          .host_numa_node = options.host_numa_node,
          .has_disk = !options.disk_cache.empty(),
          .has_remote = options.remote_store != nullptr,
          .weights = LoadPlan(weights, options),
          .kv_dtype = options.kv_dtype,
          .operands = multiplies_bfloat16(spec, options) ? OperandType::kBf16 : OperandType::kF16,
          .warn = or_stderr(options.on_warning)};
}

CudaDevice::CudaDevice(const ModelSpec& spec, const DeviceSettings& settings)
    : spec_(spec),
      settings_(settings),
      ropes_(spec),
      pages_(spec, reasoning_core::kv_format(settings.kv_dtype)),
      io_(stream_),
      queue_(stream_, settings.gpu),
      products_(spec, settings.gpu, settings.operands, queue_),
      router_(spec, queue_),
      attention_(spec, pages_.format(), settings.gpu, settings.wave_bytes),
      recurrence_(spec_),
      sampler_(spec.vocab_size) {
  start_loading();
}

void CudaDevice::start_loading() {
  packer_.emplace(settings_.weights, settings_.operands, settings_.threads, stream_, weights_);
  key_biases_.assign(spec_.layers.size(), {});
  rotations_.clear();
  frequencies_.clear();
  for (const Rope& rope : ropes_.distinct) frequencies_.push_back(load_vector(rope.frequencies));
}

void CudaDevice::check_room(const Weights& weights, Precision precision) const {
  make_current();
  check_room_for_update(weights, precision, packed_bytes, weights_.bytes_on_gpu(), free_memory());
}

void CudaDevice::drop_weights() {
  make_current();
  stream_.wait();
  packer_.reset();
  weights_ = {};
}

void CudaDevice::start_reloading(const Weights& weights, Precision precision) {
  drop_weights();
  settings_.weights = LoadPlan(weights, {.weights = precision});
  start_loading();
}

void CudaDevice::sleep() {
  make_current();
  stream_.wait();
  pages_.release();
  weights_.move_to_host(stream_);
}

void CudaDevice::wake() {
  make_current();
  weights_.move_to_gpu(stream_);
  pages_.allocate(pages_.slots());
}

// A step may have been abandoned on its way.
CudaDevice::~CudaDevice() { cudaStreamSynchronize(stream_.get()); }

BackendInfo CudaDevice::info() const {
  const bool is_bf16 = settings_.operands == OperandType::kBf16;
  return {.device = concat("cuda:", settings_.gpu.ordinal),
          .arithmetic_id =
              arithmetic_id(concat("cuda-", settings_.gpu.arithmetic, is_bf16 ? "-in_bf16" : ""),
                            spec_, settings_.weights, pages_.format(), kKernelVersion),
          .threads = 1,
          .prefill_chunk = kPrefillChunk,
          .free_rows = kFreeRows,
          .costs = ModelCosts(spec_),
          .pool_pages = pages_.slots(),
          .host_pages = host_pages_,
          .page_bytes = pages_.page_bytes(),
          .weight_bytes = weights_.bytes(),
          .parts = layout().parts(),
          .largest_weight = largest_weight(settings_.operands)};
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): the packer lasts until finish_loading().
CudaDevice::Matrix CudaDevice::pack_segments(std::span<const Segment> segments) {
  std::vector<Products::PackedSegment> matrix;
  for (const Segment& segment : segments) {
    matrix.push_back({packer_->stacked(segment), segment.first_output});
    products_.allow_for(segment.encoding);
  }
  return weights_.keep(std::move(matrix));
}

CudaDevice::Matrix CudaDevice::load(std::initializer_list<const Linear*> stacked_parts) {
  return pack_segments(settings_.weights.segments_of(stacked_parts));
}

CudaDevice::Matrix CudaDevice::load_gated(const Linear& gate, const Linear& up) {
  const std::vector<Segment> segments = settings_.weights.segments_of(std::array{&gate, &up});
  if (segments.size() > 1) return pack_segments(segments);
  products_.allow_for(segments[0].encoding);
  return weights_.keep(std::vector{Products::PackedSegment{packer_->gated(segments[0]), 0}});
}

// A segment of two parts is a gate and its up projection.
Products::Table CudaDevice::pack_table(std::span<const Segment> segments) {
  packer_->expect(segments);
  Products::Table table;
  for (const Segment& segment : segments) {
    const PackedMatrix& matrix = table.on_host.emplace_back(
        segment.parts.size() == 2 ? packer_->gated(segment) : packer_->stacked(segment));
    if (std::ranges::count(table.kinds, matrix.format, &PackedMatrix::format) == 0)
      table.kinds.push_back(matrix);
    table.any_order = table.any_order || matrix.order;
  }
  table.matrices = packer_->upload(table.on_host);
  table.count = count_of(table.on_host);
  return table;
}

CudaDevice::MatrixSet CudaDevice::load_set(std::span<const Linear* const> matrices) {
  std::vector<Segment> segments;
  for (const Linear* matrix : matrices)
    segments.push_back(settings_.weights.segments_of(std::array{matrix}).front());
  return weights_.keep(std::vector{pack_table(segments)});
}

// If any gate differs in encoding from its up projection, all the gates lie apart.
CudaDevice::MatrixSet CudaDevice::load_gated_set(std::span<const Linear* const> gates,
                                                 std::span<const Linear* const> ups) {
  std::vector<Segment> pairs;
  for (std::size_t i = 0; i < gates.size(); ++i) {
    std::vector<Segment> segments = settings_.weights.segments_of(std::array{gates[i], ups[i]});
    if (segments.size() > 1)
      return weights_.keep(std::vector{load_set(gates).front(), load_set(ups).front()});
    pairs.push_back(std::move(segments.front()));
  }
  return weights_.keep(std::vector{pack_table(pairs)});
}

void CudaDevice::load_key_bias(int layer, const std::vector<float>& bias) {
  const auto& spec = std::get<AttentionSpec>(spec_.layers[layer].mixer);
  const int padded = padded_dim(spec);
  const int rotated = spec.rope ? count_of(spec.rope->frequencies) : spec.head_dim / 2;
  KeyBias& own = key_biases_[layer];
  std::vector<float> paired(spec.kv_heads * padded);
  for (int i = 0; i < count_of(paired); ++i) {
    const int dim = paired_dim(padded, spec.head_dim, rotated, i % padded);
    if (dim >= 0) paired[i] = bias[i / padded * spec.head_dim + dim];
    own.peak = std::max<double>(own.peak, std::abs(paired[i]));
  }
  own.values = packer_->upload(paired);
  if (!spec.rope) return;
  const Half*& table = rotations_[{ropes_.of_layer[layer], padded}];
  if (!table)
    table =
        packer_->upload(rotation_table(*spec.rope, padded, pages_for(spec_.context_length) + 1));
  own.rotations = table;
}

void CudaDevice::load_recurrent(int layer, const RecurrentVectors& vectors) {
  recurrence_.load(layer, layout().recurrent(layer), vectors, *packer_);
}

CudaDevice::Vector CudaDevice::load_vector(std::vector<float> values) {
  return packer_->vector(std::move(values));
}
// NOLINTEND(bugprone-unchecked-optional-access)

// The pool comes last, so that it is sized from what is really left.
void CudaDevice::finish_loading(const std::function<void(int, int)>& reserve_buffers) {
  const int rows = std::max(settings_.step_rows, LaunchQueue::end_of_range(settings_.batch));
  reserve_buffers(rows, rows);
  reserve_rows(rows);
  sampler_.reserve(rows, stream_);
  stream_.wait();
  packer_.reset();
  settings_.weights.finish();
  if (pages_.slots() == 0) allocate_pool();
}

void CudaDevice::allocate_pool() {
  // Graphs, kernels that load on first use and the rest of the process need some too.
  const std::size_t spare = free_memory();
  pages_.allocate(pool_pages(pages_.page_bytes(), layout().parts(), settings_.kv_cache_bytes,
                             spare / 10 * 9, spare));
  allocate_host_pool();
}

// Containers and virtual machines often pin less than they have. A size that the user chose is then
// refused, and the default is halved until it fits.
void CudaDevice::allocate_host_pool() {
  const std::size_t page = pages_.page_bytes();
  const std::size_t host_free = read_machine_limits().memory_bytes;
  const std::size_t usual = std::min(host_free / 4, page * pages_.slots());
  const int wanted = host_pages(page, settings_.host_cache_bytes.value_or(usual), host_free);
  const int staging = staging_slots(page, settings_.has_disk, settings_.has_remote);
  host_pages_ = wanted;
  while (!pages_.allocate_on_host(host_pages_ + staging, settings_.host_numa_node)) {
    if (settings_.host_cache_bytes || host_pages_ == 0) {
      fail(ErrorCode::kCapacity, "cannot pin ", format_bytes(page * (host_pages_ + staging)),
           " of host memory. Lower host_cache, or raise the limit that `ulimit -l` shows.");
    }
    host_pages_ /= 2;
  }
  if (host_pages_ == wanted) return;
  settings_.warn(concat("the host cache is ", format_bytes(page * host_pages_), ", since ",
                        format_bytes(page * wanted),
                        " could not be pinned. Setting host_cache silences this."));
}

}  // namespace reasoning_core::cuda
