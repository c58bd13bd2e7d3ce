#include "model/folder.h"

#include "base/fail.h"
#include "base/file.h"

namespace reasoning_core {
namespace {

namespace fs = std::filesystem;

constexpr int kMostEntries = 1000;
constexpr const char* kNoGguf = "GGUF is not read: use the model that it was converted from.";
constexpr const char* kExpected =
    "A model is a folder with config.json, .safetensors weights and a tokenizer.";

std::string advice_for(const fs::path& folder) {
  if (folder.extension() == ".gguf") return kNoGguf;
  // The Hugging Face cache keeps each version of a model in its own folder under snapshots/.
  const fs::path above = file_exists(folder / "snapshots") ? folder / "snapshots" : folder;
  std::error_code error;
  fs::directory_iterator entry(above, error);
  for (int seen = 0; !error && entry != fs::directory_iterator() && seen < kMostEntries;
       ++seen, entry.increment(error)) {
    if (entry->path().extension() == ".gguf") return kNoGguf;
    if (file_exists(entry->path() / "config.json"))
      return concat("Did you mean ", entry->path().string(), "?");
  }
  return kExpected;
}

// Throws if the folder holds an adapter's files. Beside a model's weights, nothing says whether the
// adapter has been merged into them already.
void refuse_adapter(const fs::path& folder) {
  for (const char* name :
       {"adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"}) {
    if (!file_exists(folder / name)) continue;
    fail(file_exists(folder / "config.json") ? ErrorCode::kModel : ErrorCode::kNotFound,
         (folder / name).string(),
         " belongs to an adapter. Give its model's folder, without the adapter's files, and name "
         "the adapter's folder in the option adapter.");
  }
}

}  // namespace

fs::path find_config(const fs::path& folder) {
  refuse_adapter(folder);
  fs::path config = folder / "config.json";
  std::error_code error;
  // Any other failure, such as a lack of permission, is reported when the file is read.
  if (fs::status(config, error).type() != fs::file_type::not_found) return config;
  fail(ErrorCode::kNotFound, "there is no ", config.string(), ". ", advice_for(folder));
}

}  // namespace reasoning_core
