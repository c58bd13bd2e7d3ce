#pragma once

#include <filesystem>
#include <memory>

#include "model/tensor.h"

namespace reasoning_core {

// Opens model.safetensors, or else the shards that model.safetensors.index.json names.
std::unique_ptr<TensorSource> open_safetensors(const std::filesystem::path& folder);

}  // namespace reasoning_core
