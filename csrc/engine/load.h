#pragma once

#include <filesystem>
#include <memory>

#include "engine/core.h"

namespace reasoning_core {

// Loads the model in `folder`, with the tiers and the drafters that the options ask for.
std::shared_ptr<EngineCore> load_engine(const std::filesystem::path& folder,
                                        const EngineOptions& options);

}  // namespace reasoning_core
