#include "engine/load.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "backend/choose.h"
#include "base/fail.h"
#include "base/numeric.h"
#include "decode/checks.h"
#include "model/checkpoint.h"
#include "model/checkpoint_tensors.h"
#include "model/eagle.h"
#include "model/folder.h"
#include "model/generation_config.h"

namespace reasoning_core {
namespace {

// Heads are trained on short texts, and do worse with more.
constexpr int kLongestEagleWindow = 2048;
constexpr int kFeaturePositions = 2 * kLongestEagleWindow;

struct FoundDraft {
  DraftCheckpoint checkpoint;
  std::vector<Token> target_ids;
  // This is empty unless the draft is an EAGLE-3 head.
  std::vector<int> feature_layers{};
};

// The two vocabularies may differ in how many rows of padding they have.
void check_same_vocabulary(const Vocabulary& draft, const Vocabulary& target) {
  const auto describe = [](const Vocabulary& vocabulary, Token token) {
    return vocabulary.contains(token) ? concat('"', vocabulary.decode({&token, 1}), '"')
                                      : "missing";
  };
  for (Token token = 0; token < std::max(count_of(draft.pieces), count_of(target.pieces));
       ++token) {
    if (draft.contains(token) == target.contains(token) &&
        (!draft.contains(token) || draft.pieces[token].bytes == target.pieces[token].bytes)) {
      continue;
    }
    fail(ErrorCode::kModel, "the draft model has another vocabulary: token ", token, " is ",
         describe(draft, token), " in it, and ", describe(target, token),
         " in the model. Use a smaller model with the same tokenizer.");
  }
}

FoundDraft find_draft(const std::filesystem::path& folder, const ModelDescription& target,
                      const Weights& target_weights) {
  const std::filesystem::path config = find_config(folder);
  if (is_eagle_config(config)) {
    const EagleConfig shape = read_eagle_config(config);
    EagleHead head = find_eagle_head(shape, *open_tensors(folder, shape.spec), target.spec,
                                     target_weights.embedding);
    return {{head.spec, std::move(head.weights)}, std::move(head.target_ids), head.feature_layers};
  }
  const ModelSpec spec = read_model_spec(config);
  check_same_vocabulary(read_vocabulary(folder, spec.vocab_size), target.vocabulary);
  std::vector<Token> ids(spec.vocab_size);
  std::iota(ids.begin(), ids.end(), 0);
  return {{spec, find_weights(spec, *open_tensors(folder, spec))}, std::move(ids)};
}

void add_draft_model(FoundDraft found, std::unique_ptr<Backend> backend,
                     const ModelDescription& target, draft::Drafters& drafters) {
  for (Token& id : found.target_ids) {
    if (!target.vocabulary.contains(id)) id = kNoToken;
  }
  if (!found.feature_layers.empty()) {
    drafters.features = std::make_unique<draft::FeatureStore>(
        found.feature_layers, target.spec.hidden_size, kFeaturePositions);
  }
  int window = found.checkpoint.spec.context_length;
  if (drafters.features) window = std::min(window, kLongestEagleWindow);
  drafters.model = std::make_unique<draft::DraftModel>(
      std::move(backend), std::move(found.target_ids), window, drafters.features.get());
}

}  // namespace

std::shared_ptr<EngineCore> load_engine(const std::filesystem::path& folder,
                                        const EngineOptions& options) {
  check_engine_options(options);
  ModelDescription model;
  model.spec = read_model_spec(find_config(folder));
  model.sampling_defaults = read_sampling_defaults(folder);
  const Weights weights = find_weights(model.spec, *open_tensors(folder, model.spec));
  model.final_norm = {.weights = weights.final_norm.floats(),
                      .layers = model.spec.layer_count(),
                      .epsilon = model.spec.norm_epsilon};
  model.vocabulary = read_vocabulary(folder, model.spec.vocab_size);

  if (!model.spec.context_cut_by.empty()) {
    or_stderr(options.on_warning)(concat("this model's context is limited to ",
                                         model.spec.context_length, " tokens, since ",
                                         model.spec.context_cut_by));
  }

  const auto uses = [&](Speculation drafter) {
    return options.speculation == drafter || options.speculation == Speculation::kAuto;
  };
  std::optional<FoundDraft> found;
  if (uses(Speculation::kDraft) && !options.draft.empty())
    found = find_draft(options.draft, model, weights);
  Backends backends =
      choose_backends(model.spec, weights, options, found ? &found->checkpoint : nullptr);
  draft::Drafters drafters;
  if (uses(Speculation::kSuffix)) drafters.suffix = std::make_unique<draft::SuffixDrafter>();
  if (found) add_draft_model(std::move(*found), std::move(backends.draft), model, drafters);

  auto storage = open_storage(*backends.target, model.spec, weights, options);
  return EngineCore::create(std::move(model), std::move(backends.target), options,
                            std::move(storage), std::move(drafters));
}

}  // namespace reasoning_core
