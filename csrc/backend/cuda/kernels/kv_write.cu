// The kernels that write to the pool, which store new positions and copy pages.
#include <bit>

#include "backend/cuda/kernels/common.h"

namespace reasoning_core::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpLanes;

// This lane's part of RoPE at one position. Without frequencies it rotates nothing.
template <int kDim>
struct Rotation {
  static constexpr int kOwnPairs = kDim / 2 / kWarpLanes;

  RC_DEVICE Rotation(const float* frequencies, int rotated_pairs, int position)
      : pairs(frequencies ? rotated_pairs : 0) {
    RC_UNROLL for (int i = 0; i < kOwnPairs; ++i) {
      const int pair = i * kWarpLanes + lane_index();
      if (pair >= pairs) continue;
      // The angle is rounded to float as in transformers, and then reduced without further loss.
      const float angle = static_cast<float>(position) * frequencies[pair];
      const double turns = angle * (std::numbers::inv_pi / 2);
      sincos_pi(static_cast<float>(2 * (turns - rint(turns))), sines[i], cosines[i]);
    }
  }

  int pairs;
  float sines[kOwnPairs] = {};
  float cosines[kOwnPairs] = {};
};

// A warp holds one head. Element i of a lane stands at place 32 i + lane of the padded head.
template <int kDim>
struct Head {
  static constexpr int kElements = kDim / kWarpLanes;
  float elements[kElements];

  RC_DEVICE static int place(int i) { return i * kWarpLanes + lane_index(); }

  RC_DEVICE static Head padded(const float* from, int dim) {
    Head head;
    RC_UNROLL for (int i = 0; i < kElements; ++i) {
      head.elements[i] = place(i) < dim ? from[place(i)] : 0;
    }
    return head;
  }

  RC_DEVICE static Head paired(const float* from, int dim, int rotated) {
    Head head;
    RC_UNROLL for (int i = 0; i < kElements; ++i) {
      const int at = paired_dim(kDim, dim, rotated, place(i));
      head.elements[i] = at < 0 ? 0 : from[at];
    }
    return head;
  }

  template <class Term, class Combine>
  RC_DEVICE float reduce(const Term& term, Combine combine) const {
    float total = 0;
    RC_UNROLL for (const float element : elements) total = combine(total, term(element));
    return reduce_lanes(total, combine);
  }

  RC_DEVICE void normalise(int dim, float epsilon) {
    const float squares = reduce([](float x) { return x * x; }, Sum{});
    multiply(1 / sqrtf(squares / static_cast<float>(dim) + epsilon));
  }

  RC_DEVICE void multiply(const Head& weights) {
    RC_UNROLL for (int i = 0; i < kElements; ++i) elements[i] *= weights.elements[i];
  }

  RC_DEVICE void rotate(const Rotation<kDim>& rotation, float magnitude) {
    RC_UNROLL for (int i = 0; i < kElements / 2; ++i) {
      if (place(i) >= rotation.pairs) continue;
      const float sine = rotation.sines[i];
      const float cosine = rotation.cosines[i];
      const float x = elements[i] * magnitude;
      const float y = elements[kElements / 2 + i] * magnitude;
      elements[i] = x * cosine - y * sine;
      elements[kElements / 2 + i] = y * cosine + x * sine;
    }
  }

  RC_DEVICE void subtract_bias(const RopeAndKv& job, int kv_head, int position) {
    const float* bias = job.key_bias.values + kv_head * kDim;
    const Half* table = job.key_bias.rotations;
    RC_UNROLL for (int i = 0; i < kElements / 2; ++i) {
      const bool rotates = table && place(i) < job.rotated_pairs;
      const int other = kDim / 2 + place(i);
      const float cosine = rotates ? low_half(table[rotation_place(kDim, position, place(i))]) : 1;
      const float sine = rotates ? low_half(table[rotation_place(kDim, position, other)]) : 0;
      elements[i] -= bias[place(i)] * cosine - bias[other] * sine;
      elements[kElements / 2 + i] -= bias[other] * cosine + bias[place(i)] * sine;
    }
  }

  // Returns NaN if an element is beyond float16, and otherwise 0.
  RC_DEVICE float poison() const {
    return reduce([](float x) { return fabsf(x) <= kLargestHalf ? 0.0F : NAN; }, Sum{});
  }

