#pragma once

#include <cstdint>

namespace reasoning_core {

using Token = std::int32_t;

}  // namespace reasoning_core
