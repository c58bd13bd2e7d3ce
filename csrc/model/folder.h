#pragma once

#include <filesystem>

namespace reasoning_core {

// Returns the path of config.json in a model folder. If there is none, it throws kNotFound with
// advice on what the user may have passed instead, such as a GGUF file or a model's parent folder.
// It also throws if the folder holds an adapter's files.
std::filesystem::path find_config(const std::filesystem::path& folder);

}  // namespace reasoning_core
