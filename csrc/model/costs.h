// Counts what a model's layers cost, from its spec alone. The simulator, the benchmarks and
// speculation's first estimates all go by these counts.
#pragma once

namespace reasoning_core {

struct ModelSpec;

struct ModelCosts {
  ModelCosts() = default;
  explicit ModelCosts(const ModelSpec& spec);

  // Returns how many of the layers' weights one row is multiplied by.
  double active_weights() const { return dense_weights + chosen_weights; }
  // Returns how many of the layers' weights a step reads, if its rows choose their experts
  // independently and evenly. An expert is read once, however many rows chose it.
  double weights_read_by(double rows) const;
  // Returns the operations that the mixers need, beyond their matrices, for a row at this depth.
  double mixing_flops(double depth) const;
  // Returns the bytes of 16-bit KV and of states that such a row reads.
  double bytes_read_at(double depth) const;

  // These count the weights of the layers' matrices that every row uses, of all the routed experts,
  // of those that one row chooses, and of the output matrix.
  double dense_weights = 0;
  double routed_weights = 0;
  double chosen_weights = 0;
  double head_weights = 0;
  // One position takes this many numbers in the layers with full attention, and a row needs this
  // many operations for each position that it attends to there.
  double kv_values = 0;
  double attention_flops = 0;
  // These two say the same of the layers with a window, the longest of which has `window`
  // positions.
  double window_values = 0;
  double window_flops = 0;
  int window = 0;
  // The recurrent layers' states have this many floats, and a row needs this many operations there.
  double state_values = 0;
  double recurrent_flops = 0;
};

}  // namespace reasoning_core
