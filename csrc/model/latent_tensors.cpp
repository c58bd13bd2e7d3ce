#include "model/latent_tensors.h"

#include <cstring>
#include <memory>
#include <mutex>
#include <utility>

#include "base/numeric.h"

namespace reasoning_core {
namespace {

// Returns the bytes of a matrix's transpose. A quantised matrix has its scales along the wrong axis
// for that, so it becomes float16.
std::vector<std::byte> transpose(const Tensor& matrix) {
  std::vector<std::byte> stored(matrix.bytes());
  matrix.read_rows(0, matrix.rows, stored.data());
  const std::size_t width = matrix.quantised ? 2 : dtype_bytes(matrix.dtype);
  std::vector<std::byte> turned(width * matrix.rows * matrix.columns);
  const std::byte* from = stored.data();
  for (std::size_t row = 0; std::cmp_less(row, matrix.rows); ++row) {
    for (int column = 0; column < matrix.columns; ++column, from += dtype_bytes(matrix.dtype)) {
      std::byte* to = &turned[(row + std::size_t{1} * column * matrix.rows) * width];
      if (!matrix.quantised) {
        std::memcpy(to, from, width);
        continue;
      }
      float value = 0;
      std::memcpy(&value, from, sizeof value);
      const std::uint16_t half = float_to_f16(value);
      std::memcpy(to, &half, sizeof half);
    }
  }
  return turned;
}

// Any row of a transpose needs the whole matrix. Backends read one head after another, so the heads
// of a layer share this memory of the last one.
struct LastTranspose {
  std::mutex mutex;
  int head = -1;
  std::vector<std::byte> bytes;
};

Tensor transposed(const Tensor& matrix, int head, const std::shared_ptr<LastTranspose>& last) {
  const auto read = [=](std::uint64_t offset, std::size_t bytes, void* out) {
    const std::scoped_lock lock(last->mutex);
    if (last->head != head) last->bytes = transpose(matrix);
    last->head = head;
    std::memcpy(out, &last->bytes[offset], bytes);
  };
  return {matrix.quantised ? DType::kF16 : matrix.dtype, matrix.columns, matrix.rows, read};
}

}  // namespace

LatentAttentionWeights find_latent_attention(TensorLoader& loader, const std::string& prefix,
                                             const LatentAttentionSpec& spec, int hidden_size) {
  const std::string stem = prefix + "self_attn.";
  const AttentionSpec& absorbed = spec.absorbed;
  LatentAttentionWeights weights;
  if (const int rank = spec.query_rank; rank > 0) {
    weights.query_down = loader.linear(stem + "q_a_proj", rank, hidden_size, spec.input_bias);
    weights.query_norm = loader.vector(stem + "q_a_layernorm.weight", rank);
    weights.query = loader.linear(stem + "q_b_proj", spec.query_size(), rank);
  } else {
    weights.query = loader.linear(stem + "q_proj", spec.query_size(), hidden_size);
  }
  weights.latent =
      loader.linear(stem + "kv_a_proj_with_mqa", absorbed.head_dim, hidden_size, spec.input_bias);
  weights.latent_norm = loader.vector(stem + "kv_a_layernorm.weight", absorbed.latent_dim);

  // This matrix gives each head's key and then its value.
  const int head_rows = spec.plain_dim + spec.value_dim;
  const Tensor both =
      loader.matrix(stem + "kv_b_proj.weight", absorbed.heads * head_rows, absorbed.latent_dim);
  const auto last = std::make_shared<LastTranspose>();
  for (int head = 0; head < absorbed.heads; ++head) {
    weights.keys.push_back(
        {transposed(both.some_rows(head * head_rows, spec.plain_dim), head, last)});
    weights.values.push_back({both.some_rows(head * head_rows + spec.plain_dim, spec.value_dim)});
  }
  weights.output =
      loader.linear(stem + "o_proj", hidden_size, spec.output_size(), absorbed.output_bias);
  return weights;
}

}  // namespace reasoning_core
