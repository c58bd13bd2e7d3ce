#pragma once

#include <optional>

#include "backend/layers/parts.h"
#include "backend/layers/workspace.h"

namespace reasoning_core {

// A recurrent layer of any kind. The device runs the convolution and the recurrence.
template <Device D>
class RecurrentMixer final : public Mixer<D> {
 public:
  RecurrentMixer(Workspace<D>& work, int layer, const RecurrentSpec& spec,
                 const RecurrentWeights& weights)
      : work_(&work),
        layer_(layer),
        input_matrix_(weights.strength
                          ? work.device->load(
                                {&weights.query, &weights.key, &weights.value, &*weights.strength})
                          : work.device->load({&weights.query, &weights.key, &weights.value})),
        decays_(work, Use::kDecays, weights.decay_down, weights.decay),
        gates_(work, Use::kGates, weights.gate_down, weights.gate),
        output_matrix_(work.device->load({&weights.output})),
        inputs_(work.buffers.of(Use::kProjected, spec.channels() + spec.value_heads)),
        mixed_(work.operands.of(Use::kAttended, spec.value_size())) {
    work.device->load_recurrent(layer, RecurrentVectors(spec, weights));
  }

  // A row's record depends on the state, so here every row gets as far as its output.
  void write_cache(int rows) override {
    D& device = *work_->device;
    device.matmul(work_->normed, rows, input_matrix_, *inputs_);
    decays_.run(*work_, rows);
    gates_.run(*work_, rows);
    device.recur(layer_, *inputs_, *decays_.outputs, *gates_.outputs, *mixed_);
  }

  void add_output(int rows, float multiplier, typename D::Buffer& out) override {
    work_->device->matmul_add(*mixed_, rows, output_matrix_, multiplier, out);
  }

 private:
  // A projection of the layer's input, which may pass through a bottleneck.
  struct Projection {
    Projection(Workspace<D>& work, Use use, const std::optional<Linear>& down, const Linear& up)
        : matrix(work.device->load({&up})), outputs(work.buffers.of(use, up.weight.rows)) {
      if (!down) return;
      down_matrix = work.device->load({&*down});
      narrow = work.buffers.of(Use::kBottleneck, down->weight.rows);
      narrow_operand = work.operands.of(Use::kBottleneck, down->weight.rows);
    }

    void run(Workspace<D>& work, int rows) {
      if (narrow) {
        work.device->matmul(work.normed, rows, down_matrix, *narrow);
        work.device->to_operand(*narrow, rows, *narrow_operand);
      }
      work.device->matmul(narrow ? *narrow_operand : work.normed, rows, matrix, *outputs);
    }

    typename D::Matrix matrix, down_matrix{};
    typename D::Buffer* outputs;
    typename D::Buffer* narrow = nullptr;
    typename D::Operand* narrow_operand = nullptr;
  };

  Workspace<D>* work_;
  int layer_;
  typename D::Matrix input_matrix_;
  Projection decays_, gates_;
  typename D::Matrix output_matrix_;
  typename D::Buffer* inputs_;  // [rows][queries, keys, values, strengths]
  typename D::Operand* mixed_;
};

}  // namespace reasoning_core
