// These are the CPU's paged attention kernels, which serve prefill and decoding alike.
// backend/cpu/kernels.h describes the layouts, and backend/attention_plan.h defines tasks, visits
// and spans.
//
// Each query has a "state", which is its online softmax: the weighted sum of the values so far, the
// sum of the weights, and the "reference" that is subtracted from scores in place of their maximum.
// The state is updated page by page in position order, by arithmetic that involves no other query,
// so no result depends on the batch.
#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/page_product.h"
#include "backend/cpu/kernels/simd.h"
#include "backend/cpu/kernels/transpose.h"

namespace reasoning_core::cpu {
namespace {

// This many queries go through each stage together, so that the latency of one query's work
// overlaps with the next's.
constexpr int kBlockQueries = 12;
// Scores are in base 2 and the reference is a whole number, so rescaling a state is exact. The
// reference is raised only when a score exceeds it by more than this, which is rare after the first
// page.
constexpr float kHeadroom = 8;

// One KV head's share of a page. Keys and values that need no scaling have null scales.
template <class Key, class Value>
struct PageView {
  const Key* keys;
  const Value* values;
  const float* key_scales;
  const float* value_scales;
  // In latent attention, the keys go on here.
  const std::uint16_t* rotary_keys = nullptr;
};

// Rescales a state to a new `reference`, which must not be below its present one.
RC_INLINE void rebase_state(const HeadShape& shape, float* state, float reference) {
  float& present = state[shape.padded_dim + kStateReference];
  const Floats factor = exp2(splat(present - reference));
  for (int i = 0; i < shape.padded_dim + kLanes; i += kLanes) {
    store(state + i, load(state + i) * factor);
  }
  present = reference;
}

// A query sees the positions [first, end) of a page. `end` is 0 if it sees none.
struct Visible {
  int first, end;
};

// Replaces one query's scores on a page with their softmax weights, and adds those to the sums in
// its state. The positions that it does not see are masked.
RC_INLINE void weigh_scores(const HeadShape& shape, float* scores, Visible visible, float* state) {
  if (visible.end == 0) return;
  Floats values[kPageVectors];
  RC_UNROLL for (int v = 0; v < kPageVectors; ++v) values[v] = load(scores + v * kLanes);
  if (visible.end - visible.first < kPageTokens) {
    RC_UNROLL for (int v = 0; v < kPageVectors; ++v) {
      const Ints positions = lane_numbers() + v * kLanes;
      const Ints is_visible = (positions >= visible.first) & (positions < visible.end);
      values[v] = is_visible ? values[v] : splat(-kInfinity);
    }
  }
  Floats peak = values[0];
  RC_UNROLL for (int v = 1; v < kPageVectors; ++v) peak = max(peak, values[v]);
  float* extra = state + shape.padded_dim;
  if (any(peak > splat(extra[kStateReference] + kHeadroom))) {
    rebase_state(shape, state, __builtin_ceilf(max_lane(peak)));
  }
  const Floats reference = splat(extra[kStateReference]);
  Floats sums = load(extra + kStateSums);
  RC_UNROLL for (int v = 0; v < kPageVectors; ++v) {
    const Floats weights = exp2(values[v] - reference);
    store(scores + v * kLanes, weights);
    sums += weights;
  }
  store(extra + kStateSums, sums);
}

RC_INLINE void scale_scores(float* scores, int queries, const float* by_position) {
  for (int i = 0; i < queries * kPageTokens; i += kLanes) {
    store(scores + i, load(scores + i) * load(by_position + i % kPageTokens));
  }
}

// Updates the states of `count` consecutive queries of a task with one page.
template <class Page>
RC_INLINE void attend_block(const HeadShape& shape, Rows q, Rows states, const Visible* visible,
                            int count, const Page& page, Prefetcher& upcoming) {
  alignas(64) float memory[kBlockQueries * kPageTokens];
  const Rows scores{memory, kPageTokens};
  multiply_page<false>(q, scores, count, page.keys, {shape.value_dim, kPageTokens}, upcoming);
  if (page.key_scales) scale_scores(memory, count, page.key_scales);
  if (page.rotary_keys) {
    multiply_page<true>({q.data + shape.value_dim, q.stride}, scores, count, page.rotary_keys,
                        {shape.rotary_dim, kPageTokens}, upcoming);
  }
  for (int i = 0; i < count; ++i) weigh_scores(shape, scores[i], visible[i], states[i]);
  if (page.value_scales) scale_scores(memory, count, page.value_scales);
  // A value beyond a query's last position must never be read, since it may be NaN and 0 times NaN
  // is not 0. So queries are multiplied together only if they see the same positions.
  for (int first = 0, end = 0; first < count; first = end) {
    while (end < count && visible[end].end == visible[first].end) ++end;
    if (visible[first].end == 0) continue;
    multiply_page<true>(scores.from(first), states.from(first), end - first, page.values,
                        {visible[first].end, shape.padded_dim}, upcoming);
  }
}

// Updates the states of all the visit's queries with its page. `q` and `states` start at the
// visit's first query.
template <class Page>
void attend_view(const AttentionTask& task, const AttentionPlan::Visit& visit, Rows q, Rows states,
                 const Page& page, Prefetcher& upcoming) {
  const HeadShape shape = task.shape;
  const int queries = (visit.end - visit.begin) * shape.group;
  int row = visit.begin;
  int head = 0;
  for (int done = 0; done < queries; done += kBlockQueries) {
    const int count = min(kBlockQueries, queries - done);
    Visible visible[kBlockQueries];
    for (int i = 0; i < count; ++i) {
      const int end = task.queries[row].position - visit.first_position + 1;
      const int first = max(0, end - task.window);
      visible[i] = {first, first < kPageTokens ? min(kPageTokens, end) : 0};
      if (++head == shape.group) {
        head = 0;
        ++row;
      }
    }
    attend_block(shape, q.from(done), states.from(done), visible, count, page, upcoming);
  }
}

// Writes a page's int8 keys as floats, scaled, and with the rotated bias that they were stored
// without.
template <class Page>
void restore_keys(const AttentionTask& task, const Page& page, int kv_head, int first_position) {
  const int pairs = task.key_bias.pairs;
  const float* bias = task.key_bias.values + kv_head * task.shape.head_dim;
  const std::uint16_t* table = task.key_bias.rotations + std::ptrdiff_t{first_position} * pairs * 2;
  const auto restore = [&](int dim, int at, Floats added) RC_INLINE_LAMBDA {
    const int place = dim * kPageTokens + at;
    store(task.widened + place, fma(read_kv(page.keys + place), load(page.key_scales + at), added));
  };
  for (int i = 0; i < pairs; ++i, table += 2 * kPageTokens) {
    const Floats x = splat(bias[i]);
    const Floats y = splat(bias[pairs + i]);
    RC_UNROLL for (int at = 0; at < kPageTokens; at += kLanes) {
      const Floats cosine = read_kv(table + at);
      const Floats sine = read_kv(table + kPageTokens + at);
      restore(i, at, fma(x, cosine, -y * sine));
      restore(pairs + i, at, fma(y, cosine, x * sine));
    }
  }
  for (int dim = 2 * pairs; dim < task.shape.head_dim; ++dim) {
    RC_UNROLL for (int at = 0; at < kPageTokens; at += kLanes) restore(dim, at, Floats{});
  }
}

// The latents are stored as keys are, so they are transposed to serve as values. A task's KV heads
// all read the same page, and only the first has to do that.
template <class Element>
PageView<Element, Element> view_latents(const AttentionTask& task, int kv_head,
                                        const Element* latents) {
  const HeadShape& shape = task.shape;
  auto* values = reinterpret_cast<Element*>(task.widened);
  for (int dim = 0; kv_head == 0 && dim < shape.padded_dim; dim += kPageTokens)
    transpose_square<kPageTokens>(latents + dim * kPageTokens, values + dim * kPageTokens);
  const auto* rotary =
      reinterpret_cast<const std::uint16_t*>(latents + shape.padded_dim * kPageTokens);
  const auto* scales = sizeof(Element) == 1
                           ? reinterpret_cast<const float*>(rotary + shape.rotary_dim * kPageTokens)
                           : nullptr;
  return {latents, values, scales, scales, rotary};
}

template <class Element>
void attend_page(const AttentionTask& task, const AttentionPlan::Visit& visit, int kv_head, Rows q,
                 Rows states, const Element* keys, Prefetcher& upcoming) {
  const HeadShape& shape = task.shape;
  if (shape.rotary_dim > 0) {
    attend_view(task, visit, q, states, view_latents(task, kv_head, keys), upcoming);
    return;
  }
  PageView<Element, Element> page{keys, keys + shape.head_dim * kPageTokens, nullptr, nullptr};
  if constexpr (sizeof(Element) == 1) {
    page.key_scales = reinterpret_cast<const float*>(page.values + shape.padded_dim * kPageTokens);
    page.value_scales = page.key_scales + kPageTokens;
    if (task.key_bias.pairs > 0) {
      restore_keys(task, page, kv_head, visit.first_position);
      const PageView<float, Element> restored{task.widened, page.values, nullptr,
                                              page.value_scales};
      attend_view(task, visit, q, states, restored, upcoming);
      return;
    }
  }
  attend_view(task, visit, q, states, page, upcoming);
}

// Copies one KV head's queries to `q`, scaled so that their scores come out in base 2, and resets
// their states.
void start_queries(const AttentionTask& task, int kv_head, float* q, float* state) {
  const HeadShape shape = task.shape;
  const float scale = kLog2E / __builtin_sqrtf(static_cast<float>(shape.head_dim));
  const int width = shape.group * shape.head_dim;
  for (int query = task.task->begin; query < task.task->end; ++query, q += width) {
    const float* source = task.q + task.queries[query].row * task.q_stride + kv_head * width;
    for (int i = 0; i < width; ++i) q[i] = source[i] * scale;
    for (int head = 0; head < shape.group; ++head, state += shape.padded_dim + kStateExtra) {
      for (int i = 0; i < shape.padded_dim + kLanes; i += kLanes) store(state + i, Floats{});
      state[shape.padded_dim + kStateReference] = -kInfinity;
    }
  }
}

template <class Element>
void attend_pages(const AttentionTask& task) {
  const HeadShape& shape = task.shape;
  const int task_queries = (task.task->end - task.task->begin) * shape.group;
  const Rows q{task.scratch, shape.head_dim};
  const Rows states{task.states, shape.padded_dim + kStateExtra};
  for (int head = 0; head < task.kv_heads; ++head) {
    start_queries(task, head, q[head * task_queries], states[head * task_queries]);
  }
  const auto page_of = [&](const AttentionPlan::Visit& visit) RC_INLINE_LAMBDA {
    return task.kv + (task.slots ? task.slots[visit.slot] : visit.slot) * task.page_bytes;
  };
  for (int index = task.task->first_visit; index < task.task->end_visit; ++index) {
    const AttentionPlan::Visit& visit = task.visits[index];
    const std::byte* page = page_of(visit);
    const std::byte* next_page =
        index + 1 < task.task->end_visit ? page_of(task.visits[index + 1]) : task.kv_after;
    const int tiles = ((visit.end - visit.begin) * shape.group + kTileQueries - 1) / kTileQueries;
    const int steps = tiles * (kPageVectors / kTileVectors) * (shape.head_dim + shape.padded_dim);
    Prefetcher upcoming = spread_prefetch(next_page, shape.bytes, steps);
    for (int head = 0; head < task.kv_heads; ++head, page += shape.step) {
      const int first = head * task_queries + (visit.begin - task.task->begin) * shape.group;
      upcoming.address =
          bits_as<std::uintptr_t>(head + 1 < task.kv_heads ? page + shape.step : next_page);
      attend_page(task, visit, head, q.from(first), states.from(first),
                  reinterpret_cast<const Element*>(page), upcoming);
    }
  }
}

void attend(const AttentionTask& task) {
  if (task.shape.format == KvFormat::kInt8) {
    attend_pages<std::int8_t>(task);
  } else {
    attend_pages<std::uint16_t>(task);
  }
}

// Merges a query's state for one span into `total`, its state for the spans before.
void fold_state(const HeadShape& shape, const float* span, float* total) {
  const int reference = shape.padded_dim + kStateReference;
  if (span[reference] > total[reference]) rebase_state(shape, total, span[reference]);
  const Floats factor = exp2(splat(span[reference] - total[reference]));
  for (int i = 0; i < shape.padded_dim + kLanes; i += kLanes) {
    store(total + i, fma(load(span + i), factor, load(total + i)));
  }
}

// Writes a query's attention output, which is the weighted sum of the values divided by the sum of
// the weights.
void finish_state(const HeadShape& shape, const float* __restrict total, float sink,
                  float* __restrict out) {
  const float* extra = total + shape.padded_dim;
  const Floats sunk = exp2(min(splat(127), splat(sink * kLog2E - extra[kStateReference])));
  const float scale = 1 / (sum_lanes(load(extra + kStateSums)) + sunk[0]);
  for (int i = 0; i < shape.value_dim; ++i) out[i] = total[i] * scale;
}

}  // namespace
}  // namespace reasoning_core::cpu
