#pragma once

#include <filesystem>

namespace reasoning_core {

// The folder's config.json. If there is none, it throws kNotFound and says what was given instead.
std::filesystem::path find_config(const std::filesystem::path& folder);

}  // namespace reasoning_core