  RC_DEVICE void multiply(float factor) { RC_UNROLL for (float& x : elements) x *= factor; }

  // Even NaN becomes finite.
  RC_DEVICE void saturate() {
    RC_UNROLL for (float& x : elements) x = fminf(fmaxf(x, -kLargestHalf), kLargestHalf);
  }

  RC_DEVICE void store_halves(void* to, float poison = 0) const {
    RC_UNROLL for (int i = 0; i < kElements; ++i) {
      static_cast<Half*>(to)[place(i)] = to_half(elements[i] + poison);
    }
  }

  RC_DEVICE void store_bytes(std::byte* to, float* peak_at, float poison = 0) const {
    const float peak = reduce([](float x) { return fabsf(x); }, Max{}) + 1e-30F;
    RC_UNROLL for (int i = 0; i < kElements; ++i) {
      const auto level = static_cast<int>(rintf(elements[i] * (127 / peak)));
      to[int8_kv_place(place(i))] = static_cast<std::byte>(level + kInt8Bias);
    }
    if (lane_index() == 0) *peak_at = peak + poison;
  }
};

template <int kDim>
RC_DEVICE void store_kv(Head<kDim> key, Head<kDim> value, KvFormat format, int offset,
                        std::byte* page) {
  // Values must be stored finite. So if anything is beyond float16, the key becomes NaN, which
  // reaches exactly the queries that see this position.
  const float poison = key.poison() + value.poison();
  key.saturate();
  value.saturate();
  const auto row = [&](int index) { return page + index * position_bytes(kDim, format); };
  if (format == KvFormat::kInt8) {
    auto* peaks = reinterpret_cast<float*>(row(2 * kPageTokens)) + offset;
    key.store_bytes(row(offset), peaks, poison);
    value.store_bytes(row(kPageTokens + offset), peaks + kPageTokens);
  } else {
    key.store_halves(row(offset), poison);
    value.store_halves(row(kPageTokens + offset));
  }
}

// One warp serves each query head and each KV head of each row. The key heads follow the query
// heads.
template <int kDim>
__global__ void __launch_bounds__(kThreads) rope_kernel(const RopeAndKv job) {
  let_next_kernel_start();
  const Heads& heads = job.heads;
  const int index = block_index() * kWarps + warp_index();
  const int row = index / (heads.queries + heads.kv);
  const int head = index % (heads.queries + heads.kv);
  const bool exists = row < job.rows.size();
  const DeviceRow where = exists ? job.rows[row] : DeviceRow{};
  const bool is_query = head < heads.queries;
  const bool writes_kv = !is_query && where.first_slot < where.end_slot;
  const Slot* slots = job.slots.data();
  Slot slot = writes_kv ? slots[where.first_slot] : 0;
  const Rotation<kDim> rotation(job.frequencies, job.rotated_pairs, where.position);
  wait_for_earlier_kernels();
  if (!exists || !(is_query || writes_kv)) return;

  const float* source = job.qkv[row] + head * heads.dim;
  const auto paired = [&](const float* from) {
    return Head<kDim>::paired(from, heads.dim, job.rotated_pairs);
  };
  auto values = paired(source);
  auto value = Head<kDim>::padded(source + heads.kv * heads.dim, is_query ? 0 : heads.dim);
  const float* norm = is_query ? job.query_norm : job.key_norm;
  if (norm) {
    values.normalise(heads.dim, job.epsilon);
    values.multiply(paired(norm));
  }
  values.rotate(rotation, job.magnitude);
  if (is_query) {
    values.multiply(job.query_multiplier);
    values.store_halves(job.queries + (std::ptrdiff_t{row} * heads.queries + head) * kDim);
    return;
  }
  if (job.key_bias.values) values.subtract_bias(job, head - heads.queries, where.position);
  if (job.normalises_values != 0) value.normalise(heads.dim, job.epsilon);
  for (int i = where.first_slot; i < where.end_slot; ++i) {
    if (i > where.first_slot) slot = slots[i];
    store_kv(values, value, job.pages.format, where.position % kPageTokens,
             job.pages.page(slot) + job.pages.offset_of(head - heads.queries));
  }
}

