// The CPU's kernels are compiled once for each instruction set. These functions choose among those
// builds at run time.
#pragma once

#include <vector>

#include "backend/cpu/kernels.h"

namespace reasoning_core::cpu {

// Returns the builds of the kernels that this processor can run, best first.
std::vector<const Kernels*> runnable_kernels();
// Returns the build that the environment variable REASONING_CORE_ISA names, or the best build if
// the variable is unset or empty. Throws kArgument if this processor cannot run the named build.
const Kernels& chosen_kernels();

}  // namespace reasoning_core::cpu
