// The rounding of weights, the choice of formats, and the CPU's integer products.
#include <map>
#include <numeric>
#include <random>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/dispatch.h"
#include "backend/cpu/products.h"
#include "conformance.h"
#include "model/quantised_matrix.h"

namespace reasoning_core::test {
namespace {

Tensor matrix_of(const std::vector<float>& values, int rows) {
  return {DType::kF32, rows, count_of(values) / rows,
          [values](std::uint64_t offset, std::size_t bytes, void* out) {
            std::copy_n(&values[offset / sizeof(float)], bytes / sizeof(float),
                        static_cast<float*>(out));
          }};
}

// Returns the squared error that rounding leaves, as a share of the weights' own squares.
double rounding_error(const std::vector<float>& weights, int rows, WeightFormat format) {
  const std::vector<float> rounded = decoded(matrix_of(weights, rows), {format, kScaleGroup});
  double error = 0;
  double squares = 1e-60;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    error += std::pow(rounded[i] - weights[i], 2);
    squares += std::pow(weights[i], 2);
  }
  return error / squares;
}

// Returns the same for plain rounding between each group's extremes, with scales in float32.
double plain_rounding_error(const std::vector<float>& weights, WeightFormat format) {
  double error = 0;
  double squares = 0;
  for (std::size_t first = 0; first < weights.size(); first += kScaleGroup) {
    const auto group = std::span(weights).subspan(first, kScaleGroup);
    auto [low, high] = std::ranges::minmax(group);
    if (format == kInt8Format) low = -(high = std::max(high, -low));
    const double step =
        (high - low) / (format == kInt8Format ? 254.0 : (1 << code_bits(format.codes)) - 1);
    for (const double weight : group) {
      error += std::pow(std::remainder(weight - low, step), 2);
      squares += weight * weight;
    }
  }
  return error / squares;
}

TEST_CASE("every instruction set rounds an output alike, alone or among others") {
  constexpr int kOutputs = 21;
  constexpr int kInputs = 75;
  std::mt19937 random(2);
  std::vector<float> weights(kOutputs * kInputs);
  for (float& weight : weights) weight = std::normal_distribution<float>()(random);
  for (const WeightFormat format : {kInt8Format, kInt6Format, kInt5Format, kInt4Format}) {
    const auto together = encode(matrix_of(weights, kOutputs), {format, kScaleGroup}, 0, kOutputs);
    const auto top_code = static_cast<float>((1 << code_bits(format.codes)) - 1);
    const float zero_step = format == kInt8Format ? 0 : packed_zero_step(format.codes);
    for (const cpu::Kernels* kernels : cpu::runnable_kernels()) {
      for (int row = 0; row < kOutputs; ++row) {
        EncodedOutput alone{std::vector<std::uint8_t>(96), std::vector<std::uint16_t>(3), {}};
        const cpu::RoundedOutput place{&weights[row * kInputs], alone.codes.data(),
                                       alone.scales.data(), &alone.factor};
        kernels->round_weights({&place, 1, kInputs, top_code, zero_step});
        CHECK(alone.codes == together[row].codes);
        CHECK(alone.scales == together[row].scales);
        CHECK(alone.factor == together[row].factor);
      }
    }
  }
}

TEST_CASE("the search for scales beats rounding to each group's extremes, at any magnitude") {
  // At 6 bits, the search only makes up for how coarsely its scales are stored.
  const std::pair<WeightFormat, double> ratios[] = {
      {kInt8Format, 0.9}, {kInt6Format, 1.02}, {kInt5Format, 0.92}, {kInt4Format, 0.87}};
  for (const float size : {1e-20F, 0.02F, 1e20F}) {
    std::mt19937 random(1);
    std::vector<float> weights(7 * 2048);
    for (float& weight : weights) weight = size * std::normal_distribution<float>()(random);
    for (const auto& [format, ratio] : ratios)
      CHECK(rounding_error(weights, 7, format) < ratio * plain_rounding_error(weights, format));
  }
}

TEST_CASE("groups that are constant, of one sign, zero or far smaller than their row survive") {
  const std::function<float(int)> kRows[] = {
      [](int /*i*/) { return 0.0F; },
      [](int /*i*/) { return 0.7F; },
      [](int /*i*/) { return -3.0F; },
      [](int i) { return 5 + static_cast<float>(i % 7) / 7; },
      [](int i) { return -5 - static_cast<float>(i % 7) / 7; },
      [](int i) { return i == 40 ? 1000.0F : 0; },
      [](int i) { return (i < 32 ? 1e-9F : 1) * static_cast<float>(i % 3 - 1); }};
  for (const auto& weight_at : kRows) {
    std::vector<float> weights(77);
    for (int i = 0; i < count_of(weights); ++i) weights[i] = weight_at(i);
    for (const WeightFormat format : {kInt8Format, kInt6Format, kInt5Format, kInt4Format})
      CHECK(rounding_error(weights, 1, format) < 0.006);
  }
}

TEST_CASE("int4 stays within 5 bits a weight, whatever share of them the vocabulary has") {
  for (const auto& [hidden, layers, vocabulary, tied] :
       {std::tuple{576, 30, 49'152, true}, {640, 18, 262'144, true}, {4096, 32, 32'000, false}}) {
    ModelSpec spec = TinyModel(hidden, hidden / 64, 1, 64, DType::kBf16, !tied, vocabulary).spec;
    spec.layers[0].mlp()->size = 3 * hidden;
    spec.layers.assign(layers, LayerSpec(spec.layers[0]));
    const Weights weights = find_weights(spec, RandomTensors(1));
    const ModelCosts costs(spec);
    const double count =
        costs.dense_weights + costs.routed_weights + costs.head_weights * (weights.head ? 2 : 1);
    const auto bytes = LoadPlan(weights, {.weights = Precision::kInt4}).bytes(cpu::packed_bytes);
    CHECK(8.0 * bytes / count < 5);
    CHECK(8.0 * bytes / count > 4.5);
  }
}

TEST_CASE("a model that does not fit says which weights would") {
  TinyModel model(1024, 8, 8, 128, DType::kBf16, false, 100'000);
  const auto advice = [&](std::size_t megabytes) {
    return doctest::String(message_of([&] {
                             cpu::settle_device(model.spec, model.weights, model.options,
                                                {2, megabytes << 20});
                           }).c_str());
  };
  CHECK(advice(250) == doctest::Contains(R"(It would fit with weights="int8")"));
  CHECK(advice(160) == doctest::Contains(R"(It would fit with weights="int4")"));
  CHECK(advice(100) == doctest::Contains("use a smaller model"));
  model.options.weights = Precision::kInt8;
  CHECK(advice(160) == doctest::Contains(R"(It would fit with weights="int4")"));
}

TEST_CASE("progress rises to 1 while a model loads") {
  TinyModel model(40, 2, 1, 16, DType::kBf16, true, 9000);
  std::vector<double> shares;
  model.options.on_progress = [&](double share) { shares.push_back(share); };
  model.backend(targets().front(), 4);
  CHECK(shares.size() > 10);
  CHECK(std::ranges::is_sorted(shares));
  CHECK(std::ranges::count(shares, 1.0) == 1);
}

// Multiplies rows by one matrix, with one set of kernels.
std::vector<float> product_of(const cpu::Kernels& kernels, const Linear& matrix,
                              const Encoding& encoding, const std::vector<float>& inputs) {
  const int width = matrix.weight.columns;
  const int rows = count_of(inputs) / width;
  ThreadPool pool(2);
  Arena arena;
  const Weights none;
  LoadPlan plan(none, {});
  const cpu::Products::Matrix packed{{cpu::Packer(kernels.lanes, arena, pool, plan)
                                          .stacked({{&matrix}, encoding, 0, matrix.weight.rows}),
                                      0}};
  cpu::Buffer in;
  cpu::Buffer out;
  in.reserve(rows, width);
  out.reserve(rows, matrix.weight.rows);
  for (int row = 0; row < rows; ++row) std::copy_n(&inputs[row * width], width, in.row(row));
  cpu::Products(kernels, pool).run(cpu::Epilogue::kStore, 1, in, rows, packed, out);
  std::vector<float> outputs;
  for (int row = 0; row < rows; ++row)
    outputs.insert(outputs.end(), out.row(row), out.row(row) + matrix.weight.rows);
  return outputs;
}

std::vector<std::pair<Linear, Encoding>> matrices_in_each_format(int outputs, int inputs) {
  std::vector<std::pair<Linear, Encoding>> matrices;
  for (const WeightFormat format : {kInt8Format, kInt6Format, kInt5Format, kInt4Format})
    matrices.push_back({{RandomTensors(1).get("", {outputs, inputs})}, {format, kScaleGroup}});
  for (const Scheme& scheme : published_schemes()) {
    const Tensor tensor =
        RandomTensors(count_of(matrices), DType::kBf16, {scheme}).get("", {outputs, inputs});
    matrices.push_back({{tensor}, published_encoding(*tensor.quantised)});
  }
  return matrices;
}

TEST_CASE(
    "in every format, a row's bits depend neither on the rows beside it nor on the instructions") {
  constexpr int kOutputs = 70;
  constexpr int kInputs = 150;
  std::mt19937 random(1);
  std::vector<float> inputs(131 * kInputs);
  for (float& input : inputs) input = std::normal_distribution<float>()(random);
  for (const auto& [matrix, encoding] : matrices_in_each_format(kOutputs, kInputs)) {
    std::map<std::string, std::vector<float>> by_arithmetic;
    for (const cpu::Kernels* kernels : all_kernels()) {
      INFO(std::string(kernels->name));
      const std::vector<float> all = product_of(*kernels, matrix, encoding, inputs);
      CHECK(by_arithmetic.try_emplace(kernels->arithmetic, all).first->second == all);
      for (const int rows : {1, 2, 3, 4, 5, 7, 33}) {
        const std::vector<float> last(inputs.end() - rows * kInputs, inputs.end());
        CHECK(product_of(*kernels, matrix, encoding, last) ==
              std::vector(all.end() - rows * kOutputs, all.end()));
      }
    }
  }
}

TEST_CASE("the largest codes times the largest inputs overflow no sum") {
  constexpr int kInputs = 64;
  const std::vector<std::function<float(int)>> patterns{
      [](int /*i*/) { return 1.0F; }, [](int /*i*/) { return -1.0F; },
      [](int i) { return i % 2 == 0 ? 1.0F : 0; }, [](int i) { return i % 2 == 0 ? 1.0F : -1.0F; }};
  std::vector<float> values;
  for (const auto& pattern : patterns) {
    for (int i = 0; i < kInputs; ++i) values.push_back(pattern(i));
  }
  const int count = count_of(patterns);
  const Linear matrix{matrix_of(values, count)};
  for (const WeightFormat format : {kInt8Format, kInt6Format, kInt5Format, kInt4Format}) {
    for (const cpu::Kernels* kernels : all_kernels()) {
      const std::vector<float> sums = product_of(*kernels, matrix, {format, kScaleGroup}, values);
      for (int i = 0; i < count * count; ++i) {
        const float* row = &values[i / count * kInputs];
        const float expected =
            std::inner_product(row, row + kInputs, &values[i % count * kInputs], 0.0F);
        CHECK(std::abs(sums[i] - expected) < 0.05 * kInputs);
      }
    }
  }
}

TEST_CASE("an input that is not finite reaches all of its row's outputs, and no other row's") {
  for (const auto& [matrix, encoding] : matrices_in_each_format(5, 40)) {
    for (const cpu::Kernels* kernels : all_kernels()) {
      for (const float bad : {NAN, INFINITY}) {
        std::vector<float> inputs(3 * 40, 1);
        inputs[40 + 37] = bad;
        const std::vector<float> sums = product_of(*kernels, matrix, encoding, inputs);
        for (int i = 0; i < count_of(sums); ++i) CHECK(std::isfinite(sums[i]) == (i / 5 != 1));
      }
    }
  }
}

}  // namespace
}  // namespace reasoning_core::test
