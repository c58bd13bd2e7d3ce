// Reads a checkpoint of any family. This is all that the rest of the core needs to know of
// families.
#pragma once

#include <filesystem>

#include "model/spec.h"
#include "model/weights.h"

namespace reasoning_core {

class Fields;

// Reads a config.json as transformers does, and refuses by name what the engine cannot run. For
// a model that also sees images, it returns the text model.
ModelSpec read_model_spec(const std::filesystem::path& config_path);
ModelSpec read_model_spec(const Fields& config);

// Finds every tensor of the model under its family's names, and checks its shape.
Weights find_weights(const ModelSpec& spec, const TensorSource& source);

}  // namespace reasoning_core
