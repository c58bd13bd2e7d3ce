// The conformance suite on a real GPU. `make gpu-check` runs it.
#include "cuda_target.h"

namespace reasoning_core::test {

cuda::Gpu newest_gpu() { return first_gpu(); }

Target sharded_target(int shards) {
  return cuda_target(first_gpu().name, false, [] {}, shards);
}

std::vector<Target> targets() {
  return {cuda_target(first_gpu().name, false), cuda_target(first_gpu().name, true)};
}

}  // namespace reasoning_core::test
