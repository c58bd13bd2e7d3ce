// The CUDA backend as the rest of the core sees it. Without nvcc, absent.cpp stands in for it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "model/spec.h"
#include "model/weights.h"

namespace reasoning_core::cuda {

struct Gpu {
  int ordinal = 0;
  std::string name;
  // This is the compute capability, such as 80 for sm_80.
  int capability = 0;
  // This is the part of the arithmetic id that names the GPU and the compiler.
  std::string arithmetic;
  int multiprocessors = 0;
  std::size_t memory_bytes = 0;
  // One block may have this much shared memory.
  int shared_bytes = 0;

  // Hopper has the instructions of kernels/ptx_sm90.h. Its kernels also start before the last has
  // ended, which later GPUs could do too, but which pays only with blocks that are sized for it.
  bool is_hopper() const { return capability == 90; }
};

// The GPUs that the driver offers or, if there are none, the reason.
struct Survey {
  std::vector<Gpu> gpus;
  std::string why_none;
  // This is true if no GPU can be used although the machine seems to have one.
  bool surprising = false;
};

Survey survey_gpus();

// Copies memory that another library has on a GPU, once the work on the default stream has ended.
void read_gpu_memory(int ordinal, const void* from, std::size_t bytes, void* out);

// Returns why the model cannot be split into so many shards, or nothing if it can.
std::string why_not_split(const ModelSpec& spec, int shards);

// Splits the model across the GPUs. Throws kDevice if they cannot run it, and kCapacity if it does
// not fit.
std::unique_ptr<Backend> make_backend(const std::vector<Gpu>& gpus, const ModelSpec& spec,
                                      const Weights& weights, const EngineOptions& options);

}  // namespace reasoning_core::cuda
