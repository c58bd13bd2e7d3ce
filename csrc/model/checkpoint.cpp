#include "model/checkpoint.h"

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

ModelSpec read_text_model(const Fields& config) {
  refuse_sparse_attention(config);
  const Json& listed = config.array("architectures");
  const std::string architecture =
      !listed.empty() && listed[0].is_string() ? listed[0].get<std::string>() : "";
  const Family& family =
      find_family(architecture, config.text("model_type").value_or(""), config.source());
  ModelSpec spec = family.read_spec(config);
  spec.architecture = family.architecture;
  spec.quantisation = read_quantisation(config);
  return spec;
}

}  // namespace

ModelSpec read_model_spec(const std::filesystem::path& config_path) {
  const Json json = read_json(config_path);
  return read_model_spec(Fields(json, config_path.string()));
}

ModelSpec read_model_spec(const Fields& config) {
  if (!config.find("text_config") || !config.has_key("vision_config"))
    return read_text_model(config);
  // A model that also sees images may give these two settings at either level.
  ModelSpec spec = read_text_model(config.object("text_config"));
  if (!spec.quantisation) spec.quantisation = read_quantisation(config);
  if (config.flag("tie_word_embeddings").value_or(false)) spec.tied_embeddings = true;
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
