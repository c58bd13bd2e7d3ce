#pragma once

#include <span>
#include <utility>
#include <vector>

#include "backend/cuda/buffer.h"
#include "backend/cuda/launch_queue.h"
#include "backend/cuda/step_io.h"
#include "backend/step_plan.h"

namespace reasoning_core::cuda {

// Describes a step's samples to the sampling kernel, and reads its answers.
class Sampler {
 public:
  explicit Sampler(int vocab_size) : vocab_size_(vocab_size) {}

  void reserve(int samples, const Stream& stream);
  void add_to_upload(const StepPlan& plan, StepIo& io);
  // Serves the samples on the kSamplerBlocks rows from `first` on, whose logits start at row 0.
  void run(Rows<const float> logits, int first, const StepIo& io, LaunchQueue& queue) const;
  // This must follow the step's last run().
  void accept_drafts(const StepIo& io, LaunchQueue& queue) const;
  void read(const StepIo& io, std::vector<SampleResult>& results) const;

 private:
  SampleRequest describe(const Sample& sample, int row, StepIo& io);
  void add_links(const StepPlan& plan, StepIo& io);
  template <class Items>
  WordRange add_once(const Items& items, StepIo& io);

  int vocab_size_;
  // This lists the step's samples in the order of their rows, which is that of requests_.
  std::vector<int> order_;
  std::vector<SampleRequest> requests_;
  // This has a list for each call of run().
  std::vector<ListHandle<SampleRequest>> uploaded_;
  // This has an entry for each of the step's samples, or none if the step has no draft.
  std::vector<DraftLink> links_;
  ListHandle<DraftLink> uploaded_links_;
  // The results of AcceptDrafts start at this word of the download.
  int next_answers_ = 0;
  // These masks and biases are in the upload already, so that siblings can share them.
  std::vector<std::pair<std::span<const std::byte>, WordRange>> shared_lists_;
  BufferOf<float> scores_;
  BufferOf<int> candidates_;
};

}  // namespace reasoning_core::cuda
