// Kernels with a block for each row.
#include "backend/cuda/kernels/common.h"

namespace reasoning_core::cuda {
namespace {

constexpr int kThreads = 256;

RC_DEVICE float read_weight(const PackedMatrix& matrix, int output, int input) {
  const std::ptrdiff_t index =
      std::ptrdiff_t{output / kPanelOutputs} * matrix.groups + input / kGroupInputs;
  const std::byte* group = matrix.data + index * group_bytes(matrix.format);
  const int place = weight_place(matrix.format, output % kPanelOutputs, input % kGroupInputs);
  if (matrix.format == WeightFormat::kF16) return low_half(load<Half>(group + 2 * place));
  const auto scale = load<Half>(group + kGroupWeights + 2 * scale_place(output % kPanelOutputs));
  return low_half(scale) * static_cast<float>(static_cast<int>(group[place]) - kInt8Bias);
}

__global__ void __launch_bounds__(kThreads) embed_kernel(const Embed job) {
  const Token token = job.rows[block_index()].token;
  for (int i = thread_index(); i < job.size; i += kThreads) {
    job.out[block_index()][i] =
        read_weight(job.table, token, i) * static_cast<float>(job.multiplier);
  }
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
  const RowMove move = job.moves[block_index()];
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
  return {handle_of(embed_kernel), job.row_count, kThreads, 0, job};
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
