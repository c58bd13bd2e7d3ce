#pragma once

#include <span>
#include <vector>

#include "backend/cpu/products.h"
#include "backend/cpu/router.h"

namespace reasoning_core::cpu {

// Runs the products of a set of matrices, which belong to experts or to heads. Each product is too
// small to share out alone, so the threads share out all of them at once.
class SetProducts {
 public:
  using Set = std::span<const Products::Matrix>;

  SetProducts(const Kernels& kernels, ThreadPool& pool) : kernels_(&kernels), pool_(&pool) {}

  // Both give a row for each of the routes' places. The first takes a row for each of the step's,
  // and the second a row for each place.
  void run_activated_experts(const Buffer& in, const Routes& routes, Set set,
                             const Activation& activation, Buffer& out);
  void run_experts(const Buffer& in, const Routes& routes, Set set, Buffer& out);
  // This is matmul_heads() of backend/device.h.
  void run_heads(const Buffer& in, int rows, Set set, Buffer& out);

 private:
  struct ExpertProduct {
    Matmul product;
    int first_place;
  };

  void add_expert(const PackedMatrix& matrix, Epilogue epilogue, const Routes& routes, int expert,
                  const Buffer& in, Buffer& out);
  int allot_rounded();
  void gather_inputs(const Buffer& in, const Routes& routes);
  void round_whole(const Matmul& product) const;
  void multiply_experts();

  const Kernels* kernels_;
  ThreadPool* pool_;
  std::vector<ExpertProduct> experts_;
  Buffer gathered_;      // [place]
  Buffer scratch_;       // [thread]
  Buffer head_outputs_;  // [thread][row]
  // The first has each product's rounded inputs, and the second has those of the step's rows.
  Mapping rounded_, rounded_rows_;
};

}  // namespace reasoning_core::cpu
