#pragma once

#include <array>
#include <functional>
#include <span>
#include <vector>

#include "backend/cuda/layout.h"
#include "backend/cuda/runtime.h"
#include "base/thread_pool.h"
#include "model/weights.h"
#include "reasoning_core/options.h"

namespace reasoning_core::cuda {

// Returns the bytes that a matrix will take on the GPU.
std::size_t packed_bytes(int outputs, int inputs, Precision precision);

// Reads tensors from a checkpoint into the GPU's layout. One piece is packed on the threads while
// the last crosses the bus. A packer is needed only while loading, and `kept` owns what it returns.
class Packer {
 public:
  // `between_pieces` is called on this thread every few megabytes.
  Packer(Precision precision, int threads, const Stream& stream, std::vector<DeviceMemory>& kept,
         std::function<void()> between_pieces);
  Packer(const Packer&) = delete;
  Packer& operator=(const Packer&) = delete;
  ~Packer();

  // The matrix has the parts' outputs, one part after another.
  PackedMatrix stacked(std::span<const Linear* const> parts);
  PackedMatrix gated(const Linear& gate, const Linear& up);
  // The vector is padded with zeros, like a row of activations.
  const float* vector(std::vector<float> values);

 private:
  // A source says where an output's weights come from. For padding, `part` is null.
  struct Source {
    const Linear* part;
    int row;
  };
  struct Staging {
    PinnedMemory memory;
    Event sent;
  };

  PackedMatrix pack(std::vector<Source> sources, int outputs);
  static void pack_panel(std::span<const Source> sources, int inputs, WeightFormat format,
                         std::byte* panel);
  const float* pack_bias(std::span<const Source> sources);
  // Has `fill` write `bytes` on the host, and sends them to `to`.
  void send(std::byte* to, std::size_t bytes, const std::function<void(std::byte*)>& fill);

  Precision precision_;
  ThreadPool pool_;
  const Stream* stream_;
  std::vector<DeviceMemory>* kept_;
  std::function<void()> between_pieces_;
  std::array<Staging, 2> staging_;
  std::size_t pieces_ = 0;
};

}  // namespace reasoning_core::cuda
