#include "backend/cpu/recurrence.h"

#include <cmath>

namespace reasoning_core::cpu {
namespace {

constexpr int kHeadsInConvolution = 16;

}  // namespace

template <class Element>
Element* Recurrence::unit(int part, const Strip& strip, int index) const {
  if (part == kNoPart || strip.unit_bytes == 0) return nullptr;
  const PlaceInPart place = strip.place_of(index);
  return reinterpret_cast<Element*>(pages_->page(plan_->step->part_slots[part + place.slot]) +
                                    place.offset);
}

void Recurrence::run(int layer, const RecurrentSpec& spec, const StepPlan& plan,
                     const Buffers& buffers, float epsilon) {
  spec_ = spec;
  layout_ = &pages_->layout().recurrent(layer);
  weights_ = &vectors_[layer];
  plan_ = &plan;
  buffers_ = buffers;
  const int rows = count_of(plan.rows);
  const int threads = pool_->threads();
  convolved_.reserve(
      rows, 2 * spec.key_heads * layout_->padded_key + spec.value_heads * layout_->padded_value);
  states_.reserve(threads, layout_->states.unit_bytes / 4);
  keys_.reserve(threads, layout_->keys.unit_bytes / 4);
  updates_.reserve(threads, layout_->updates.unit_bytes / 4);
  scratch_.reserve(threads, 2 * kPageTokens * (layout_->padded_key + layout_->padded_value));

  const RecurrencePlan& recurrence = plan.recurrence;
  const int heads = 2 * spec.key_heads + spec.value_heads;
  const int parts = ceil_div(heads, kHeadsInConvolution);
  pool_->run(count_of(recurrence.chunks) * parts, [&](int task, int /*thread*/) {
    const int first = task % parts * kHeadsInConvolution;
    for (int head = first; head < std::min(heads, first + kHeadsInConvolution); ++head)
      convolve(recurrence.chunks[task / parts], head);
  });
  // The chains of one head come together, so that siblings find their common state in the cache.
  const int chains = count_of(recurrence.chains);
  pool_->run(spec.value_heads * chains, [&](int task, int thread) {
    run_chain(recurrence.chains[task % chains], task / chains, thread);
  });
  pool_->run(rows, [&](int row, int /*thread*/) { gate_and_normalise(row, epsilon); });
}

void Recurrence::convolve(const Chunk& chunk, int head) const {
  const int key_head = head - spec_.key_heads;
  const int value_head = key_head - spec_.key_heads;
  const bool is_value = value_head >= 0;
  const bool is_key = !is_value && key_head >= 0;
  const int index = is_value ? value_head : head;
  const Strip& inputs = is_value ? layout_->value_inputs : layout_->key_inputs;
  const Strip& tails = is_value ? layout_->value_tails : layout_->key_tails;
  const auto offset = [&](int key_size, int value_size) {
    return is_value ? 2 * spec_.key_heads * key_size + index * value_size : index * key_size;
  };
  const int channel = offset(spec_.key_dim, spec_.value_dim);
  const Chunk* previous =
      chunk.previous == RecurrencePlan::kNone ? nullptr : &plan_->recurrence.chunks[chunk.previous];
  const float length = is_key ? 1 : 1 / std::sqrt(static_cast<float>(spec_.key_dim));
  kernels_->convolve(
      {.chunk = &chunk,
       .previous = previous,
       .dim = is_value ? spec_.value_dim : spec_.key_dim,
       .padded = is_value ? layout_->padded_value : layout_->padded_key,
       .taps = spec_.taps,
       .length = spec_.has_delta_rule() && !is_value ? length : 0,
       .is_key = is_key,
       .inputs = buffers_.inputs->row(0) + channel,
       .input_stride = buffers_.inputs->stride(),
       .weights = &weights_->taps[channel],
       .weight_stride = spec_.channels(),
       .biases = &weights_->tap_biases[channel],
       .records = unit<std::uint16_t>(chunk.records, inputs, index),
       .previous_records =
           unit<std::uint16_t>(previous ? previous->records : kNoPart, inputs, index),
       .tail_before = unit<std::uint16_t>(chunk.state_before, tails, index),
       .tail_after = unit<std::uint16_t>(chunk.state_after, tails, index),
       .keys = unit<std::uint16_t>(is_key ? chunk.records : kNoPart, layout_->keys, key_head),
       .out = convolved_.row(0) + offset(layout_->padded_key, layout_->padded_value),
       .out_stride = convolved_.stride()});
}

RecurrentHead Recurrence::head_of(int head, int thread) const {
  const int key_size = spec_.key_heads * layout_->padded_key;
  const float* queries = convolved_.row(0) + head / spec_.group_size() * layout_->padded_key;
  return {.spec = &spec_,
          .layout = layout_,
          .queries = queries,
          .keys = queries + key_size,
          .values = convolved_.row(0) + 2 * key_size + head * layout_->padded_value,
          .stride = convolved_.stride(),
          .strengths = buffers_.inputs->row(0) + spec_.channels() + head,
          .strength_stride = buffers_.inputs->stride(),
          .decays = buffers_.decays->row(0) + head * spec_.decays_in_head(),
          .decay_stride = buffers_.decays->stride(),
          .decay_biases = &weights_->decay_biases[head * spec_.decays_in_head()],
          .rate = weights_->rates[head],
          .skip = weights_->skips[head],
          .out = buffers_.out->row(0) + head * spec_.value_dim,
          .out_stride = buffers_.out->stride(),
          .own_keys = reinterpret_cast<std::uint16_t*>(keys_.row(thread)),
          .own_updates = reinterpret_cast<std::byte*>(updates_.row(thread)),
          .scratch = scratch_.row(thread)};
}

void Recurrence::run_chain(const RecurrencePlan::Chain& chain, int head, int thread) const {
  const RecurrencePlan& recurrence = plan_->recurrence;
  const RecurrentHead shared = head_of(head, thread);
  const float* state = unit<float>(recurrence.chunks[recurrence.links[chain.first]].state_before,
                                   layout_->states, head);
  for (int link = chain.first; link < chain.end; ++link) {
    const Chunk& chunk = recurrence.chunks[recurrence.links[link]];
    const bool writes = link >= chain.first_written;
    auto* next = unit<float>(writes ? chunk.state_after : kNoPart, layout_->states, head);
    if (!next && link + 1 < chain.end) next = states_.row(thread);
    kernels_->recur(shared, {.chunk = &chunk,
                             .writes = writes,
                             .keys = unit<std::uint16_t>(chunk.records, layout_->keys,
                                                         head / spec_.group_size()),
                             .updates = unit<std::byte>(chunk.records, layout_->updates, head),
                             .state = state,
                             .next_state = next});
    state = next;
  }
}

// Mamba2 gates before its norm, and the delta rule after it.
void Recurrence::gate_and_normalise(int row, float epsilon) const {
  float* out = buffers_.out->row(row);
  const auto gate = [&] {
    const bool is_kda = spec_.kind == RecurrentSpec::Kind::kKda;
    kernels_->gate(buffers_.gates->row(row), 1, is_kda ? Gating::kSigmoid : Gating::kSilu,
                   spec_.value_size(), out);
  };
  if (!spec_.has_delta_rule()) gate();
  for (int first = 0; first < spec_.value_size(); first += spec_.norm_size())
    kernels_->rms_norm(out + first, &weights_->norm[first], spec_.norm_size(), epsilon,
                       out + first);
  if (spec_.has_delta_rule()) gate();
}

}  // namespace reasoning_core::cpu
