#include "engine/load.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "backend/choose.h"
#include "base/fail.h"
#include "base/numeric.h"
#include "decode/checks.h"
#include "model/adapter.h"
#include "model/checkpoint.h"
#include "model/checkpoint_tensors.h"
#include "model/eagle.h"
#include "model/folder.h"
#include "model/generation_config.h"
#include "model/mtp.h"

namespace reasoning_core {
namespace {

// EAGLE heads are trained on short texts, and do worse with more. An MTP head has the same window,
// since a run's features have to be kept for it.
constexpr int kLongestHeadWindow = 2048;
constexpr int kFeaturePositions = 2 * kLongestHeadWindow;

struct FoundDraft {
  DraftCheckpoint checkpoint;
  std::vector<Token> target_ids;
  // This is empty unless the draft is an EAGLE-3 or MTP head.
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

std::vector<Token> same_ids(int count) {
  std::vector<Token> ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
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
  return {{spec, find_weights(spec, *open_tensors(folder, spec))}, same_ids(spec.vocab_size)};
}

// An MTP head's features are the model's last hidden state.
FoundDraft find_own_draft(const ModelSpec& spec, const Weights& weights,
                          const TensorSource& tensors) {
  MtpHead head = find_mtp_head(spec, weights, tensors);
  return {{head.spec, std::move(head.weights)}, same_ids(spec.vocab_size), {spec.layer_count()}};
}

bool uses(const EngineOptions& options, Speculation drafter) {
  return options.speculation == drafter || options.speculation == Speculation::kAuto;
}

struct Loaded {
  Backends backends;
  std::optional<FoundDraft> draft;
};

Loaded load_with(std::optional<FoundDraft> draft, const ModelSpec& spec, const Weights& weights,
                 const EngineOptions& options) {
  Backends backends = choose_backends(spec, weights, options, draft ? &draft->checkpoint : nullptr);
  return {std::move(backends), std::move(draft)};
}

// Nobody asked for the checkpoint's own head, so it must not stop a model that would run without
// it.
Loaded load_with_own_draft_if_possible(const ModelSpec& spec, const Weights& weights,
                                       const TensorSource& tensors, const EngineOptions& options) {
  if (!has_mtp_head(spec, tensors)) return load_with(std::nullopt, spec, weights, options);
  try {
    return load_with(find_own_draft(spec, weights, tensors), spec, weights, options);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kModel && error.code() != ErrorCode::kCapacity) throw;
    Loaded loaded = load_with(std::nullopt, spec, weights, options);
    or_stderr(options.on_warning)(
        concat("running without the model's MTP head (speculation=\"suffix\" silences this), since "
               "with it ",
               error.what()));
    return loaded;
  }
}

Loaded load_models(const ModelDescription& model, const Weights& weights,
                   const TensorSource& tensors, const EngineOptions& options) {
  const ModelSpec& spec = model.spec;
  if (!uses(options, Speculation::kDraft)) return load_with(std::nullopt, spec, weights, options);
  if (!options.draft.empty())
    return load_with(find_draft(options.draft, model, weights), spec, weights, options);
  if (options.speculation == Speculation::kAuto)
    return load_with_own_draft_if_possible(spec, weights, tensors, options);
  if (!has_mtp_head(spec, tensors)) {
    fail(ErrorCode::kArgument, R"(speculation is "draft", so draft must name a model or a head, )",
         "since this checkpoint has no MTP head of its own");
  }
  return load_with(find_own_draft(spec, weights, tensors), spec, weights, options);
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
  if (drafters.features) window = std::min(window, kLongestHeadWindow);
  drafters.model = std::make_unique<draft::DraftModel>(
      std::move(backend), std::move(found.target_ids), window, drafters.features.get());
}

}  // namespace

std::shared_ptr<EngineCore> load_engine(const std::filesystem::path& folder,
                                        const EngineOptions& options, Purpose purpose) {
  check_engine_options(options);
  ModelDescription model;
  model.spec = read_model_spec(find_config(folder), purpose);
  model.sampling_defaults = read_sampling_defaults(folder);
  const std::unique_ptr<TensorSource> stored = open_tensors(folder, model.spec);
  std::optional<AdaptedTensors> adapted;
  if (!options.adapter.empty()) adapted.emplace(*stored, options.adapter);
  const AuditedTensors tensors(adapted ? *adapted : *stored);
  const Weights weights = find_weights(model.spec, tensors);
  if (adapted) adapted->check_all_merged();
  model.origin = {std::filesystem::absolute(folder), tensors.untrained()};
  model.final_norm = {.weights = weights.final_norm.floats(),
                      .layers = model.spec.layer_count(),
                      .epsilon = model.spec.norm_epsilon};
  model.vocabulary = read_vocabulary(folder, model.spec.vocab_size);

  if (!model.spec.context_cut_by.empty()) {
    or_stderr(options.on_warning)(concat("this model's context is limited to ",
                                         model.spec.context_length, " tokens, since ",
                                         model.spec.context_cut_by));
  }

  auto [backends, found] = load_models(model, weights, tensors, options);
  model.drafts_with_own_head = found && options.draft.empty();
  draft::Drafters drafters;
  if (uses(options, Speculation::kSuffix))
    drafters.suffix = std::make_unique<draft::SuffixDrafter>();
  if (found) add_draft_model(std::move(*found), std::move(backends.draft), model, drafters);

  auto storage = open_storage(*backends.target, model.spec, weights, options);
  return EngineCore::create(std::move(model), std::move(backends.target), options,
                            std::move(storage), std::move(drafters));
}

}  // namespace reasoning_core
