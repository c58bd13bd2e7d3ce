#pragma once

#include <vector>

#include "backend/cpu/buffer.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/kv_pages.h"
#include "backend/recurrent_vectors.h"
#include "backend/step_plan.h"
#include "base/thread_pool.h"

namespace reasoning_core::cpu {

// Runs a RecurrencePlan on the threads, for one layer at a time.
class Recurrence {
 public:
  Recurrence(const Kernels& kernels, const KvPages& pages, ThreadPool& pool)
      : kernels_(&kernels), pages_(&pages), pool_(&pool), vectors_(pages.layout().layers()) {}

  void load(int layer, RecurrentVectors vectors) { vectors_[layer] = std::move(vectors); }

  // These are the buffers of recur() in backend/device.h.
  struct Buffers {
    const Buffer* inputs;
    const Buffer* decays;
    const Buffer* gates;
    Buffer* out;
  };
  void run(int layer, const RecurrentSpec& spec, const StepPlan& plan, const Buffers& buffers,
           float epsilon);

 private:
  using Chunk = RecurrencePlan::Chunk;

  // Returns the unit of a strip, in the part whose slots start at this entry. Returns null if there
  // is no such part or strip.
  template <class Element>
  Element* unit(int part, const Strip& strip, int index) const;
  // The heads of the queries, of the keys and of the values are numbered together here.
  void convolve(const Chunk& chunk, int head) const;
  RecurrentHead head_of(int head, int thread) const;
  void run_chain(const RecurrencePlan::Chain& chain, int head, int thread) const;
  void gate_and_normalise(int row, float epsilon) const;

  const Kernels* kernels_;
  const KvPages* pages_;
  ThreadPool* pool_;
  std::vector<RecurrentVectors> vectors_;  // [layer]

  // These describe the layer that is running.
  RecurrentSpec spec_;
  const RecurrentLayout* layout_ = nullptr;
  const RecurrentVectors* weights_ = nullptr;
  const StepPlan* plan_ = nullptr;
  Buffers buffers_{};

  Buffer convolved_;  // [row][padded heads of the queries, the keys and the values]
  // A thread keeps here the state and the records that have no slots.
  Buffer states_, keys_, updates_;
  Buffer scratch_;  // [thread]
};

}  // namespace reasoning_core::cpu
