// Paged attention for prefill and decode alike. A query's state moves from page to page in
// position order, by arithmetic that involves no other query.
#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/simd.h"

namespace reasoning_core::cpu {
namespace {

constexpr int kPageVectors = kPageTokens / kLanes;
// A register tile is kTileQueries by kTileVectors, and takes kPageVectors in one pass or more.
constexpr int kTileVectors = min(kPageVectors, kAccumulators / 2);
constexpr int kTileQueries = min(6, kAccumulators / kTileVectors);
// This many queries go through each stage together, so that one's latency hides behind the next.
constexpr int kBlockQueries = 12;
// Scores are in base 2 and are measured from a whole number, so rescaling is exact. That number
// moves only when a score exceeds it by this much, which after the first page is rare.
constexpr float kHeadroom = 8;

RC_INLINE Floats read_kv(const std::int8_t* at) { return load_int8(at); }
RC_INLINE Floats read_kv(const std::uint16_t* at) { return widen(load<Halves>(at)); }

// c[query][kPageTokens] (+)= a[query][begin, end) * b[begin, end)[kPageTokens]
template <class Element>
struct PageProduct {
  const float* a;
  std::ptrdiff_t a_stride;
  const Element* b;
  float* c;
  std::ptrdiff_t c_stride;
  int begin, end;
};

template <int kQueries, bool kAdd, class Element>
RC_INLINE void multiply_page_tile(const PageProduct<Element>& product, Prefetcher& upcoming) {
  for (int column = 0; column < kPageTokens; column += kTileVectors * kLanes) {
    Floats sums[kQueries][kTileVectors];
    float* c = product.c + column;
    RC_UNROLL for (int q = 0; q < kQueries; ++q) {
      RC_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        sums[q][v] = kAdd ? load(c + q * product.c_stride + v * kLanes) : Floats{};
      }
    }
    Prefetcher prefetcher = upcoming;
    for (std::ptrdiff_t k = product.begin; k < product.end; ++k) {
      prefetcher.step();
      RC_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const Floats b = read_kv(product.b + k * kPageTokens + column + v * kLanes);
        RC_UNROLL for (int q = 0; q < kQueries; ++q) {
          sums[q][v] = fma(splat(product.a[q * product.a_stride + k]), b, sums[q][v]);
        }
      }
    }
    upcoming = prefetcher;
    RC_UNROLL for (int q = 0; q < kQueries; ++q) {
      RC_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        store(c + q * product.c_stride + v * kLanes, sums[q][v]);
      }
    }
  }
}

template <bool kAdd, class Element>
[[gnu::noinline]] void multiply_page(PageProduct<Element> product, int queries,
                                     Prefetcher& upcoming) {
  for (; queries > 0; queries -= kTileQueries) {
    with_constant<kTileQueries>(
        queries, [&](auto count) { multiply_page_tile<count.value, kAdd>(product, upcoming); });
    product.a += kTileQueries * product.a_stride;
    product.c += kTileQueries * product.c_stride;
  }
}

// Measures the state from `reference` on, which is not below its present one.
RC_INLINE void rebase_state(const HeadShape& shape, float* state, float reference) {
  float& present = state[shape.padded_dim + kStateReference];
  const Floats factor = exp2(splat(present - reference));
  for (int i = 0; i < shape.padded_dim + kLanes; i += kLanes) {
    store(state + i, load(state + i) * factor);
  }
  present = reference;
}

