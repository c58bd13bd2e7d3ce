#pragma once

#include <array>
#include <functional>
#include <span>
#include <vector>

#include "backend/cuda/layout.h"
#include "backend/cuda/runtime.h"
#include "backend/cuda/share.h"
#include "backend/cuda/weight_memory.h"
#include "backend/load_plan.h"
#include "base/thread_pool.h"

namespace reasoning_core::cuda {

// Returns the bytes that a matrix will take on the GPU.
std::size_t packed_bytes(const Encoding& encoding, int outputs, int inputs);

// A matrix that is not quantised is refused if it has a weight beyond this.
constexpr float largest_weight(OperandType type) {
  return type == OperandType::kF16 ? kLargestHalf : 0x1.FEp127F;
}

// Reads tensors from a checkpoint into the GPU's layout. One piece is packed on the threads while
// the last crosses the bus. A packer is needed only while loading, and `kept` owns what it returns.
class Packer {
 public:
  Packer(LoadPlan& plan, OperandType type, int threads, const Stream& stream, WeightMemory& kept);
  Packer(const Packer&) = delete;
  Packer& operator=(const Packer&) = delete;
  ~Packer();

  // The matrix has a share of each part's outputs, one part after another.
  PackedMatrix stacked(const Segment& segment, Share outputs = {});
  // The segment's two parts are a gate and its up projection.
  PackedMatrix gated(const Segment& segment, Share outputs = {});
  // Takes two allocations for these segments, which are packed next. The driver would round up an
  // allocation for each of them, and a model may have tens of thousands.
  void expect(std::span<const Segment> segments);
  // The vector is padded with zeros, like a row of activations.
  const float* vector(std::vector<float> values);
  template <class Element>
  const Element* upload(const std::vector<Element>& values) {
    return reinterpret_cast<const Element*>(upload_bytes(std::as_bytes(std::span(values))));
  }

 private:
  // A source says where an output's weights come from. For padding, `part` is null.
  struct Source {
    const Linear* part;
    int row;
  };
  struct Staging {
    PinnedMemory memory;
    Event sent{Event::Use::kOrdering};
  };

  PackedMatrix pack(std::vector<Source> sources, int outputs, const Encoding& encoding);
  void pack_panel(std::span<const Source> sources, const Encoding& encoding, std::byte* panel,
                  float* factors) const;
  const std::byte* upload_bytes(std::span<const std::byte> bytes);
  const float* pack_bias(std::span<const Source> sources);
  // Has `fill` write `bytes` on the host, and sends them to `to`.
  void send(std::byte* to, std::size_t bytes, const std::function<void(std::byte*)>& fill);

  LoadPlan* plan_;
  OperandType type_;
  ThreadPool pool_;
  const Stream* stream_;
  WeightMemory* kept_;
  // This is what is left of the allocations that expect() took.
  std::span<std::byte> expected_panels_, expected_fixed_;
  std::array<Staging, 2> staging_;
  std::size_t pieces_ = 0;
};

}  // namespace reasoning_core::cuda
