#pragma once

#include <cstdint>

namespace reasoning_core {

// A Token is an id in the model's vocabulary.
using Token = std::int32_t;

}  // namespace reasoning_core
