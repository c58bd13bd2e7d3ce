#pragma once

#include <functional>
#include <span>

#include "backend/cpu/kernels.h"
#include "base/memory.h"
#include "base/thread_pool.h"
#include "model/weights.h"
#include "reasoning_core/options.h"

namespace reasoning_core::cpu {

// Reads matrices from a checkpoint straight into panels, a few rows at a time.
class Packer {
 public:
  // `between_pieces` is called on this thread every few megabytes.
  Packer(int lanes, Precision precision, Arena& arena, ThreadPool& pool,
         std::function<void()> between_pieces);

  // The matrix has the parts' outputs, one part after another.
  PackedMatrix stacked(std::span<const Linear* const> parts);
  // The matrix pairs each output of the gate with that of the up projection.
  PackedMatrix gated(const Linear& gate, const Linear& up);

 private:
  // A slice is some consecutive rows of one part, which fill a panel from `column` on.
  struct Slice {
    const Linear* part;
    int first_row, rows;
    int column;
  };
  using SlicesOfPanel = std::function<std::vector<Slice>(int panel)>;

  PackedMatrix pack(std::span<const Linear* const> parts, int panels, const SlicesOfPanel& slices);
  void pack_panel(const PackedMatrix& matrix, std::span<const Slice> slices, std::byte* panel,
                  float* bias) const;

  int lanes_;
  Precision precision_;
  Arena* arena_;
  ThreadPool* pool_;
  std::function<void()> between_pieces_;
};

// Reads back one output's weights. For an embedding table, they are one token's vector.
void unpack_row(const PackedMatrix& matrix, int lanes, int row, float* out);

}  // namespace reasoning_core::cpu
