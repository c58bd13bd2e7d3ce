#include "backend/cpu/dispatch.h"

#include <cstdlib>
#include <string>

#include "base/fail.h"

namespace reasoning_core::cpu {

extern const Kernels kernels_avx512, kernels_avx2, kernels_neon, kernels_portable;

std::vector<const Kernels*> runnable_kernels() {
  std::vector<const Kernels*> runnable;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) {
      runnable.push_back(&kernels_avx512);
    }
    runnable.push_back(&kernels_avx2);
  }
#elif defined(__aarch64__)
  runnable.push_back(&kernels_neon);
#endif
  runnable.push_back(&kernels_portable);
  return runnable;
}

const Kernels& chosen_kernels() {
  const char* variable = std::getenv("REASONING_CORE_ISA");
  const std::string wanted = variable ? variable : "";
  std::string names;
  for (const Kernels* kernels : runnable_kernels()) {
    if (wanted.empty() || wanted == kernels->name) return *kernels;
    names += concat(names.empty() ? "" : ", ", kernels->name);
  }
  fail(ErrorCode::kArgument, "REASONING_CORE_ISA is \"", wanted,
       "\", but this processor runs only ", names);
}

}  // namespace reasoning_core::cpu
