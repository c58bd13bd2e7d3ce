#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>

#include "model/stored_tensor.h"

namespace reasoning_core {

// Opens a checkpoint's weights, which are in `folder` as model.safetensors, or else as the shards
// that model.safetensors.index.json names. Only the files' headers are read here, and a tensor's
// data is read on demand. Throws kNotFound if the folder has neither file. Of a model that also
// sees images, only the text model is opened, and its tensors lose their prefix.
std::unique_ptr<StoredTensors> open_safetensors(const std::filesystem::path& folder);

// Returns all the tensors of one file, under the names that they have there.
std::map<std::string, StoredTensor> list_safetensors_file(const std::filesystem::path& file);

// Returns the names of the files that open_safetensors() would open, given this index.
std::set<std::string> needed_shards(const std::filesystem::path& index);

}  // namespace reasoning_core
