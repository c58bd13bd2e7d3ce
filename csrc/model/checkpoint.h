// Reads a checkpoint of any family. This is all that the rest of the core needs to know of
// families.
#pragma once

#include <filesystem>

#include "model/spec.h"
#include "model/weights.h"

namespace reasoning_core {

class Fields;

// A reward model is a family's layers under another head. The engine runs the layers, and its
// caller applies the head to their hidden states.
enum class Purpose { kGenerating, kRewarding };

// Reads a config.json as transformers does, and refuses by name what the engine cannot run. For
// a model that also sees images, it returns the text model.
ModelSpec read_model_spec(const std::filesystem::path& config_path,
                          Purpose purpose = Purpose::kGenerating);
ModelSpec read_model_spec(const Fields& config, Purpose purpose = Purpose::kGenerating);

// Finds every tensor of the model under its family's names, and checks its shape.
Weights find_weights(const ModelSpec& spec, const TensorSource& source);

}  // namespace reasoning_core
