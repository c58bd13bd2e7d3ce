#pragma once

#include <functional>
#include <span>

#include "backend/cpu/kernels.h"
#include "base/memory.h"
#include "base/thread_pool.h"
#include "model/weights.h"

namespace reasoning_core::cpu {

// Reads matrices from a checkpoint straight into panels, a few rows at a time.
class Packer {
 public:
  // `between_pieces` is called on this thread every few megabytes.
  Packer(int lanes, Precision precision, Arena& arena, ThreadPool& pool,
         std::function<void()> between_pieces);

  bool quantises() const { return quantises_; }

  // The parts' outputs, one after another.
  PackedMatrix stacked(std::span<const Linear* const> parts);
  PackedMatrix gated(const Linear& gate, const Linear& up);

 private:
  // Consecutive rows of one part, which land at `column` of a panel.
  struct Slice {
    const Linear* part;
    int first_row, rows;
    int column;
  };
  using SlicesOfPanel = std::function<std::vector<Slice>(int panel)>;

  WeightFormat format_for(std::span<const Linear* const> parts) const;
  PackedMatrix pack(std::span<const Linear* const> parts, int panels, const SlicesOfPanel& slices);
  void pack_panel(const PackedMatrix& matrix, std::span<const Slice> slices, std::byte* panel,
                  float* bias) const;

  int lanes_;
  bool quantises_;
  Arena* arena_;
  ThreadPool* pool_;
  std::function<void()> between_pieces_;
};

// One output's weights, which for an embedding table is one token's vector.
void unpack_row(const PackedMatrix& matrix, int lanes, int row, float* out);

}  // namespace reasoning_core::cpu
