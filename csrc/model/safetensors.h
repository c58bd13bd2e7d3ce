#pragma once

#include <filesystem>
#include <memory>

#include "model/stored_tensor.h"

namespace reasoning_core {

// Opens a checkpoint's weights, which are in `folder` as model.safetensors, or else as the shards
// that model.safetensors.index.json names. Only the files' headers are read here, and a tensor's
// data is read on demand. Throws kNotFound if the folder has neither file.
std::unique_ptr<StoredTensors> open_safetensors(const std::filesystem::path& folder);

}  // namespace reasoning_core
