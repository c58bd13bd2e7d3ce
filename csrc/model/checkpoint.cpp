#include "model/checkpoint.h"

#include <algorithm>
#include <array>

#include "model/family.h"

namespace reasoning_core {

// The build writes model/family_list.inc, with an RC_FAMILY line for each file in model/families/.
#define RC_FAMILY(name)        \
  namespace families::name {   \
  extern const Family kFamily; \
  }
#include "model/family_list.inc"
#undef RC_FAMILY

namespace {

constexpr std::array kFamilies{
#define RC_FAMILY(name) &families::name::kFamily,
#include "model/family_list.inc"
#undef RC_FAMILY
};

// A config may give either name alone. If it gives both, they must agree.
const Family& find_family(const std::string& architecture, const std::string& model_type,
                          const std::string& source) {
  std::string supported;
  for (const Family* family : kFamilies) {
    if ((architecture.empty() || architecture == family->architecture) &&
        (model_type == family->model_type || (model_type.empty() && !architecture.empty()))) {
      return *family;
    }
    supported += concat(supported.empty() ? "" : ", ", family->model_type);
  }
  fail(ErrorCode::kModel, source, ": the architecture \"", architecture, "\" (model_type \"",
       model_type, "\") is not supported. Supported: ", supported, ".");
}

void refuse_sparse_attention(const Fields& config) {
  if (!config.find("index_topk")) return;
  fail(ErrorCode::kModel, config.source(), ": the model_type \"",
       config.text("model_type").value_or(""),
       R"(" is not supported, since it has sparse attention ("index_topk"))");
}

std::string architecture_of(const Fields& config) {
  const Json& listed = config.array("architectures");
  return !listed.empty() && listed[0].is_string() ? listed[0].get<std::string>() : "";
}

bool is_reward_model(const std::string& architecture) {
  return std::ranges::any_of(
      std::array{"ForSequenceClassification", "ForTokenClassification", "RewardModel"},
      [&](const char* ending) { return architecture.ends_with(ending); });
}

// A reward model's class is not its family's, so its model_type alone names the family.
ModelSpec read_text_model(const Fields& config, Purpose purpose) {
  refuse_sparse_attention(config);
  const Family& family = find_family(purpose == Purpose::kRewarding ? "" : architecture_of(config),
                                     config.text("model_type").value_or(""), config.source());
  ModelSpec spec = family.read_spec(config);
  spec.architecture = family.architecture;
  spec.quantisation = read_quantisation(config);
  return spec;
}

}  // namespace

ModelSpec read_model_spec(const std::filesystem::path& config_path, Purpose purpose) {
  const Json json = read_json(config_path);
  return read_model_spec(Fields(json, config_path.string()), purpose);
}

ModelSpec read_model_spec(const Fields& config, Purpose purpose) {
  if (purpose == Purpose::kGenerating && is_reward_model(architecture_of(config))) {
    fail(ErrorCode::kModel, config.source(), ": the architecture \"", architecture_of(config),
         "\" gives scores and no text. Open it as a RewardModel.");
  }
  const bool sees_images = config.find("text_config") && config.has_key("vision_config");
  ModelSpec spec = read_text_model(sees_images ? config.object("text_config") : config, purpose);
  // A model that also sees images may give these two settings at either level.
  if (!spec.quantisation) spec.quantisation = read_quantisation(config);
  if (sees_images && config.flag("tie_word_embeddings").value_or(false))
    spec.tied_embeddings = true;
  // A reward model has no output matrix. The embedding stands in, and nobody reads the logits.
  if (purpose == Purpose::kRewarding) spec.tied_embeddings = true;
  return spec;
}

const Family& family_of(const ModelSpec& spec) {
  return find_family(spec.architecture, "", "the model");
}

Weights find_weights(const ModelSpec& spec, const TensorSource& source) {
  const Family& family = family_of(spec);
  return family.find_weights(spec, source, family.tensors);
}

}  // namespace reasoning_core
