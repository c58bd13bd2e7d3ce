#pragma once

#include <span>
#include <vector>

#include "backend/cuda/buffer.h"
#include "backend/cuda/kernels.h"
#include "backend/cuda/launch_queue.h"
#include "backend/quantise.h"
#include "model/spec.h"

namespace reasoning_core::cuda {

// Queues matrix products, and first gathers their inputs where those are not in the order needed.
class Products {
 public:
  struct PackedSegment {
    PackedMatrix packed;
    int first_output;
  };
  using Matrix = std::span<const PackedSegment>;

  // A table has one matrix for each expert or head, all of one shape.
  struct Table {
    // The first of these two arrays is the GPU's copy of the second.
    const PackedMatrix* matrices = nullptr;
    std::vector<PackedMatrix> on_host;
    // This has one of the matrices for each format among them. Each takes a launch.
    std::vector<PackedMatrix> kinds;
    bool any_order = false;
  };
  // A set has a second table only if it holds gates and up projections that lie apart.
  using MatrixSet = std::span<const Table>;

  // These are the fields of Matmul that say what becomes of the sums.
  struct Output {
    Epilogue epilogue;
    Rows<float> out{};
    Operands hidden{};
    float multiplier = 1;
    Activation activation{};
  };

  Products(const ModelSpec& spec, const Gpu& gpu, OperandType type, LaunchQueue& queue);

  // Call this for each encoding that run() will meet, before reserve().
  void allow_for(const Encoding& encoding);
  void reserve(int rows);

  void run(const OperandBuffer& in, int rows, std::span<const PackedSegment> matrix,
           const Output& output);
  // The output has a row for each of the routes' places, and so does the input if `is_sorted`.
  void run_experts(const OperandBuffer& in, bool is_sorted, const SortRoutes& routes,
                   const Table& table, const Output& output);
  // This is matmul_heads() of backend/device.h, for an output with so many columns.
  template <class Buffer>
  void run_heads(const Buffer& in, int rows, const Table& table, const Output& output, int columns);

 private:
  void allow_for_inputs(int rows_each, int inputs);
  Operands gathered(int inputs) const;
  Launch launch_for(const Matmul& product) const;

  int multiprocessors_;
  bool has_warpgroups_;
  OperandType type_;
  LaunchQueue* queue_;
  // The gathered inputs take this many halves for each row of a step.
  std::size_t gathered_width_ = 0;
  DeviceMemory gathered_;
};

}  // namespace reasoning_core::cuda
