#include "model/audited_tensors.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <optional>

#include "base/fail.h"
#include "base/numeric.h"

namespace reasoning_core {
namespace {

// A piece stays in a core's own cache between being read and being checked.
constexpr std::size_t kPieceBytes = std::size_t{128} << 10;

// Returns the key of an untrained tensor, or nothing for any other. A checkpoint and transformers
// may differ in all of its name but the layer and the last word.
std::optional<std::string> untrained_key(const std::string& name) {
  const std::string kind = name.substr(name.rfind('.') + 1);
  const std::size_t layer = name.find_first_of("0123456789");
  if ((kind != "e_score_correction_bias" && kind != "layer_scalar") || layer == std::string::npos)
    return std::nullopt;
  return name.substr(layer, name.find('.', layer) + 1 - layer) + kind;
}

Tensor copied(const Tensor& tensor) {
  std::vector<std::byte> bytes(tensor.bytes());
  tensor.read(0, bytes.size(), bytes.data());
  return tensor_of(tensor.dtype, tensor.rows, tensor.columns, std::move(bytes));
}

// Without its sign, a float's bits rise with its size, and are highest for NaN. So one maximum of
// integers finds them all. `Bits` is the signed integer of the tensor's width.
template <class Bits>
Bits largest_bits(const Tensor& tensor, int first_row, int rows) {
  std::vector<Bits> values(std::size_t{1} * rows * tensor.columns);
  tensor.read_rows(first_row, rows, values.data());
  Bits largest = 0;
  for (const Bits value : values)
    largest = std::max(largest, static_cast<Bits>(value & std::numeric_limits<Bits>::max()));
  return largest;
}

// Returns the size of the largest value in some rows, or NaN if one of them is that.
float largest_size(const Tensor& tensor, int first_row, int rows) {
  if (tensor.dtype == DType::kF32)
    return std::bit_cast<float>(largest_bits<std::int32_t>(tensor, first_row, rows));
  const auto bits = largest_bits<std::int16_t>(tensor, first_row, rows);
  return tensor.dtype == DType::kBf16 ? bf16_to_float(bits) : f16_to_float(bits);
}

void check_tensor(const std::string& name, const Tensor& tensor, float largest_weight,
                  ThreadPool& pool) {
  const int rows = static_cast<int>(ceil_div(kPieceBytes, tensor.row_bytes()));
  pool.run(ceil_div(tensor.rows, rows), [&](int piece, int /*thread*/) {
    const float size =
        largest_size(tensor, piece * rows, std::min(rows, tensor.rows - piece * rows));
    if (!std::isfinite(size))
      fail(ErrorCode::kModel, "the tensor ", name, " has a value that is not finite");
    if (tensor.rows > 1 && size > largest_weight) {
      fail(ErrorCode::kModel, "the tensor ", name, " has a value of size ", size,
           ", and the device's products take ", largest_weight, " at most");
    }
  });
}

}  // namespace

Tensor AuditedTensors::note(const std::string& name, const Tensor& tensor) const {
  return taken_.emplace_back(name, tensor).second;
}

Tensor AuditedTensors::get(const std::string& name, const std::vector<int>& shape) const {
  const std::optional<std::string> key = untrained_key(name);
  if (!key) return note(name, source_->get(name, shape));
  if (source_->contains(name) || !untrained_.contains(*key))
    untrained_[*key] = copied(source_->get(name, shape));
  return note(name, untrained_.at(*key));
}

Tensor AuditedTensors::get_slice(const std::string& name, int index, int count, int rows,
                                 int columns) const {
  return note(name, source_->get_slice(name, index, count, rows, columns));
}

Tensor AuditedTensors::get_flat(const std::string& name, int count) const {
  return note(name, source_->get_flat(name, count));
}

bool AuditedTensors::was_taken(const std::string& name) const {
  return std::ranges::any_of(taken_, [&](const auto& taken) { return taken.first == name; });
}

void AuditedTensors::check_values(float largest_weight, ThreadPool& pool,
                                  const std::function<void()>& between_tensors) const {
  for (const auto& [name, tensor] : taken_) {
    if (between_tensors) between_tensors();
    check_tensor(name, tensor, largest_weight, pool);
  }
}

}  // namespace reasoning_core
