// What the pieces of a model share: the device, the step's plan, and the activations.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "backend/device.h"

namespace reasoning_core {

// Buffers for one purpose, one for each width that some layer needs. Layers of one shape share a
// buffer. Layers of different shapes may not, since a device may rely on a buffer's padding.
template <class Buffer>
class BuffersByWidth {
 public:
  // The buffer stays at its address for as long as this object lives.
  Buffer* of(int width) { return &buffers_[width]; }

  void reserve(auto& device, int rows) {
    for (auto& [width, buffer] : buffers_) device.reserve(buffer, rows, width);
  }

 private:
  std::map<int, Buffer> buffers_;
};

template <Device D>
struct Workspace {
  Workspace(std::unique_ptr<D> own_device, int hidden)
      : device(std::move(own_device)), hidden_size(hidden) {}

  void reserve(int rows) {
    device->reserve(residual, rows, hidden_size);
    device->reserve(normed, rows, hidden_size);
    projected.reserve(*device, rows);
    attended.reserve(*device, rows);
    activated.reserve(*device, rows);
  }

  // Fills `normed` from the first rows of the residual stream.
  void normalise(int rows, typename D::Vector weight) {
    device->rms_norm(residual, 0, rows, weight, normed);
  }

  typename D::Vector load_vector(const std::optional<Tensor>& tensor) {
    return tensor ? device->load_vector(tensor->floats()) : typename D::Vector{};
  }

  std::unique_ptr<D> device;
  int hidden_size;
  StepPlan plan;
  typename D::Buffer residual;  // [rows, hidden_size]
  // Every part of a layer reads its input from here.
  typename D::Operand normed;                     // [rows, hidden_size]
  BuffersByWidth<typename D::Buffer> projected;   // [rows, query_size + 2 * kv_size]
  BuffersByWidth<typename D::Operand> attended;   // [rows, query_size]
  BuffersByWidth<typename D::Operand> activated;  // [rows, an MLP's size]
};

}  // namespace reasoning_core
