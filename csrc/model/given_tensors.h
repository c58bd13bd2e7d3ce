#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "model/stored_tensor.h"
#include "reasoning_core/options.h"

namespace reasoning_core {

// Copies bytes from the memory of the GPU with this ordinal.
using ReadGpuMemory = void (*)(int ordinal, const void* from, std::size_t bytes, void* out);

// Presents tensors that are in a caller's memory as a checkpoint. Their data is read in place, so
// it must outlive the result and every Tensor that comes from there.
std::unique_ptr<StoredTensors> open_given_tensors(std::span<const NamedTensor> tensors,
                                                  ReadGpuMemory read_gpu_memory);

}  // namespace reasoning_core
