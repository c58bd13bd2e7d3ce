#pragma once

#include <filesystem>
#include <memory>

#include "engine/core.h"
#include "model/checkpoint.h"

namespace reasoning_core {

// Loads the model in `folder`, with the tiers and the drafters that the options ask for.
std::shared_ptr<EngineCore> load_engine(const std::filesystem::path& folder,
                                        const EngineOptions& options,
                                        Purpose purpose = Purpose::kGenerating);

}  // namespace reasoning_core
