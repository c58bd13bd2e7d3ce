// These bindings inspect the machine, a model's config or a disk cache, without loading an engine.
#include "backend/cpu/dispatch.h"
#include "backend/cuda/gpu.h"
#include "base/fail.h"
#include "base/machine.h"
#include "base/memory.h"
#include "bindings/bindings.h"
#include "model/checkpoint.h"
#include "model/costs.h"
#include "model/eagle.h"
#include "model/random_tensors.h"
#include "model/safetensors.h"
#include "tiers/disk_folder.h"

namespace reasoning_core::python {
namespace {

using py::literals::operator""_a;

py::dict machine_info() {
  const MachineLimits limits = read_machine_limits();
  const cuda::Survey survey = cuda::survey_gpus();
  py::list gpus;
  for (const cuda::Gpu& gpu : survey.gpus)
    gpus.append(concat(gpu.name, ", sm_", gpu.capability, ", ", format_bytes(gpu.memory_bytes)));
  py::list instruction_sets;
  for (const cpu::Kernels* kernels : cpu::runnable_kernels())
    instruction_sets.append(kernels->name);
  return py::dict("instruction_sets"_a = instruction_sets,
                  "instruction_set"_a = cpu::chosen_kernels().name, "threads"_a = limits.threads(),
                  "memory_bytes"_a = limits.memory_bytes, "gpus"_a = gpus,
                  "why_no_gpu"_a = survey.why_none);
}

// Throws kModel unless the engine can run the model or the EAGLE-3 head that the config file at
// `path` describes.
void check_config(const std::string& path, bool gives_rewards) {
  if (is_eagle_config(path)) {
    read_eagle_config(path);
  } else {
    read_model_spec(path, gives_rewards ? Purpose::kRewarding : Purpose::kGenerating);
  }
}

std::string describe_mixer(const LayerSpec& layer) {
  constexpr const char* kRecurrent[] = {"Gated DeltaNet", "KDA", "Mamba2"};
  if (layer.recurrent()) return kRecurrent[static_cast<int>(layer.recurrent()->kind)];
  if (!layer.attention()) return "";
  if (const auto window = layer.attention()->window)
    return concat("attention in a window of ", *window);
  return layer.latent() ? "latent attention" : "attention";
}

std::string describe_feed_forward(const LayerSpec& layer) {
  const ExpertsSpec* experts = layer.experts();
  if (!experts) return layer.mlp() ? "a dense MLP" : "";
  return concat(experts->routing.chosen, " of ", experts->routing.experts, " experts",
                experts->shared_size > 0 ? ", beside a shared one" : "");
}

std::string describe(const LayerSpec& layer) {
  const std::string mixer = describe_mixer(layer);
  const std::string feed_forward = describe_feed_forward(layer);
  return mixer + (mixer.empty() || feed_forward.empty() ? "" : " and ") + feed_forward;
}

// Describes a model from its config file alone. The parameters are those of the tensors that the
// engine would look for, which leaves out an MTP head.
py::dict describe_config(const std::string& path) {
  const ModelSpec spec = read_model_spec(path);
  const TensorInventory tensors = find_weights(spec, RandomTensors(0)).inventory;
  std::int64_t parameters = 0;
  for (const auto* kind : {&tensors.matrices, &tensors.vectors}) {
    for (const Tensor& tensor : *kind) parameters += std::int64_t{tensor.rows} * tensor.columns;
  }
  py::list layers;
  for (const LayerSpec& layer : spec.layers) layers.append(describe(layer));
  const ModelCosts costs(spec);
  const auto unused = static_cast<std::int64_t>(costs.routed_weights - costs.chosen_weights);
  return py::dict(
      "architecture"_a = spec.architecture, "layers"_a = layers, "parameters"_a = parameters,
      "active_parameters"_a = parameters - unused, "context_length"_a = spec.context_length,
      "kv_bytes"_a = static_cast<std::int64_t>(2 * costs.kv_values),
      "window_bytes"_a = static_cast<std::int64_t>(2 * costs.window_values * costs.window),
      "state_bytes"_a = static_cast<std::int64_t>(4 * costs.state_values));
}

py::list inspect(const std::string& folder, bool verify) {
  const auto reports = [&] {
    WithoutGil released;
    return inspect_disk_cache(folder, verify, released.signal_checker());
  }();
  py::list shelves;
  for (const FilePairReport& report : reports) {
    shelves.append(py::dict("format"_a = report.file_pair.format,
                            "readable"_a = report.file_pair.format == kDiskFormat,
                            "page_bytes"_a = report.file_pair.page_bytes, "bytes"_a = report.bytes,
                            "pages"_a = report.pages, "damaged"_a = report.damaged));
  }
  return shelves;
}

}  // namespace

void bind_inspection(py::module_& module) {
  module.def("free_memory", [] { return read_machine_limits().memory_bytes; });
  module.def("machine_info", &machine_info);
  module.def("check_config", &check_config);
  module.def("describe_config", &describe_config);
  module.def("needed_shards", [](const std::string& index) { return needed_shards(index); });
  module.def("is_eagle_config", [](const std::string& path) { return is_eagle_config(path); });
  module.def("inspect_disk_cache", &inspect);
  module.def(
      "clear_disk_cache", [](const std::string& folder) { return clear_disk_cache(folder); },
      ReleasesGil());
}

}  // namespace reasoning_core::python
