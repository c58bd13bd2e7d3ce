#pragma once

#include "base/memory.h"
#include "base/thread_pool.h"
#include "probes.h"

namespace reasoning_core::bench {

struct Limits {
  double bytes_per_second = 0;
  double flops_per_second = 0;
};

// A LimitMeter measures the memory bandwidth and the arithmetic rate that the machine can reach at
// the moment, which the benchmark compares with the engine's. On a shared host, those limits drift
// from minute to minute.
class LimitMeter {
 public:
  explicit LimitMeter(int threads);
  // Returns the best bandwidth among several ways of reading memory, and the best rate of float32
  // multiply-adds.
  Limits measure();

 private:
  const Probes* probes_;
  ThreadPool pool_;
  Mapping memory_;
};

}  // namespace reasoning_core::bench
