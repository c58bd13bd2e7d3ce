// The Backend contract for quantised weights and int8 KV.
#include <map>
#include <set>

#include "backend/load_plan.h"
#include "conformance.h"
#include "model/quantised_matrix.h"

namespace reasoning_core::test {
namespace {

constexpr int kScoredTokens = 40;

// Returns the mean error in the log-probabilities of a text, against a float64 model of `weights`.
double mean_error(const TinyModel& model, const Target& target, const Weights& weights,
                  int length = kScoredTokens) {
  const Tokens tokens = some_tokens(length);
  const ReferenceOutput reference = run_reference(model.spec, weights, tokens);
  Engine engine = model.engine(target, 2, 150);
  const std::vector<float> scores = engine.open_tree(std::span(tokens).first(1))
                                        .node()
                                        .score(std::span(tokens).subspan(1))
                                        .values();
  double total = 0;
  for (int i = 1; i < length; ++i)
    total += std::abs(scores[i - 1] - reference.logprobs[i - 1][tokens[i]]);
  return total / (length - 1);
}

// Returns the weights with one matrix misread.
Weights misread(Weights weights, void (*change)(QuantisedRows&)) {
  Tensor& tensor = std::get<MlpWeights>(weights.layers[1].feed_forward).down.weight;
  QuantisedMatrix matrix = *tensor.quantised;
  matrix.read = [read = matrix.read, change](int first, int count) {
    QuantisedRows rows = read(first, count);
    change(rows);
    return rows;
  };
  tensor = as_tensor(matrix, tensor.rows, tensor.columns);
  return weights;
}

void swap_neighbours(QuantisedRows& rows) {
  for (std::size_t i = 1; i < rows.codes.size(); i += 2)
    std::swap(rows.codes[i - 1], rows.codes[i]);
}

void double_scales(QuantisedRows& rows) {
  for (float& scale : rows.scales) scale *= 2;
}

// Under `weights`, the CPU rounds the activations to 8 bits, which is most of this.
constexpr double kQuantisedTolerance = 0.025;

TEST_CASE("each published scheme matches a float64 model, and a misread one does not") {
  for (const Scheme& scheme : published_schemes()) {
    TinyModel model(140, 2, 1, 24, DType::kBf16, true);
    model.publish({scheme});
    for (const Target& target : targets()) {
      INFO(target.name, ", ", name_of(scheme.codes), " in groups of ", scheme.block_inputs);
      CHECK(mean_error(model, target, model.weights) < target.tolerance / 2);
    }
    for (const auto change : {swap_neighbours, double_scales})
      CHECK(mean_error(model, targets().front(), misread(model.weights, change)) >
            4 * kQuantisedTolerance);
  }
}

TEST_CASE("schemes may differ from matrix to matrix, even between a gate and its up projection") {
  TinyModel model = model_of_unlike_layers();
  model.publish(published_schemes());
  model.attention(0).key.weight = RandomTensors(5).get("", {80, model.spec.hidden_size});
  REQUIRE(LoadPlan(model.weights, {})
              .segments_of(std::array<const Linear*, 2>{&model.mlp(0).gate, &model.mlp(0).up})
              .size() == 2);
  for (const Precision precision : {Precision::kAuto, Precision::kInt8, Precision::kInt4}) {
    model.options.weights = precision;
    for (const Target& target : targets()) {
      INFO(target.name);
      CHECK(mean_error(model, target, as_rounded(model.weights, precision)) <
            2 * kQuantisedTolerance);
    }
  }
}

TEST_CASE(
    "weights that are rounded while they load match a float64 model of their rounded values") {
  TinyModel model(140, 2, 1, 24, DType::kBf16, true);
  std::set<Codes> used;
  for (const Precision precision : {Precision::kInt8, Precision::kInt4}) {
    model.options.weights = precision;
    const LoadPlan plan(model.weights, model.options);
    for (const ModelMatrix& matrix : list_matrices(model.weights))
      used.insert(plan.encoding_of(*matrix.linear).format.codes);
    for (const Target& target : targets()) {
      INFO(target.name);
      CHECK(mean_error(model, target, as_rounded(model.weights, precision)) < kQuantisedTolerance);
    }
  }
  CHECK(used == std::set{Codes::kInt8, Codes::kInt6, Codes::kInt5, Codes::kInt4});
}

void set_elements(Tensor& tensor, const std::map<int, float>& changes) {
  std::vector<float> values = tensor.floats();
  for (const auto& [index, value] : changes) values[index] = value;
  tensor.dtype = DType::kF32;
  tensor.read = [values](std::uint64_t offset, std::size_t bytes, void* out) {
    std::copy_n(&values[offset / sizeof(float)], bytes / sizeof(float), static_cast<float*>(out));
  };
}

// The lopsided model may lose as much as int8 costs the plain one, or as float16 costs itself.
void check_int8_kv_loses_nothing(const TinyModel& plain, const TinyModel& lopsided) {
  for (const Target& target : targets()) {
    INFO(target.name);
    const auto error_with = [&](TinyModel model, Precision precision) {
      model.options.kv_dtype = precision;
      return mean_error(model, target, model.weights, 100);
    };
    CHECK(error_with(lopsided, Precision::kInt8) <
          1.5 * (error_with(plain, Precision::kInt8) + error_with(lopsided, Precision::kAuto)));
  }
}

TEST_CASE(
    "a huge key bias costs int8 KV nothing, whether RoPE turns it fast, slowly or not at all") {
  for (const int head_dim : {24, 128}) {
    TinyModel model(48, 4, 2, head_dim, DType::kF32, true);
    for (LayerSpec& layer : model.spec.layers) layer.attention()->qk_norm = false;
    model.spec.layers[0].attention()->rope->frequencies.resize(head_dim / 2 - 2);
    model.weights = find_weights(model.spec, RandomTensors(4, DType::kF32));
    TinyModel biased = model;
    for (const int layer : {0, 1}) {
      set_elements(*biased.attention(layer).key.bias,
                   {{1, 20}, {head_dim - 6, 300}, {head_dim + 9, -300}, {2 * head_dim - 1, 300}});
    }
    check_int8_kv_loses_nothing(model, biased);
  }
}

TEST_CASE("a huge weight in a key norm costs int8 KV nothing") {
  TinyModel model(48, 4, 2, 32, DType::kF32, true);
  TinyModel lopsided = model;
  for (const int layer : {0, 1}) {
    set_elements(*lopsided.attention(layer).key_norm, {{3, 100}, {19, 90}});
    set_elements(*lopsided.attention(layer).query_norm, {{3, 0.01F}, {19, 0.01F}});
  }
  check_int8_kv_loses_nothing(model, lopsided);
}

}  // namespace
}  // namespace reasoning_core::test
