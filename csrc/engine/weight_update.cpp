#include "engine/weight_update.h"

#include <limits>
#include <optional>

#include "backend/cuda/gpu.h"
#include "base/fail.h"
#include "base/file.h"
#include "base/machine.h"
#include "decode/checks.h"
#include "model/adapter.h"
#include "model/checkpoint.h"
#include "model/checkpoint_tensors.h"
#include "model/fingerprint.h"
#include "model/folder.h"
#include "model/given_tensors.h"
#include "model/mtp.h"

namespace reasoning_core {
namespace {

struct Source {
  // This is the engine's own spec, except in how the tensors are stored.
  const ModelSpec& spec;
  const TensorSource& tensors;
  // This is the whole checkpoint's folder, or is empty.
  std::filesystem::path folder{};
  // This is set if `tensors` is a checkpoint with an adapter.
  const AdaptedTensors* adapter = nullptr;
};

WeightOrigin origin_of(EngineCore& core) {
  const auto lock = core.lock_for_work();
  return core.model().origin;
}

// Returns the first setting in which two models compute differently, or nothing.
std::optional<std::string> difference(const ModelSpec& a, const ModelSpec& b) {
  if (a.architecture != b.architecture) return "its architecture";
  if (a.vocab_size != b.vocab_size) return "the size of its vocabulary";
  if (a.hidden_size != b.hidden_size) return "its hidden size";
  if (a.layer_count() != b.layer_count()) return "its number of layers";
  if (a.norm_epsilon != b.norm_epsilon) return "the epsilon of its norms";
  if (a.embedding_multiplier != b.embedding_multiplier ||
      a.logit_multiplier != b.logit_multiplier || a.logit_cap != b.logit_cap)
    return "the scaling of its embeddings or logits";
  for (int layer = 0; layer < a.layer_count(); ++layer) {
    if (a.layers[layer] != b.layers[layer])
      return concat("the shapes or the RoPE of layer ", layer);
  }
  return std::nullopt;
}

// A trainer may save the tensors alone.
ModelSpec spec_in(const std::filesystem::path& folder, const ModelSpec& own) {
  if (!file_exists(folder / "config.json") && !file_exists(folder / "adapter_config.json"))
    return own;
  const std::filesystem::path config = find_config(folder);
  ModelSpec spec = read_model_spec(config);
  if (const auto differs = difference(spec, own)) {
    fail(ErrorCode::kModel, config.string(), " differs from the loaded model's in ", *differs,
         ". An update changes only the weights.");
  }
  spec.mtp_layer = own.mtp_layer;
  return spec;
}

// Another model may have every tensor that this one needs, and more. Without a config.json, only
// those further tensors show the mistake.
void refuse_another_model(const ModelSpec& spec, const AuditedTensors& tensors) {
  const auto refuse = [&](int layer, const char* part) {
    const std::string name = concat("model.layers.", layer, ".", part);
    if (tensors.contains(name) && !tensors.was_taken(name))
      fail(ErrorCode::kModel, "the update has ", name, ", but the model has no such tensor");
  };
  if (!spec.mtp_layer) refuse(spec.layer_count(), "post_attention_layernorm.weight");
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    for (const char* part : {"self_attn.q_proj.bias", "self_attn.o_proj.bias",
                             "self_attn.q_norm.weight", "mlp.down_proj.bias"})
      refuse(layer, part);
  }
}

int update(EngineCore& core, const Source& source, const UpdateOptions& options) {
  check_range("version", options.version.value_or(0), 0, std::numeric_limits<int>::max());
  const AuditedTensors tensors(source.tensors, origin_of(core).untrained);
  const Weights weights = find_weights(source.spec, tensors);
  if (source.folder.empty() || !file_exists(source.folder / "config.json"))
    refuse_another_model(source.spec, tensors);
  if (source.adapter) source.adapter->check_all_merged();
  NewWeights update{.weights = &weights,
                    .origin = {source.folder, tensors.untrained()},
                    .version = options.version};
  std::optional<MtpHead> head;
  if (core.model().drafts_with_own_head && has_mtp_head(source.spec, tensors))
    update.mtp_head = &head.emplace(find_mtp_head(source.spec, weights, tensors)).weights;
  {
    ThreadPool pool(core.threads().value_or(read_machine_limits().threads()));
    tensors.check_values(core.backend_info().largest_weight, pool, options.while_checking);
    if (core.needs_fingerprint())
      update.fingerprint = fingerprint(source.spec, weights, pool, options.while_checking);
  }
  return core.replace_weights(std::move(update));
}

int update_from_adapter(EngineCore& core, const std::filesystem::path& adapter,
                        const UpdateOptions& options) {
  const std::filesystem::path base = origin_of(core).folder;
  if (base.empty()) {
    fail(ErrorCode::kState, "an adapter is merged into a checkpoint's files, but the last update ",
         "came from tensors. Update from the base model's folder first.");
  }
  const ModelSpec spec = spec_in(base, core.model().spec);
  const auto tensors = open_tensors(base, spec);
  const AdaptedTensors adapted(*tensors, adapter);
  return update(core, {spec, adapted, base, &adapted}, options);
}

}  // namespace

int update_from_folder(EngineCore& core, const std::filesystem::path& folder,
                       const UpdateOptions& options) {
  if (std::error_code error; !std::filesystem::is_directory(folder, error)) {
    fail(ErrorCode::kNotFound, "there is no folder ", folder.string(),
         ". An update takes a local folder, and not a file or a hub id.");
  }
  if (is_adapter_folder(folder)) return update_from_adapter(core, folder, options);
  const ModelSpec spec = spec_in(folder, core.model().spec);
  const auto tensors = open_tensors(folder, spec);
  return update(core, {spec, *tensors, std::filesystem::absolute(folder)}, options);
}

int update_from_tensors(EngineCore& core, std::span<const NamedTensor> tensors,
                        const UpdateOptions& options) {
  const ModelSpec& spec = core.model().spec;
  const auto source = open_tensors(open_given_tensors(tensors, cuda::read_gpu_memory), spec);
  return update(core, {spec, *source}, options);
}

}  // namespace reasoning_core
