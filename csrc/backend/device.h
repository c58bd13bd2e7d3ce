// What a device must offer for the models in backend/layers/ to run on it. CpuDevice and CudaDevice
// satisfy this concept, and tests/cpp/test_conformance.cpp checks what their operations compute.
#pragma once

#include <concepts>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/recurrent_vectors.h"
#include "backend/step_plan.h"
#include "backend/weight_format.h"
#include "model/weights.h"

namespace reasoning_core {

// A device has five types of its own, and the models never look inside them:
//
// - A Matrix and a Vector are loaded weights. They are cheap to copy, and live until the device
//   drops its weights. A Vector that was constructed by default stands for a weight that the model
//   lacks.
// - A MatrixSet is loaded matrices of one shape, one for each expert or for each head.
// - A Buffer holds rows of float32 activations.
// - An Operand holds rows that a matrix will multiply, in the precision that the products read.
//
// Every operation must give a row the same bits whichever rows are beside it. A device may merely
// queue its operations, since only finish() has to wait for them.
template <class D>
concept Device = requires(
    D device, const D::Matrix matrix, const D::Vector vector, D::Buffer buffer, D::Operand operand,
    const D::MatrixSet set, std::span<const Linear* const> linears, const RoutingSpec routing,
    float epsilon, const Linear linear, const StepPlan plan, const Activation activation,
    Gating gating, std::function<void(int rows, int sampled_rows)> reserve_buffers, Slot slot,
    int layer, int first, int rows, int columns, float multiplier, const Weights weights,
    Precision precision) {
  // These six are the device's side of the Backend methods of the same names.
  { device.info() } -> std::same_as<BackendInfo>;
  { device.host_address(slot) } -> std::same_as<std::byte*>;
  { device.new_copier() } -> std::same_as<std::unique_ptr<PageCopier>>;
  device.check_room(weights, precision);
  device.sleep();
  device.wake();
  // This is the most queries that a task of an attention plan may have.
  { device.task_rows() } -> std::same_as<int>;
  { device.layout() } -> std::same_as<const PageLayout&>;
  { device.kv_format() } -> std::same_as<KvFormat>;
  // Logits are large, so they exist for only this many rows at a time.
  { D::kLogitRows } -> std::convertible_to<int>;

  // load() stacks the outputs of its parts, and load_gated() makes a matrix for a gated Activation.
  { device.load({&linear, &linear}) } -> std::same_as<typename D::Matrix>;
  { device.load_gated(linear, linear) } -> std::same_as<typename D::Matrix>;
  { device.load_set(linears) } -> std::same_as<typename D::MatrixSet>;
  { device.load_gated_set(linears, linears) } -> std::same_as<typename D::MatrixSet>;
  { device.load_vector(std::vector<float>()) } -> std::same_as<typename D::Vector>;
  // The layer's keys are then stored without this bias; see backend/key_smoothing.h.
  device.load_key_bias(layer, std::vector<float>());
  device.load_recurrent(layer, RecurrentVectors());
  // This follows the last load. A device that sizes its pool from the memory that is left first
  // calls `reserve_buffers`, with the rows of its largest step.
  device.finish_loading(reserve_buffers);
  // Both of these drop the weights. The second is followed by loads and finish_loading() as in a
  // new device, except that the pool stays as it is.
  device.drop_weights();
  device.start_reloading(weights, precision);
  // These make room for so many rows, and do not keep the contents. A buffer's width never changes.
  device.reserve(buffer, rows, columns);
  device.reserve(operand, rows, columns);

  // A step is begin(), the operations, submit() and finish(). begin() makes the step's page copies,
  // and the plan must stay unchanged until finish() returns.
  device.begin(plan);
  device.submit();
  { device.finish() } -> std::same_as<StepResult&>;

  // Looks up the token of each of the plan's rows in a table.
  device.embed(matrix, multiplier, buffer);
  // These bring in Step::inputs, which only a drafting head has.
  device.read_inputs(buffer);
  device.read_inputs(operand);
  // Normalises the rows from `first` on into the first rows of the operand.
  device.rms_norm(buffer, first, rows, vector, epsilon, operand);
  // Normalises so many columns of each row, from the column `first` on, where they are.
  device.rms_norm_in_place(buffer, rows, first, columns, vector, epsilon);
  // Adds the normalised rows of the first buffer to those of the second.
  device.add_rms_norm(buffer, rows, vector, epsilon, buffer);
  // Copies rows that no norm has bounded.
  device.to_operand(buffer, rows, operand);
  // These set each value to 0, multiply it, and replace it by multiplier * tanh(x / multiplier).
  device.clear(buffer, rows);
  device.scale(buffer, rows, multiplier);
  device.soft_cap(buffer, rows, multiplier);
  // Multiplies each value by a function of its gate. A buffer of one column gates whole rows.
  device.gate(operand, rows, buffer, gating);

  // These store a product, add a multiple of it, and store its activation.
  device.matmul(operand, rows, matrix, buffer);
  device.matmul_add(operand, rows, matrix, multiplier, buffer);
  device.matmul_activate(operand, rows, matrix, activation, operand);
  // The buffer has each row's queries, keys and values. This normalises the first two with the two
  // vectors, rotates them, and stores the keys and values in the row's pages.
  device.rope_and_write_kv(layer, vector, vector, buffer);
  // Attends with the queries that rope_and_write_kv() or finish_latent_queries() prepared from the
  // same buffer, for the first `rows`. The vector has each head's sink, if the layer has sinks.
  device.attend(layer, rows, vector, buffer, operand);

  // Takes all the rows through a recurrent layer, and writes their records and the states that the
  // step asks for. The first buffer has each row's queries, keys, values and strengths, the second
  // the inputs of its decays, and the third its gates. The result is normalised and gated.
  device.recur(layer, buffer, buffer, buffer, operand);

  // Each row of the input and of the output has an equal slice for each matrix of the set. A
  // matrix reads the start of its slice of the one, and writes the start of its slice of the other.
  device.matmul_heads(buffer, rows, set, buffer);
  device.matmul_heads(operand, rows, set, operand);
  // The buffer has each row's latent and rotary key. This rotates the key, and stores both.
  device.rope_and_write_latent(layer, buffer);
  // The second buffer has each head's query in the latent's space. This completes them with the
  // rotated ends of the queries in the first.
  device.finish_latent_queries(layer, rows, buffer, buffer);

  // Chooses each row's experts from the router's logits, with the selection bias and the
  // experts' own scales, if there are any.
  // A "route" is one row's choice of one expert. The next three operations follow these routes, and
  // their results have a row for each route, in an order of the device's choosing.
  device.route(layer, buffer, rows, routing, vector, vector);
  // If the plan reports experts, this has the layer's after finish(), as [sampled row][choice].
  { device.chosen_experts(layer) } -> std::same_as<std::span<const int>>;
  // The first takes a row for each token, and the second takes what the first gave.
  device.experts_activate(operand, set, activation, operand);
  device.experts_matmul(operand, set, buffer);
  // Sums each row's weighted routes, from its best choice to its worst, and adds a multiple of
  // that.
  device.combine(buffer, multiplier, buffer);

  // Serves the step's taps on the residual stream as it enters this layer.
  device.tap(layer, buffer);
  // Serves the samples on the rows from `first` on, whose logits start at the buffer's first row.
  device.sample(buffer, first, rows);
};

}  // namespace reasoning_core
