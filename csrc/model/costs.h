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

  // These count the weights of the layers' matrices that every row uses, of all the routed experts,
  // of those that one row chooses, and of the output matrix.
  double dense_weights = 0;
  double routed_weights = 0;
  double chosen_weights = 0;
  double head_weights = 0;
  // One position takes this many numbers in the pages, over all the layers.
  double kv_values = 0;
  // A row needs this many operations for each position that it attends to.
  double attention_flops = 0;
};

}  // namespace reasoning_core
