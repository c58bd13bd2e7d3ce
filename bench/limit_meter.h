#pragma once

#include "base/memory.h"
#include "base/thread_pool.h"
#include "probes.h"

namespace reasoning_core::bench {

struct Limits {
  double bytes_per_second = 0;
  double flops_per_second = 0;
};

// Measures what the machine can do just now. On a shared host that drifts by the minute.
class LimitMeter {
 public:
  explicit LimitMeter(int threads);
  // The best of several ways to read, and float32 multiply-adds.
  Limits measure();

 private:
  const Probes* probes_;
  ThreadPool pool_;
  Mapping memory_;
};

}  // namespace reasoning_core::bench
