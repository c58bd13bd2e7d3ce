// These kernels embed, normalise, gate and copy rows, each row apart from the others.
#include <type_traits>

#include "backend/cuda/kernels/activation.h"
#include "backend/cuda/kernels/weights.h"

namespace reasoning_core::cuda {
namespace {

constexpr int kThreads = 256;

// Each warp widens whole groups of the token's panel, and the lanes that hold its output keep that.
__global__ void __launch_bounds__(kThreads) embed_kernel(const Embed job) {
  follow_earlier_kernels();
  if (block_index() >= job.rows.size()) return;
  const PackedMatrix& table = job.table;
  const auto token = static_cast<Token>(job.rows[block_index()].token - job.first_token);
  if (token < 0 || token >= table.outputs || lane_index() / 4 != token % 8) return;
  const OperandType type =
      table.format.codes == Codes::kBf16 ? OperandType::kBf16 : OperandType::kF16;
  const std::ptrdiff_t first_group = std::ptrdiff_t{token / kPanelOutputs} * table.groups();
  const float factor = (table.factors ? table.factors[token] : 1) * job.multiplier;
  for (int group = warp_index(); group < table.groups(); group += kThreads / kWarpLanes) {
    Word operands[2][4];
    with_gpu_format(table.format, [&]<class F>(F /*format*/) {
      load_weights<F>(table.data + (first_group + group) * F::kGroupBytes, operands);
    });
    RC_UNROLL for (int i = 0; i < 8; ++i) {
      const Word* pairs = &operands[i / 4][i / 2 % 2 * 2];
      const Word pair = token % kPanelOutputs < 8 ? pairs[0] : pairs[1];
      const int input = group * kGroupInputs + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
      if (input >= table.inputs) continue;
      job.out[block_index()][table.order ? table.order[input] : input] =
          from_operand(type, pair >> (i % 2 * 16)) * factor;
    }
  }
}

__global__ void __launch_bounds__(kThreads) gather_columns_kernel(const GatherColumns job) {
  follow_earlier_kernels();
  for (int i = thread_index(); i < round_up(job.size, int{kMatrixPadding}); i += kThreads)
    job.to[block_index()][i] = i < job.size ? job.from[block_index()][job.order[i]] : 0;
}

template <class Source>
__global__ void __launch_bounds__(kThreads) gather_for_set_kernel(const GatherForSet<Source> job) {
  follow_earlier_kernels();
  const int place = block_index();
  if (job.ends && job.ends[place].expert < 0) return;
  const PackedMatrix& matrix =
      job.matrices[job.ends ? job.ends[place].expert : place / job.head_rows];
  const auto* from = job.ends
                         ? job.from[job.is_sorted != 0 ? place : job.ends[place].row]
                         : job.from[place % job.head_rows] + place / job.head_rows * job.head_step;
  const int* order = matrix.order;
  const int size = matrix.inputs;
  for (int i = thread_index(); i < round_up(size, int{kMatrixPadding}); i += kThreads) {
    const auto value = i < size ? from[order ? order[i] : i] : 0;
    if constexpr (std::is_same_v<Source, Operands>) {
      job.to[place][i] = static_cast<Half>(value);
    } else {
      job.to[place][i] = to_operand(job.to.type, value);
    }
  }
}

__global__ void __launch_bounds__(kThreads) rms_norm_floats_kernel(const RmsNormFloats job) {
  follow_earlier_kernels();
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
  follow_earlier_kernels();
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
  follow_earlier_kernels();
  Half* values = job.values[block_index()];
  for (int i = thread_index(); i < job.size; i += kThreads)
    values[i] = to_operand(
        job.values.type, from_operand(job.values.type, values[i]) *
                             gate_factor(job.gating, job.gates[block_index()][i * job.gate_step]));
}

// Normalises a row, applies the weights and rounds to an operand. With few rows the time is all
// waits for memory, so each thread starts a batch of loads before it uses any.
__global__ void __launch_bounds__(kThreads) rms_norm_kernel(const RmsNorm job) {
  constexpr int kBatch = 4;
  constexpr int kStride = 4 * kThreads;
  const auto load_batch = [&](const float* from, int first, FourFloats(&batch)[kBatch]) {
    RC_UNROLL for (int i = 0; i < kBatch; ++i) {
      const int at = first + i * kStride;
      batch[i] = at < job.size ? load<FourFloats>(from + at) : FourFloats{};
    }
  };
  const int own = 4 * thread_index();
  FourFloats weights[kBatch];
  let_next_kernel_start();
  load_batch(job.weight, own, weights);
  wait_for_earlier_kernels();

  const float* in = job.in[block_index()];
  FourFloats values[kBatch] = {};
  float squares = 0;
  // The last batch comes first, so that the first is still in registers afterwards.
  for (int batch = (job.size - 1) / (kBatch * kStride); batch >= 0; --batch) {
    load_batch(in, own + batch * kBatch * kStride, values);
    RC_UNROLL for (int i = 0; i < 4 * kBatch; ++i) {
      const float x = values[i / 4].values[i % 4];
      squares = fmaf(x, x, squares);
    }
  }
  const float mean = reduce_block<kThreads>(squares, Sum{}) / static_cast<float>(job.size);
  const float scale = 1 / sqrtf(mean + static_cast<float>(job.epsilon));
  for (int first = own; first < job.size; first += kBatch * kStride) {
    if (first > own) {
      load_batch(in, first, values);
      load_batch(job.weight, first, weights);
    }
    RC_UNROLL for (int i = 0; i < kBatch; ++i) {
      if (first + i * kStride >= job.size) continue;
      const auto normed = [&](int j) { return values[i].values[j] * scale * weights[i].values[j]; };
      store(job.out[block_index()] + first + i * kStride,
            FourHalves{pack_operands(job.out.type, normed(0), normed(1)),
                       pack_operands(job.out.type, normed(2), normed(3))});
    }
  }
}

template <class Target>
__global__ void __launch_bounds__(kThreads) move_rows_kernel(const MoveRows<Target> job) {
  follow_earlier_kernels();
  if (job.moves.entry && block_index() >= job.moves.size()) return;
  const RowMove move =
      job.moves.entry ? job.moves[block_index()] : RowMove{block_index(), block_index()};
  for (int i = thread_index(); i < job.size; i += kThreads) {
    const float value = job.from[move.from][i] * static_cast<float>(job.scale);
    if constexpr (std::is_same_v<Target, Operands>) {
      job.to[move.to][i] = to_operand(job.to.type, value);
    } else {
      job.to[move.to][i] = value;
    }
  }
}

template <class Element>
constexpr int kInChunk = kChunkBytes / sizeof(Element);

// Each thread copies one chunk of a row. It takes a single access if the chunk is whole and
// aligned, since the source may be on another GPU.
template <class Element>
__global__ void __launch_bounds__(kThreads)
    join_columns_kernel(const RC_IN_PLACE JoinColumns<Element> job) {
  follow_earlier_kernels();
  const int row = block_index() % job.rows;
  const int source = block_index() / job.rows % job.sources;
  const int start = source == 0 ? 0 : job.ends[source - 1];
  const int first =
      (block_index() / job.rows / job.sources * kThreads + thread_index()) * kInChunk<Element>;
  const int left = job.ends[source] - start - first;
  const Element* from = job.from[source] + row * job.from_stride + first;
  Element* to = job.to[row] + start + first;
  const auto addresses =
      reinterpret_cast<std::uintptr_t>(from) | reinterpret_cast<std::uintptr_t>(to);
  const bool is_chunk = left >= kInChunk<Element> && addresses % kChunkBytes == 0;
  if constexpr (std::is_same_v<Element, float>) {
    if (job.adds != 0) {
      const FourFloats chunk = is_chunk ? load<FourFloats>(from) : FourFloats{};
      RC_UNROLL for (int i = 0; i < 4; ++i) {
        if (i < left)
          add_in_memory(to + i, (is_chunk ? chunk.values[i] : from[i]) * job.multiplier);
      }
      return;
    }
  }
  if (is_chunk) store(to, load<Chunk>(from));
  for (int i = 0; !is_chunk && i < std::min(left, +kInChunk<Element>); ++i) to[i] = from[i];
}

template <class Element>
Launch launch_join(const JoinColumns<Element>& job) {
  int widest = job.ends[0];
  for (int i = 1; i < job.sources; ++i) widest = std::max(widest, job.ends[i] - job.ends[i - 1]);
  const int blocks = job.rows * job.sources * ceil_div(widest, kThreads * kInChunk<Element>);
  return {handle_of(join_columns_kernel<Element>), blocks, kThreads, 0, job};
}

}  // namespace

Launch launch_of(const JoinColumns<float>& job) { return launch_join(job); }
Launch launch_of(const JoinColumns<Half>& job) { return launch_join(job); }

Launch launch_of(const Embed& job) {
  return {handle_of(embed_kernel), job.row_count, kThreads, 0, job};
}

Launch launch_of(const GatherColumns& job) {
  return {handle_of(gather_columns_kernel), job.rows, kThreads, 0, job};
}

Launch launch_of(const GatherForSet<Rows<const float>>& job) {
  return {handle_of(gather_for_set_kernel<Rows<const float>>), job.rows, kThreads, 0, job};
}

Launch launch_of(const GatherForSet<Operands>& job) {
  return {handle_of(gather_for_set_kernel<Operands>), job.rows, kThreads, 0, job};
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

Launch launch_of(const MoveRows<Rows<float>>& job) {
  return {handle_of(move_rows_kernel<Rows<float>>), job.count, kThreads, 0, job};
}

Launch launch_of(const MoveRows<Operands>& job) {
  return {handle_of(move_rows_kernel<Operands>), job.count, kThreads, 0, job};
}

}  // namespace reasoning_core::cuda
