#pragma once

#include <vector>

#include "backend/cpu/kernels.h"

namespace reasoning_core::cpu {

// The builds of the kernels that this processor runs, best first.
std::vector<const Kernels*> runnable_kernels();
// The best, or the one that REASONING_CORE_ISA names.
const Kernels& chosen_kernels();

}  // namespace reasoning_core::cpu
