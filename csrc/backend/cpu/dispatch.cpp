#include "backend/cpu/dispatch.h"

#include <cstdlib>
#include <string>

#include "base/fail.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace reasoning_core::cpu {

extern const Kernels kernels_avx512vnni, kernels_avx512, kernels_avxvnni, kernels_avx2,
    kernels_neondot, kernels_neon, kernels_portable;

std::vector<const Kernels*> runnable_kernels() {
  std::vector<const Kernels*> runnable;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw")) {
      if (__builtin_cpu_supports("avx512vnni")) runnable.push_back(&kernels_avx512vnni);
      runnable.push_back(&kernels_avx512);
    }
    // Clang 16 has no name for AVX-VNNI in __builtin_cpu_supports(). The answer is kept, since
    // asking takes microseconds in a virtual machine.
    static const bool has_avxvnni = [] {
      unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
      return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax & bit_AVXVNNI) != 0;
    }();
    if (has_avxvnni) runnable.push_back(&kernels_avxvnni);
    runnable.push_back(&kernels_avx2);
  }
#elif defined(__aarch64__)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) runnable.push_back(&kernels_neondot);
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
