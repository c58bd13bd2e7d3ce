#pragma once

#include <cstddef>
#include <deque>
#include <vector>

#include "backend/cuda/products.h"
#include "backend/cuda/runtime.h"

namespace reasoning_core::cuda {

// Owns a model's weights on the GPU. The matrices' panels are nearly all of that, and can leave for
// the host and come back at other addresses. So this also owns whatever points to them.
class WeightMemory {
 public:
  // The second is for vectors, tables and whatever else stays on the GPU.
  std::byte* allocate_panels(std::size_t bytes);
  std::byte* allocate_fixed(std::size_t bytes) { return fixed_.emplace_back(bytes).data(); }
  Products::Matrix keep(std::vector<Products::PackedSegment> segments) {
    return matrices_.emplace_back(std::move(segments));
  }
  Products::MatrixSet keep(std::vector<Products::Table> tables) {
    return sets_.emplace_back(std::move(tables));
  }

  std::size_t bytes() const;
  std::size_t bytes_on_gpu() const;
  // Both wait for their copies. If one throws, no weight is lost, and either may be called again.
  void move_to_host(const Stream& stream);
  void move_to_gpu(const Stream& stream);

 private:
  // One allocation of panels is in one of these two memories.
  struct Panels {
    DeviceMemory on_gpu;
    PinnedMemory on_host;
    // The matrices point into the allocation as if it started here.
    const std::byte* known_start;
  };

  void point_to_new_addresses();
  void upload_tables(const Stream& stream) const;

  std::vector<Panels> panels_;
  std::vector<DeviceMemory> fixed_;
  std::deque<std::vector<Products::PackedSegment>> matrices_;
  std::deque<std::vector<Products::Table>> sets_;
};

}  // namespace reasoning_core::cuda
