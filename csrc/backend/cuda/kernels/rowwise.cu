// Kernels with a block for each row.
#include "backend/cuda/kernels/activation.h"
#include "backend/cuda/kernels/weights.h"

namespace reasoning_core::cuda {
namespace {

constexpr int kThreads = 256;

// Each warp widens whole groups of the token's panel, and the lanes that hold its output keep that.
template <class F>
__global__ void __launch_bounds__(kThreads) embed_kernel(const Embed job) {
  const PackedMatrix& table = job.table;
  const Token token = job.rows[block_index()].token;
  if (lane_index() / 4 != token % 8) return;
  const std::byte* panel =
      table.data + std::ptrdiff_t{token / kPanelOutputs} * table.groups() * F::kGroupBytes;
  const float factor =
      (table.factors ? table.factors[token] : 1) * static_cast<float>(job.multiplier);
  for (int group = warp_index(); group < table.groups(); group += kThreads / kWarpLanes) {
    Word operands[2][4];
    load_weights<F>(panel + group * F::kGroupBytes, operands);
    RC_UNROLL for (int i = 0; i < 8; ++i) {
      const Word* pairs = &operands[i / 4][i / 2 % 2 * 2];
      const Word pair = token % kPanelOutputs < 8 ? pairs[0] : pairs[1];
      const int input = group * kGroupInputs + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
      if (input >= table.inputs) continue;
      job.out[block_index()][table.order ? table.order[input] : input] =
          (i % 2 == 0 ? low_half(pair) : high_half(pair)) * factor;
    }
  }
}

__global__ void __launch_bounds__(kThreads) gather_columns_kernel(const GatherColumns job) {
  for (int i = thread_index(); i < round_up(job.size, int{kMatrixPadding}); i += kThreads)
    job.to[block_index()][i] = i < job.size ? job.from[block_index()][job.order[i]] : 0;
}

template <class Element>
__global__ void __launch_bounds__(kThreads) gather_for_set_kernel(const GatherForSet<Element> job) {
  const int place = block_index();
  const PackedMatrix& matrix =
      job.matrices[job.ends ? job.ends[place].expert : place / job.head_rows];
  const Element* from =
      job.ends ? job.from[job.is_sorted != 0 ? place : job.ends[place].row]
               : job.from[place % job.head_rows] + place / job.head_rows * job.head_step;
  const int* order = matrix.order;
  const int size = matrix.inputs;
  for (int i = thread_index(); i < round_up(size, int{kMatrixPadding}); i += kThreads) {
    const Element value = i < size ? from[order ? order[i] : i] : Element{};
    if constexpr (std::is_same_v<Element, Half>) {
      job.to[place][i] = value;
    } else {
      job.to[place][i] = to_half(value);
    }
  }
}

__global__ void __launch_bounds__(kThreads) rms_norm_floats_kernel(const RmsNormFloats job) {
  const float* in = job.in[block_index()];
  float* out = job.out[block_index()];
  float squares = 0;
  for (int i = thread_index(); i < job.size; i += kThreads) squares = fmaf(in[i], in[i], squares);
  const float mean = reduce_block<kThreads>(squares, Sum{}) / static_cast<float>(job.size);
  const float scale = 1 / sqrtf(mean + job.epsilon);
  for (int i = thread_index(); i < job.size; i += kThreads) {
    const float normed = in[i] * scale * job.weight[i];
    out[i] = job.adds != 0 ? out[i] + normed : normed;
  }
}

// A row of logits is too long for one block, so each block takes this many values of a row.
constexpr int kMappedValues = 16 * kThreads;

__global__ void __launch_bounds__(kThreads) map_values_kernel(const MapValues job) {
  float* values = job.values[block_index() % job.rows];
  const int first = block_index() / job.rows * kMappedValues;
  for (int i = first + thread_index(); i < std::min(job.size, first + kMappedValues);
       i += kThreads) {
    if (job.kind == MapValues::Kind::kClear) {
      values[i] = 0;
    } else {
      values[i] = job.number *
                  (job.kind == MapValues::Kind::kScale ? values[i] : tanhf(values[i] / job.number));
    }
  }
}

__global__ void __launch_bounds__(kThreads) gate_values_kernel(const GateValues job) {
  Half* values = job.values[block_index()];
  for (int i = thread_index(); i < job.size; i += kThreads)
    values[i] = to_half(low_half(values[i]) *
                        gate_factor(job.gating, job.gates[block_index()][i * job.gate_step]));
}

// Normalises a row, applies the weights and rounds to f16.
__global__ void __launch_bounds__(kThreads) rms_norm_kernel(const RmsNorm job) {
  const float* in = job.in[block_index()];
  float squares = 0;
  for (int i = 4 * thread_index(); i < job.size; i += 4 * kThreads) {
    RC_UNROLL for (const float x : load<FourFloats>(in + i).values) squares = fmaf(x, x, squares);
  }
  const float mean = reduce_block<kThreads>(squares, Sum{}) / static_cast<float>(job.size);
  const float scale = 1 / sqrtf(mean + static_cast<float>(job.epsilon));
  for (int i = 4 * thread_index(); i < job.size; i += 4 * kThreads) {
    const auto x = load<FourFloats>(in + i);
    const auto weight = load<FourFloats>(job.weight + i);
    const auto normed = [&](int j) { return x.values[j] * scale * weight.values[j]; };
    store(job.out[block_index()] + i,
          FourHalves{pack_halves(normed(0), normed(1)), pack_halves(normed(2), normed(3))});
  }
}

template <class Element>
__global__ void __launch_bounds__(kThreads) move_rows_kernel(const MoveRows<Element> job) {
  const RowMove move = job.moves ? job.moves[block_index()] : RowMove{block_index(), block_index()};
  for (int i = thread_index(); i < job.size; i += kThreads) {
    const float value = job.from[move.from][i] * static_cast<float>(job.scale);
    if constexpr (std::is_same_v<Element, Half>) {
      job.to[move.to][i] = to_half(value);
    } else {
      job.to[move.to][i] = value;
    }
  }
}

}  // namespace

Launch launch_of(const Embed& job) {
  return with_gpu_format(job.table.format, [&]<class F>(F /*format*/) {
    return Launch(handle_of(embed_kernel<F>), static_cast<int>(job.row_count), kThreads, 0, job);
  });
}

Launch launch_of(const GatherColumns& job) {
  return {handle_of(gather_columns_kernel), job.rows, kThreads, 0, job};
}

Launch launch_of(const GatherForSet<float>& job) {
  return {handle_of(gather_for_set_kernel<float>), job.rows, kThreads, 0, job};
}

Launch launch_of(const GatherForSet<Half>& job) {
  return {handle_of(gather_for_set_kernel<Half>), job.rows, kThreads, 0, job};
}

Launch launch_of(const RmsNormFloats& job) {
  return {handle_of(rms_norm_floats_kernel), job.rows, kThreads, reduction_bytes(kThreads), job};
}

Launch launch_of(const MapValues& job) {
  return {handle_of(map_values_kernel), job.rows * ceil_div(job.size, kMappedValues), kThreads, 0,
          job};
}

Launch launch_of(const GateValues& job) {
  return {handle_of(gate_values_kernel), job.rows, kThreads, 0, job};
}

Launch launch_of(const RmsNorm& job) {
  return {handle_of(rms_norm_kernel), job.rows, kThreads, reduction_bytes(kThreads), job};
}

Launch launch_of(const MoveRows<float>& job) {
  return {handle_of(move_rows_kernel<float>), job.count, kThreads, 0, job};
}

Launch launch_of(const MoveRows<Half>& job) {
  return {handle_of(move_rows_kernel<Half>), job.count, kThreads, 0, job};
}

}  // namespace reasoning_core::cuda
