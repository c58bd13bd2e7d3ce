#pragma once

#include <filesystem>
#include <memory>

#include "model/spec.h"
#include "model/stored_tensor.h"
#include "model/tensor.h"

namespace reasoning_core {

// Opens the tensors of the checkpoint in `folder`. If the spec says that it is quantised, each
// quantised matrix appears as one tensor, under the name that it would have in floats.
std::unique_ptr<TensorSource> open_tensors(const std::filesystem::path& folder,
                                           const ModelSpec& spec);
std::unique_ptr<TensorSource> open_tensors(std::unique_ptr<StoredTensors> stored,
                                           const ModelSpec& spec);

}  // namespace reasoning_core
