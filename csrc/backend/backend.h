#pragma once

#include <cstddef>
#include <string>

#include "backend/step.h"

namespace reasoning_core {

struct BackendInfo {
  std::string device;
  std::string arithmetic_id;
  int threads = 1;
  int prefill_chunk = 128;  // What suits it.
  int pool_pages = 0;
  std::size_t page_bytes = 0;
  std::size_t weight_bytes = 0;
};

// A loaded model and its pool of KV pages.
//
// The contract is exactness: a row's results depend on the tokens along its path, and not on the
// other rows, the threads, the slots, or which step wrote the KV that it reads.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual BackendInfo info() const = 0;
  // Starts a step, and may return before it is done. `step` must not change until wait() returns.
  virtual void launch(const Step& step) = 0;
  // The result is the caller's until the next launch.
  virtual StepResult& wait() = 0;
  // From any thread, at shutdown: this step and later ones may throw instead of finishing.
  virtual void abandon() {}
};

}  // namespace reasoning_core
