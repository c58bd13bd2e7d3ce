#pragma once

#include <vector>

#include "backend/cuda/buffer.h"
#include "backend/cuda/kernels.h"
#include "backend/cuda/launch_queue.h"
#include "backend/cuda/packing.h"
#include "backend/cuda/step_io.h"
#include "backend/recurrent_vectors.h"
#include "model/spec.h"

namespace reasoning_core::cuda {

// Runs a RecurrencePlan on the GPU, for one layer at a time.
class Recurrence {
 public:
  explicit Recurrence(const ModelSpec& spec);

  void load(int layer, const RecurrentLayout& layout, int lanes, const RecurrentVectors& vectors,
            Packer& packer);
  void reserve(int rows);
  void add_to_upload(const RecurrencePlan& plan, StepIo& io);
  // The caller fills in the job's pool, rows, epsilon and the buffers of recur() in
  // backend/device.h.
  void run(int layer, Recur job, const StepIo& io, LaunchQueue& queue) const;

 private:
  const ModelSpec* spec_;
  // This has each layer's description on the GPU.
  std::vector<const RecurrentLayer*> layers_;
  // The memory serves every layer, so these two are the largest of any.
  int channels_ = 0;
  int value_size_ = 0;
  DeviceMemory convolved_, mixed_;
  ListHandle<RecurrencePlan::Chunk> chunks_;
  ListHandle<int> links_;
  ListHandle<RecurrencePlan::Chain> chains_;
};

}  // namespace reasoning_core::cuda
