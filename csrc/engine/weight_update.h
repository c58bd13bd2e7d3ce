// Finds and checks new weights while the engine goes on serving, and then has it swap them in.
// These two functions are Engine::update_weights().
#pragma once

#include <filesystem>
#include <span>

#include "engine/core.h"

namespace reasoning_core {

int update_from_folder(EngineCore& core, const std::filesystem::path& folder,
                       const UpdateOptions& options);
int update_from_tensors(EngineCore& core, std::span<const NamedTensor> tensors,
                        const UpdateOptions& options);

}  // namespace reasoning_core
