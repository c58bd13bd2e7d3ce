// Prints what an EAGLE-3 or MTP head computes, for the Python tests to compare with torch.
//
//   head_probe DEVICE MODEL HEAD ROWS TOKEN...
//
// HEAD is the same folder as MODEL for the checkpoint's own MTP head. The model runs over the
// tokens. The head is fed its features for ROWS rows, and its own output for the rest. It prints
// those features, and then a line of log-probabilities for the last of those rows and for each
// later one.
#include <iostream>

#include "backend/choose.h"
#include "backend/fixed_parts.h"
#include "base/numeric.h"
#include "draft/features.h"
#include "model/checkpoint.h"
#include "model/checkpoint_tensors.h"
#include "model/eagle.h"
#include "model/mtp.h"

namespace reasoning_core {
namespace {

Step step_over(std::span<const Token> tokens, int begin, int end) {
  Step step;
  for (int page = 0; page < pages_for(end); ++page) step.pages.push_back({page, page - 1});
  for (int at = begin; at < end; ++at)
    step.rows.push_back({tokens[at], at, at / kPageTokens, true});
  return step;
}

void print(const std::vector<float>& values) {
  for (const float value : values) std::cout << value << ' ';
  std::cout << '\n';
}

void probe(const Backends& backends, draft::FeatureStore features, std::span<const Token> tokens,
           int rows) {
  Step step = step_over(tokens, 0, rows);
  features.add_taps(step);
  FixedParts(backends.target->info().parts, pages_for(rows)).add_to(step);
  backends.target->launch(step);
  std::vector<float> inputs;
  for (const auto& tap : backends.target->wait().taps)
    inputs.insert(inputs.end(), tap.begin(), tap.end());
  print(inputs);

  for (int begin = 0, end = rows; end < count_of(tokens); begin = end++) {
    step = step_over(tokens.subspan(1), begin, end);
    step.inputs = inputs;
    step.inputs_are_features = begin == 0;
    Sample& sample = step.samples.emplace_back();
    sample.row = end - begin - 1;
    sample.forced = 0;
    sample.all_logprobs = true;
    step.taps.push_back({sample.row, 1});
    backends.draft->launch(step);
    const StepResult& result = backends.draft->wait();
    print(result.samples[0].all_logprobs);
    inputs = result.taps[0];
  }
}

std::pair<DraftCheckpoint, std::vector<int>> find_head(const std::filesystem::path& folder,
                                                       const ModelSpec& spec,
                                                       const Weights& weights) {
  if (!is_eagle_config(folder / "config.json")) {
    const MtpHead head = find_mtp_head(spec, weights, *open_tensors(folder, spec));
    return {{head.spec, head.weights}, {spec.layer_count()}};
  }
  const EagleConfig config = read_eagle_config(folder / "config.json");
  const EagleHead head =
      find_eagle_head(config, *open_tensors(folder, config.spec), spec, weights.embedding);
  return {{head.spec, head.weights}, head.feature_layers};
}

}  // namespace
}  // namespace reasoning_core

// NOLINTNEXTLINE(bugprone-exception-escape): the test shows the exception's message.
int main(int count, char** arguments) {
  using namespace reasoning_core;
  const std::vector<std::filesystem::path> words(arguments, arguments + count);
  const ModelSpec spec = read_model_spec(words.at(2) / "config.json");
  const Weights weights = find_weights(spec, *open_tensors(words[2], spec));
  const auto [draft, feature_layers] = find_head(words.at(3), spec, weights);
  const EngineOptions options{
      .device = words[1], .kv_cache_bytes = 1 << 20, .draft_weights = Precision::kAuto};
  std::vector<Token> tokens;
  for (int i = 5; i < count; ++i) tokens.push_back(std::stoi(words[i]));
  probe(choose_backends(spec, weights, options, &draft), {feature_layers, spec.hidden_size, 1},
        tokens, std::stoi(words.at(4)));
}