// The latent is a value too, so it is the rotary key that takes the poison.
template <int kDim>
RC_DEVICE void store_latent(Head<kDim> latent, const Head<kPaddedRotary>& rotary, KvFormat format,
                            int offset, std::byte* page) {
  std::byte* rotary_keys = page + kPageTokens * position_bytes(kDim, format);
  rotary.store_halves(rotary_keys + offset * kRotaryBytes, latent.poison() + rotary.poison());
  latent.saturate();
  std::byte* own = page + offset * position_bytes(kDim, format);
  if (format == KvFormat::kInt8) {
    latent.store_bytes(own,
                       reinterpret_cast<float*>(rotary_keys + kPageTokens * kRotaryBytes) + offset);
  } else {
    latent.store_halves(own);
  }
}

// One warp serves each head of each row.
template <int kDim>
__global__ void __launch_bounds__(kThreads) rope_latent_kernel(const RopeLatent job) {
  follow_earlier_kernels();
  const int index = block_index() * kWarps + warp_index();
  const int row = index / job.heads;
  const int head = index % job.heads;
  if (row >= std::min(job.row_count, job.rows.size())) return;
  const DeviceRow where = job.rows[row];
  const int pairs = job.rotary_dim / 2;
  auto latent = Head<kDim>::padded(job.latents[row] + head * job.latent_step, job.latent_dim);
  // Interleaved RoPE mixes neighbours, which is how paired() orders a head with no rotated pairs.
  auto rotary = Head<kPaddedRotary>::paired(job.rotary[row] + head * job.rotary_step,
                                            job.rotary_dim, job.interleaved != 0 ? 0 : pairs);
  rotary.rotate({job.frequencies, pairs, where.position}, job.magnitude);
  if (job.queries) {
    Half* query = job.queries + std::ptrdiff_t{index} * (kDim + kPaddedRotary);
    latent.multiply(static_cast<float>(job.query_multiplier));
    rotary.multiply(static_cast<float>(job.query_multiplier));
    latent.store_halves(query);
    rotary.store_halves(query + kDim);
    return;
  }
  for (int i = where.first_slot; i < where.end_slot; ++i) {
    store_latent(latent, rotary, job.pages.format, where.position % kPageTokens,
                 job.pages.page(job.slots[i]));
  }
}

// A thread owns one chunk of every page, so it sees what earlier copies wrote there.
__global__ void __launch_bounds__(kThreads) copy_pages_kernel(const CopyPages job) {
  follow_earlier_kernels();
  const LayerPages& pages = job.pages;
  const std::size_t byte = (std::size_t{kThreads} * block_index() + thread_index()) * kChunkBytes;
  if (byte >= job.bytes * job.lanes) return;
  const std::size_t at = byte / job.bytes * pages.lane_bytes + byte % job.bytes;
  const int position =
      pages.position_at(static_cast<int>(byte % job.bytes % pages.bytes_of_head()));
  for (int i = 0; i < job.count; ++i) {
    const PageCopy copy = job.copies[i];
    if (position >= copy.positions) continue;
    store(pages.page(copy.to) + at, load<Chunk>(pages.page(copy.from) + at));
  }
}

}  // namespace

Launch launch_of(const RopeAndKv& job) {
  constexpr std::array kKernels{rope_kernel<64>, rope_kernel<128>, rope_kernel<256>,
                                rope_kernel<512>};
  return {handle_of(kKernels[std::countr_zero<unsigned>(job.pages.padded_dim / 64)]),
          ceil_div(job.row_count * (job.heads.queries + job.heads.kv), kWarps), kThreads, 0, job};
}

Launch launch_of(const RopeLatent& job) {
  return {
      handle_of(job.pages.padded_dim == 256 ? rope_latent_kernel<256> : rope_latent_kernel<512>),
      ceil_div(job.row_count * job.heads, kWarps), kThreads, 0, job};
}

Launch launch_of(const CopyPages& job) {
  const auto blocks = ceil_div<std::size_t>(job.bytes * job.lanes, kThreads * kChunkBytes);
  return {handle_of(copy_pages_kernel), static_cast<int>(blocks), kThreads, 0, job};
}

}  // namespace reasoning_core::cuda
