#include "backend/load_plan.h"

#include <algorithm>
#include <cstring>

#include "backend/sensitivity.h"
#include "base/fail.h"
#include "base/memory.h"
#include "model/quantised_matrix.h"

namespace reasoning_core {
namespace {

// Raise this with any change to how weights are rounded, or to the quantised products.
constexpr int kQuantisationVersion = 2;

Encoding own_encoding(const Tensor& matrix) {
  if (matrix.quantised) return published_encoding(*matrix.quantised);
  const Codes codes = matrix.dtype == DType::kBf16  ? Codes::kBf16
                      : matrix.dtype == DType::kF16 ? Codes::kF16
                                                    : Codes::kF32;
  return {.format = {codes, Scales::kNone}};
}

Encoding rounded_to(WeightFormat format) { return {.format = format, .scale_inputs = kScaleGroup}; }

// Rounding a published matrix again adds error, so that is done only to shrink it, or to give FP8
// the speed of integer products. Whatever is kept still gets the speed of 8-bit activations.
Encoding encoding_in(Precision precision, const Linear& matrix) {
  Encoding own = own_encoding(matrix.weight);
  const Codes codes = own.format.codes;
  if (precision == Precision::kAuto || !matrix.may_quantise) return own;
  own.fine_inputs = false;
  if (code_bits(codes) == 4) return own;
  if (precision == Precision::kInt4) return rounded_to(kInt4Format);
  return codes == Codes::kInt8 ? own : rounded_to(kInt8Format);
}

}  // namespace

LoadPlan::LoadPlan(const Weights& weights, const EngineOptions& options)
    : precision_(options.weights),
      while_loading_(options.while_loading),
      on_progress_(options.on_progress) {
  const std::vector<ModelMatrix> matrices = list_matrices(weights);
  for (const ModelMatrix& matrix : matrices) {
    matrices_.push_back(matrix.linear);
    Encoding& encoding = encodings_[matrix.linear] = encoding_in(precision_, *matrix.linear);
    // Rounding the output matrix's activations to 8 bits would be a third of int8's whole error.
    if (precision_ == Precision::kInt8 && matrix.role == MatrixRole::kHead)
      encoding.fine_inputs = true;
    total_ += std::size_t{1} * matrix.linear->weight.rows * matrix.linear->weight.columns;
  }
  if (precision_ == Precision::kInt4) widen_sensitive(matrices, encodings_);
}

Encoding LoadPlan::encoding_of(const Linear& matrix) const {
  const auto found = encodings_.find(&matrix);
  return found == encodings_.end() ? own_encoding(matrix.weight) : found->second;
}

std::vector<Segment> LoadPlan::segments_of(std::span<const Linear* const> parts) const {
  std::vector<Segment> segments;
  int outputs = 0;
  for (const Linear* part : parts) {
    Encoding encoding = encoding_of(*part);
    if (segments.empty() || segments.back().encoding != encoding)
      segments.push_back({.parts = {}, .encoding = std::move(encoding), .first_output = outputs});
    segments.back().parts.push_back(part);
    segments.back().outputs += part->weight.rows;
    outputs += part->weight.rows;
  }
  return segments;
}

std::size_t LoadPlan::bytes(const MatrixBytes& matrix_bytes) const {
  std::size_t total = 0;
  for (const auto& [matrix, encoding] : encodings_)
    total += matrix_bytes(encoding, matrix->weight.rows, matrix->weight.columns);
  return total;
}

bool LoadPlan::has_same_encodings(const LoadPlan& other) const {
  return std::ranges::equal(matrices_, other.matrices_, [&](const Linear* a, const Linear* b) {
    return encodings_.at(a) == other.encodings_.at(b);
  });
}

std::string LoadPlan::name() const {
  const bool any_quantised = std::ranges::any_of(
      encodings_, [](const auto& entry) { return entry.second.format.scales != Scales::kNone; });
  if (!any_quantised) return "";
  constexpr const char* kNames[] = {"-published", "-int8", "-int4"};
  return concat(kNames[static_cast<int>(precision_)], "_q", kQuantisationVersion);
}

void LoadPlan::advance(std::size_t weights) {
  if (while_loading_) while_loading_();
  if (weights == 0 || done_ == total_) return;
  done_ = std::min(total_, done_ + weights);
  if (on_progress_) on_progress_(static_cast<double>(done_) / static_cast<double>(total_));
}

Weights as_rounded(Weights weights, Precision precision) {
  const LoadPlan plan(weights, {.weights = precision});
  for (const ModelMatrix& matrix : list_matrices(weights)) {
    const Encoding encoding = plan.encoding_of(*matrix.linear);
    if (encoding.format.scales == Scales::kNone) continue;
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): the weights are this function's own.
    Tensor& tensor = const_cast<Linear*>(matrix.linear)->weight;
    tensor = tensor_of(DType::kF32, tensor.rows, tensor.columns, decoded(tensor, encoding));
  }
  return weights;
}

std::string advise_weights(const Weights& weights, Precision precision,
                           const MatrixBytes& matrix_bytes, std::size_t room) {
  std::size_t bytes = 0;
  for (const Precision smaller : {Precision::kInt8, Precision::kInt4}) {
    bytes = LoadPlan(weights, {.weights = smaller}).bytes(matrix_bytes);
    if (smaller <= precision || bytes > room) continue;
    return concat("It would fit with weights=\"", smaller == Precision::kInt8 ? "int8" : "int4",
                  "\", which take ", format_bytes(bytes), ".");
  }
  return concat("Even weights=\"int4\" take ", format_bytes(bytes), ", so use a smaller model.");
}

void check_room_for_update(const Weights& weights, Precision precision,
                           const MatrixBytes& matrix_bytes, std::size_t held, std::size_t free) {
  const std::size_t needed = LoadPlan(weights, {.weights = precision}).bytes(matrix_bytes);
  if (needed <= held + free) return;
  fail(ErrorCode::kCapacity, "the new weights need ", format_bytes(needed), ", but the old take ",
       format_bytes(held), " and ", format_bytes(free), " is free. Free some memory, give the ",
       "tensors a narrower type, or open the model with weights=\"int8\" or \"int4\".");
}

}  // namespace reasoning_core
