// Chooses the encoding of each of a model's matrices, and follows the progress of loading them.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "backend/quantise.h"
#include "model/weights.h"
#include "reasoning_core/options.h"

namespace reasoning_core {

// Consecutive parts of a stacked matrix that have the same encoding are packed as one segment.
struct Segment {
  std::vector<const Linear*> parts;
  Encoding encoding;
  // The segment has so many outputs, which start at this one of the whole matrix.
  int first_output = 0;
  int outputs = 0;
};

// Returns the bytes that a device takes for a matrix.
using MatrixBytes = std::function<std::size_t(const Encoding&, int outputs, int inputs)>;

class LoadPlan {
 public:
  // The plan knows matrices by their addresses, so `weights` must stay where it is. The options
  // give the precision and the two callbacks.
  LoadPlan(const Weights& weights, const EngineOptions& options);

  // A matrix that is not among the weights keeps its own precision.
  Encoding encoding_of(const Linear& matrix) const;
  std::vector<Segment> segments_of(std::span<const Linear* const> parts) const;
  std::size_t bytes(const MatrixBytes& matrix_bytes) const;
  // Says whether each matrix has the same encoding as in another plan for the same ModelSpec.
  bool has_same_encodings(const LoadPlan& other) const;
  // Returns the part of the arithmetic id that says how weights were rounded.
  std::string name() const;

  // The loading thread calls this every few megabytes, with the number of weights that it has
  // packed since. It throws if the user abandons the load.
  void advance(std::size_t weights);
  // Lets go of the callbacks, which need not outlive the load.
  void finish() {
    while_loading_ = nullptr;
    on_progress_ = nullptr;
  }

 private:
  Precision precision_;
  std::map<const Linear*, Encoding> encodings_;
  // These are the keys of encodings_, in the order of list_matrices().
  std::vector<const Linear*> matrices_;
  std::size_t total_ = 0;
  std::size_t done_ = 0;
  std::function<void()> while_loading_;
  std::function<void(double)> on_progress_;
};

// Returns the weights as floats with the values that `precision` rounds them to, for comparisons.
Weights as_rounded(Weights weights, Precision precision);

// Returns a sentence for a model whose weights exceed `room`, on the `weights` that would fit.
std::string advise_weights(const Weights& weights, Precision precision,
                           const MatrixBytes& matrix_bytes, std::size_t room);

// Throws kCapacity unless new weights fit in the `held` bytes of the old ones and the `free` bytes.
void check_room_for_update(const Weights& weights, Precision precision,
                           const MatrixBytes& matrix_bytes, std::size_t held, std::size_t free);

}  // namespace reasoning_core
