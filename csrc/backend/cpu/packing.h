#pragma once

#include <functional>
#include <span>
#include <vector>

#include "backend/cpu/kernels.h"
#include "backend/load_plan.h"
#include "base/memory.h"
#include "base/thread_pool.h"

namespace reasoning_core::cpu {

// Returns the bytes that a matrix takes, apart from its padding.
std::size_t packed_bytes(const Encoding& encoding, int outputs, int inputs);

// Reads matrices from a checkpoint straight into panels, a few rows at a time.
class Packer {
 public:
  Packer(int lanes, Arena& arena, ThreadPool& pool, LoadPlan& plan);

  // The matrix has the parts' outputs, one part after another.
  PackedMatrix stacked(const Segment& segment);
  // The matrix pairs each output of the gate with that of the up projection, which are the
  // segment's two parts.
  PackedMatrix gated(const Segment& segment);

 private:
  // A slice is some consecutive rows of one part, which fill a panel from `column` on.
  struct Slice {
    const Linear* part;
    int first_row, rows;
    int column;
  };
  using SlicesOfPanel = std::function<std::vector<Slice>(int panel)>;

  PackedMatrix pack(const Segment& segment, int panels, const SlicesOfPanel& slices);
  void pack_floats(const PackedMatrix& matrix, std::span<const Slice> slices,
                   std::byte* panel) const;
  template <class Element>
  Element* allocate(std::size_t count);

  int lanes_;
  Arena* arena_;
  ThreadPool* pool_;
  LoadPlan* plan_;
};

// Reads back one output's weights. For an embedding table, they are one token's vector.
void unpack_row(const PackedMatrix& matrix, int lanes, int row, float* out);

}  // namespace reasoning_core::cpu
