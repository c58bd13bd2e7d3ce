// Speculation on every backend's real arithmetic.
#include <numeric>

#include "charged.h"
#include "conformance.h"
#include "model/eagle.h"

namespace reasoning_core::test {
namespace {

// Few tokens are likely, so that even a random head and the suffix drafter are often right.
constexpr int kLikely = 4;

draft::Drafters make_drafters(std::string_view kind, const TinyModel& model, const Target& target,
                              const std::shared_ptr<double>& time) {
  draft::Drafters drafters{.clock = [time] { return *time; }};
  if (kind == "suffix") drafters.suffix = std::make_unique<draft::SuffixDrafter>(1 << 20);
  if (kind == "suffix" || kind == "off") return drafters;
  EngineOptions options = model.options;
  options.weights = std::max(Precision::kInt8, model.options.weights);
  EagleHead own{model.spec, model.weights, {}, std::vector<Token>(model.spec.vocab_size, kNoToken)};
  std::iota(own.target_ids.begin(), own.target_ids.begin() + 256, 0);
  if (kind == "head") {
    EagleConfig config{model.spec, model.spec.vocab_size, model.spec.hidden_size, {}};
    config.spec.layers.resize(1);
    config.spec.vocab_size = kLikely;
    own = find_eagle_head(config, RandomTensors(2), model.spec, model.weights.embedding);
    drafters.features =
        std::make_unique<draft::FeatureStore>(own.feature_layers, model.spec.hidden_size, 256);
  }
  if (kind == "mtp") {
    const MtpHead head = model.random_mtp_head();
    own.spec = head.spec;
    own.weights = head.weights;
    // A random head is right often enough only if its vocabulary is the likely tokens.
    own.spec.vocab_size = kLikely;
    own.weights.head = {model.weights.embedding.weight.some_rows(0, kLikely)};
    own.target_ids.resize(kLikely);
    drafters.features = std::make_unique<draft::FeatureStore>(std::vector{model.spec.layer_count()},
                                                              model.spec.hidden_size, 256);
  }
  drafters.model = std::make_unique<draft::DraftModel>(
      std::make_unique<Charged>(target.make(own.spec, own.weights, options, 32), time, 0.1),
      own.target_ids, 128, drafters.features.get());
  return drafters;
}

// Greedy and sampled branches, side by side and across the end of a page.
std::vector<Output> search(Engine& engine, bool narrow) {
  RunOptions greedy = for_tokens(18);
  greedy.sampling.temperature = 0;
  greedy.sampling.frequency_penalty = 0.3F;
  greedy.top_logprobs = 2;
  for (Token token = 0; narrow && token < kLikely; ++token)
    greedy.sampling.logit_bias.emplace_back(token, 20);
  RunOptions sampled = greedy;
  sampled.sampling = {.temperature = 0.7F,
                      .top_p = 0.9F,
                      .repetition_penalty = 1.1F,
                      .logit_bias = greedy.sampling.logit_bias};
  sampled.min_tokens = 14;
  sampled.stop_token_ids = {1};

  std::mt19937 random(1);
  const Node root = engine.open_tree(random_tokens(random, 24, kLikely)).node();
  std::vector<Run> runs = engine.expand({&root, 1}, 2, sampled);
  runs.push_back(start(engine, root, greedy));
  std::vector<Output> outputs;
  outputs.reserve(runs.size());
  for (const Run& run : runs) outputs.push_back(run.node().output());
  return outputs;
}

TEST_CASE("drafts of every kind are accepted, and change no bit") {
  TinyModel model(24, 2, 1, 8, DType::kBf16, false);
  std::string kind;
  SUBCASE("suffix") { kind = "suffix"; }
  SUBCASE("suffix, with int8 KV") { kind = "suffix", model.options.kv_dtype = Precision::kInt8; }
  SUBCASE("suffix, in int8") { kind = "suffix", model.options.weights = Precision::kInt8; }
  SUBCASE("a random head, in int4") { kind = "head", model.options.weights = Precision::kInt4; }
  SUBCASE("the model itself in int8") { kind = "model"; }
  SUBCASE("a random head") { kind = "head"; }
  SUBCASE("a mixture itself in int8") { kind = "model", model.make_mixture(); }
  SUBCASE("a random MTP head") { kind = "mtp", model.make_mixture(); }
  for (const Target& target : targets()) {
    INFO(target.name);
    const auto run = [&](std::string_view drafter) {
      const auto time = std::make_shared<double>();
      auto backend = std::make_unique<Charged>(model.backend(target, 64), time, 1);
      const Charged* charged = backend.get();
      Engine engine(EngineCore::create({model.spec, byte_vocabulary(model.spec.vocab_size), {}},
                                       std::move(backend), {}, nullptr,
                                       make_drafters(drafter, model, target, time)));
      std::vector<Output> outputs = search(engine, kind != "model");
      if (drafter != "off") {
        CHECK(engine.stats().draft_tokens_accepted > (kind == "mtp" ? 2 : 8));
        CHECK(charged->mirrors > 0);
      }
      return outputs;
    };
    const std::vector<Output> plain = run("off");
    const std::vector<Output> ours = run(kind);
    for (std::size_t i = 0; i < plain.size(); ++i) {
      CHECK(ours[i].tokens == plain[i].tokens);
      CHECK(ours[i].logprobs == plain[i].logprobs);
      CHECK(ours[i].top_logprobs.back().back().logprob ==
            plain[i].top_logprobs.back().back().logprob);
    }
  }
}

}  // namespace
}  // namespace reasoning_core::test
