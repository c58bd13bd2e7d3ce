// What the pieces of a model share: the device, the step's plan, and the activations.
#pragma once

#include <atomic>
#include <compare>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "backend/device.h"
#include "base/fail.h"
#include "base/numeric.h"

namespace reasoning_core {

// What a part of a layer keeps in a buffer while it runs.
enum class Use : std::uint8_t {
  kProjected,
  kAttended,
  kActivated,
  kLatent,
  kBottleneck,
  kAbsorbed,
  kValues,
  kRouterLogits,
  kExpertOutputs,
  kGates,
  kDecays,
  kPartOutput,
  kEmbedded
};

// The buffers of the layers' parts. Layers of one shape share a buffer for each use. Layers of
// different shapes may not, since a device may rely on a buffer's padding.
template <class Buffer>
class SharedBuffers {
 public:
  // The buffer has `rows_each` rows for each row of a step. It stays at its address for as long as
  // this object lives.
  Buffer* of(Use use, int width, int rows_each = 1) { return &buffers_[{use, width, rows_each}]; }

  void reserve(auto& device, int rows) {
    for (auto& [key, buffer] : buffers_) device.reserve(buffer, rows * key.rows_each, key.width);
  }

 private:
  struct Key {
    Use use;
    int width, rows_each;
    auto operator<=>(const Key&) const = default;
  };
  std::map<Key, Buffer> buffers_;
};

template <Device D>
struct Workspace {
  Workspace(std::unique_ptr<D> own_device, const ModelSpec& spec)
      : device(std::move(own_device)),
        hidden_size(spec.hidden_size),
        norm_epsilon(spec.norm_epsilon),
        plan(device->layout()) {}

  void reserve(int rows) {
    device->reserve(residual, rows, hidden_size);
    device->reserve(normed, rows, hidden_size);
    buffers.reserve(*device, rows);
    operands.reserve(*device, rows);
  }

  // Fills `normed` from the first rows of the residual stream, or of another buffer of its width.
  void normalise(int rows, typename D::Vector weight) { normalise(residual, rows, weight); }
  void normalise(const typename D::Buffer& from, int rows, typename D::Vector weight) {
    device->rms_norm(from, 0, rows, weight, norm_epsilon, normed);
  }

  typename D::Vector load_vector(const std::optional<Tensor>& tensor, float multiplier = 1) {
    if (!tensor) return {};
    std::vector<float> values = tensor->floats();
    for (float& value : values) value *= multiplier;
    return device->load_vector(std::move(values));
  }

  // A forward pass calls this between layers, so that closing an engine need not wait for a step.
  void check_not_abandoned() const {
    if (abandoned) fail(ErrorCode::kState, "the engine was closed during a step");
  }

  std::unique_ptr<D> device;
  std::atomic<bool> abandoned{false};
  int hidden_size;
  float norm_epsilon;
  StepPlan plan;
  typename D::Buffer residual;  // [rows, hidden_size]
  // Every part of a layer reads its input from here.
  typename D::Operand normed;  // [rows, hidden_size]
  // If a layer needs the tokens' embeddings, it sets this, and the model then fills it.
  typename D::Operand* embedded = nullptr;
  SharedBuffers<typename D::Buffer> buffers;
  SharedBuffers<typename D::Operand> operands;
};

}  // namespace reasoning_core