// Turns one query's scores on a page into weights. Only the first `visible` count.
RC_INLINE void weigh_scores(const HeadShape& shape, float* scores, int visible, float* state) {
  Floats values[kPageVectors];
  RC_UNROLL for (int v = 0; v < kPageVectors; ++v) values[v] = load(scores + v * kLanes);
  if (visible < kPageTokens) {
    RC_UNROLL for (int v = 0; v < kPageVectors; ++v) {
      values[v] = lane_numbers() + v * kLanes < visible ? values[v] : splat(-kInfinity);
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

// Consecutive queries of a task, on one page.
struct QueryBlock {
  int count;
  const float* q;  // [count][head_dim]
  float* states;
  int visible[kBlockQueries];
};

template <class Element>
void attend_block(const HeadShape& shape, const QueryBlock& block, const Element* keys,
                  Prefetcher& upcoming) {
  const std::ptrdiff_t state_size = shape.padded_dim + kStateExtra;
  alignas(64) float scores[kBlockQueries * kPageTokens];
  multiply_page<false, Element>(
      {block.q, shape.head_dim, keys, scores, kPageTokens, 0, shape.head_dim}, block.count,
      upcoming);
  const Element* values = keys + shape.head_dim * kPageTokens;
  const auto* scales = reinterpret_cast<const float*>(values + shape.padded_dim * kPageTokens);
  if (shape.int8) scale_scores(scores, block.count, scales);
  for (int q = 0; q < block.count; ++q) {
    weigh_scores(shape, scores + q * kPageTokens, block.visible[q], block.states + q * state_size);
  }
  if (shape.int8) scale_scores(scores, block.count, scales + kPageTokens);
  // A value beyond a query's last position is never read, since 0 times NaN is not 0. So queries
  // go together only while they see the same positions.
  for (int first = 0, end = 0; first < block.count; first = end) {
    while (end < block.count && block.visible[end] == block.visible[first]) ++end;
    for (int dim = 0; dim < shape.padded_dim; dim += kPageTokens) {
      multiply_page<true, Element>(
          {scores + first * kPageTokens, kPageTokens, values + dim * kPageTokens,
           block.states + first * state_size + dim, state_size, 0, block.visible[first]},
          end - first, upcoming);
    }
  }
}

template <class Element>
void attend_page(const AttentionTask& task, const AttentionPlan::Visit& visit, const float* q,
                 const Element* keys, const std::byte* next_page) {
  const HeadShape& shape = task.shape;
  const int queries = (visit.end - visit.begin) * shape.group;
  const int tiles = (queries + kTileQueries - 1) / kTileQueries * (kPageVectors / kTileVectors);
  Prefetcher upcoming =
      spread_prefetch(next_page, shape.bytes,
                      static_cast<std::size_t>(tiles) * (shape.head_dim + shape.padded_dim));
  const std::ptrdiff_t skipped = (visit.begin - task.task->begin) * shape.group;
  int row = visit.begin;
  int head = 0;
  for (int done = 0; done < queries; done += kBlockQueries) {
    QueryBlock block{min(kBlockQueries, queries - done),
                     q + (skipped + done) * shape.head_dim,
                     task.states + (skipped + done) * (shape.padded_dim + kStateExtra),
                     {}};
    for (int i = 0; i < block.count; ++i) {
      block.visible[i] = min(kPageTokens, task.queries[row].position - visit.first_position + 1);
      if (++head == shape.group) {
        head = 0;
        ++row;
      }
    }
    attend_block(shape, block, keys, upcoming);
  }
}

// Gathers the task's queries, scaled so that scores come out in base 2, and empties their states.
void start_queries(const AttentionTask& task, float* q) {
  const HeadShape& shape = task.shape;
  const float scale = kLog2E / __builtin_sqrtf(static_cast<float>(shape.head_dim));
  const int width = shape.group * shape.head_dim;
  float* state = task.states;
  for (int query = task.task->begin; query < task.task->end; ++query, q += width) {
    const float* source = task.q + task.queries[query].row * task.q_stride;
    for (int i = 0; i < width; ++i) q[i] = source[i] * scale;
    for (int head = 0; head < shape.group; ++head, state += shape.padded_dim + kStateExtra) {
      for (int i = 0; i < shape.padded_dim + kLanes; i += kLanes) store(state + i, Floats{});
      state[shape.padded_dim + kStateReference] = -kInfinity;
    }
  }
}

void attend(const AttentionTask& task) {
  start_queries(task, task.scratch);
  for (int index = task.task->first_visit; index < task.task->end_visit; ++index) {
    const AttentionPlan::Visit& visit = task.visits[index];
    const std::byte* page = task.kv + visit.slot * task.page_bytes;
    const std::byte* next = index + 1 < task.task->end_visit
                                ? task.kv + task.visits[index + 1].slot * task.page_bytes
                                : task.kv_after;
    if (task.shape.int8) {
      attend_page(task, visit, task.scratch, reinterpret_cast<const std::int8_t*>(page), next);
    } else {
      attend_page(task, visit, task.scratch, reinterpret_cast<const std::uint16_t*>(page), next);
    }
  }
}

void fold_state(const HeadShape& shape, const float* span, float* total) {
  const int reference = shape.padded_dim + kStateReference;
  if (span[reference] > total[reference]) rebase_state(shape, total, span[reference]);
  const Floats factor = exp2(splat(span[reference] - total[reference]));
  for (int i = 0; i < shape.padded_dim + kLanes; i += kLanes) {
    store(total + i, fma(load(span + i), factor, load(total + i)));
  }
}

void finish_state(const HeadShape& shape, const float* __restrict total, float* __restrict out) {
  const float scale = 1 / sum_lanes(load(total + shape.padded_dim + kStateSums));
  for (int i = 0; i < shape.head_dim; ++i) out[i] = total[i] * scale;
}

}  // namespace
}  // namespace reasoning_core::cpu
