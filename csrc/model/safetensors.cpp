#include "model/safetensors.h"

#include <bit>
#include <map>

#include "base/file.h"
#include "model/json.h"
#include "model/text_model.h"

namespace reasoning_core {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

// The safetensors format itself sets this limit.
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;

// A Shard is one safetensors file, which consists of a 64-bit header length, a JSON header, and the
// tensors' data.
class Shard {
 public:
  explicit Shard(const std::filesystem::path& path)
      : file_(std::make_shared<File>(path)), name_(path.string()) {
    std::uint64_t header_bytes = 0;
    file_->read(0, sizeof header_bytes, &header_bytes);
    if (header_bytes > kMaxHeaderBytes) {
      fail(ErrorCode::kModel, name_, " is not a safetensors file. If it came from git, ",
           "run `git lfs pull`; otherwise download it again.");
    }
    data_start_ = sizeof header_bytes + header_bytes;
    require_size(data_start_);
    std::string text(header_bytes, '\0');
    file_->read(sizeof header_bytes, text.size(), text.data());
    header_ = parse_json(text, name_);
    header_.erase("__metadata__");
    for (const auto& [name, entry] : header_.items()) {
      require_size(data_start_ + byte_range(Fields(entry, name_)).second);
    }
  }

  const Json& header() const { return header_; }

  StoredTensor get(const std::string& name) const {
    if (!header_.contains(name)) fail(ErrorCode::kModel, name_, " has no tensor ", name);
    const Fields entry(header_[name], concat(name_, ": ", name));
    const auto [begin, end] = byte_range(entry);
    StoredTensor tensor{.label = entry.source(),
                        .type = entry.required(entry.text("dtype"), "dtype"),
                        .shape = {},
                        .bytes = end - begin,
                        .read = [file = file_, start = data_start_ + begin](
                                    std::uint64_t offset, std::size_t bytes, void* out) {
                          file->read(start + offset, bytes, out);
                        }};
    // A double cannot overflow here, and is exact for the size of any real file.
    auto expected = static_cast<double>(element_bytes(tensor.type));
    for (const Json& size : entry.array("shape")) {
      tensor.shape.push_back(entry.as_integer(size, "each size in its shape", 0, INT32_MAX));
      expected *= static_cast<double>(tensor.shape.back());
    }
    if (element_bytes(tensor.type) > 0 && expected != static_cast<double>(tensor.bytes)) {
      tensor.reject(concat("is damaged: its data is ", tensor.bytes,
                           " bytes long, which does not fit its shape ",
                           format_shape(tensor.shape)));
    }
    return tensor;
  }

 private:
  static std::pair<std::uint64_t, std::uint64_t> byte_range(const Fields& entry) {
    const Json& range = entry.array("data_offsets");
    if (range.size() == 2 && range[0].is_number_unsigned() && range[1].is_number_unsigned()) {
      const auto begin = range[0].get<std::uint64_t>();
      const auto end = range[1].get<std::uint64_t>();
      if (begin <= end && end <= INT64_MAX) return {begin, end};
    }
    entry.reject("data_offsets", "a begin and an end", range);
  }

  void require_size(std::uint64_t bytes) const {
    if (bytes > file_->size()) {
      fail(ErrorCode::kModel, name_, " is cut short: expected at least ", bytes, " bytes, found ",
           file_->size(), ". Download it again.");
    }
  }

  std::shared_ptr<File> file_;
  std::string name_;
  Json header_;
  std::uint64_t data_start_ = 0;
};

// A Place says where a tensor is stored, and under what name.
struct Place {
  std::string file, name;
};
using Listing = std::map<std::string, Place>;

Listing read_index(const std::filesystem::path& path) {
  const Json index = read_json(path);
  const Fields files = Fields(index, path.string()).object("weight_map");
  Listing listing;
  for (const auto& [name, entry] : files.json().items()) {
    const std::filesystem::path file = files.required(files.text(name), name);
    if (file != file.filename()) files.reject(name, "a file in the model's own folder", entry);
    listing[name] = {file.string(), name};
  }
  return text_model_in(listing);
}

class Safetensors final : public StoredTensors {
 public:
  explicit Safetensors(const std::filesystem::path& folder) {
    const auto single = folder / "model.safetensors";
    const auto index = folder / "model.safetensors.index.json";
    if (file_exists(single)) {
      open_single(single);
    } else if (file_exists(index)) {
      open_index(index);
    } else {
      fail(ErrorCode::kNotFound, folder.string(), " has neither model.safetensors nor ",
           "model.safetensors.index.json. GGUF and PyTorch .bin files are not read.");
    }
  }

  bool contains(const std::string& name) const override { return places_.contains(name); }

  StoredTensor get(const std::string& name) const override {
    if (!contains(name)) {
      fail(ErrorCode::kModel, listing_, " has no tensor ", name, ", which config.json calls for");
    }
    const Place& place = places_.at(name);
    return shards_.at(place.file).get(place.name);
  }

 private:
  void open_single(const std::filesystem::path& path) {
    listing_ = path.string();
    const Shard& shard = shards_.try_emplace(listing_, path).first->second;
    for (const auto& [name, entry] : shard.header().items()) places_[name] = {listing_, name};
    places_ = text_model_in(places_);
  }

  void open_index(const std::filesystem::path& path) {
    listing_ = path.string();
    places_ = read_index(path);
    for (const auto& [name, place] : places_)
      shards_.try_emplace(place.file, path.parent_path() / place.file);
  }

  // This is the path of the file that lists the tensors, for use in error messages.
  std::string listing_;
  Listing places_;
  std::map<std::string, Shard> shards_;
};

}  // namespace

std::set<std::string> needed_shards(const std::filesystem::path& index) {
  std::set<std::string> files;
  for (const auto& [name, place] : read_index(index)) files.insert(place.file);
  return files;
}

std::map<std::string, StoredTensor> list_safetensors_file(const std::filesystem::path& file) {
  const Shard shard(file);
  std::map<std::string, StoredTensor> tensors;
  for (const auto& [name, entry] : shard.header().items()) tensors[name] = shard.get(name);
  return tensors;
}

std::unique_ptr<StoredTensors> open_safetensors(const std::filesystem::path& folder) {
  return std::make_unique<Safetensors>(folder);
}

}  // namespace reasoning_core
