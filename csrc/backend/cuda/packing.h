#pragma once

#include <array>
#include <functional>
#include <span>
#include <vector>

#include "backend/cuda/layout.h"
#include "backend/cuda/runtime.h"
#include "base/thread_pool.h"
#include "model/weights.h"

namespace reasoning_core::cuda {

// What Packer takes on the GPU for a matrix.
std::size_t packed_bytes(int outputs, int inputs, Precision precision);

// Reads tensors from a checkpoint into the GPU's layout. One piece is packed on the threads while
// the last crosses the bus. It is needed only while loading, and `kept` owns what it returns.
class Packer {
 public:
  // `between_pieces` is called on this thread every few megabytes.
  Packer(Precision precision, int threads, const Stream& stream, std::vector<DeviceMemory>& kept,
         std::function<void()> between_pieces);
  Packer(const Packer&) = delete;
  Packer& operator=(const Packer&) = delete;
  ~Packer();

  // The parts' outputs, one after another.
  PackedMatrix stacked(std::span<const Linear* const> parts);
  PackedMatrix gated(const Linear& gate, const Linear& up);
  // Padded with zeros like a row of activations.
  const float* vector(std::vector<float> values);

 private:
  // Where an output's weights come from. Padding has no part.
  struct Source {
    const Linear* part;
    int row;
  };
  struct Staging {
    PinnedMemory memory;
    Event sent;
  };

  PackedMatrix pack(std::vector<Source> sources, int outputs);
  static void pack_panel(std::span<const Source> sources, int inputs, bool int8, std::byte* panel);
  const float* pack_bias(std::span<const Source> sources);
  // Has `fill` write `bytes` on the host, and sends them to `to`.
  void send(std::byte* to, std::size_t bytes, const std::function<void(std::byte*)>& fill);

  bool int8_;
  ThreadPool pool_;
  const Stream* stream_;
  std::vector<DeviceMemory>* kept_;
  std::function<void()> between_pieces_;
  std::array<Staging, 2> staging_;
  std::size_t pieces_ = 0;
};

}  // namespace reasoning_core::cuda
