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
    supported += concat(supported.empty() ? "" : ", ", family->architecture);
  }
  fail(ErrorCode::kModel, source, ": the architecture \"", architecture, "\" (model_type \"",
       model_type, "\") is not supported. Supported: ", supported, ".");
}

// On a path that fits a window, full attention computes just what the window would.
void cut_context_to_windows(ModelSpec& spec) {
  for (const AttentionSpec* attention : spec.attentions()) {
    if (attention->window)
      spec.cut_context(*attention->window, "its attention window cannot slide in this engine");
  }
}

}  // namespace

ModelSpec read_model_spec(const std::filesystem::path& config_path) {
  const Json json = read_json(config_path);
  return read_model_spec(Fields(json, config_path.string()));
}

ModelSpec read_model_spec(const Fields& config) {
  const Json& listed = config.array("architectures");
  const std::string architecture =
      !listed.empty() && listed[0].is_string() ? listed[0].get<std::string>() : "";
  const Family& family =
      find_family(architecture, config.text("model_type").value_or(""), config.source());
  ModelSpec spec = family.read_spec(config);
  spec.architecture = family.architecture;
  spec.quantisation = read_quantisation(config);
  cut_context_to_windows(spec);
  return spec;
}

Weights find_weights(const ModelSpec& spec, const TensorSource& source) {
  const Family& family = find_family(spec.architecture, "", "the model");
  return family.find_weights(spec, source, family.tensors);
}

}  // namespace reasoning_core
