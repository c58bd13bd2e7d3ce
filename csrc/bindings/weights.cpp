#include "bindings/weights.h"

#include <cstdint>
#include <string_view>

#include "base/fail.h"
#include "model/dlpack.h"
#include "model/safetensors.h"

namespace reasoning_core::python {
namespace {

// This is DLPack's DLManagedTensorVersioned. The older DLManagedTensor starts with its tensor.
struct VersionedTensor {
  std::uint32_t major, minor;
  void* context;
  void (*deleter)(VersionedTensor*);
  std::uint64_t flags;
  DlTensor tensor;
};

// The capsule is only borrowed. It keeps its name, and so frees its tensor when Python drops it.
const void* tensor_in(const std::string& name, const py::capsule& capsule) {
  const std::string_view kind = capsule.name() ? capsule.name() : "";
  if (kind == "dltensor") return capsule.get_pointer();
  if (kind == "dltensor_versioned" && capsule.get_pointer<VersionedTensor>()->major == 1)
    return &capsule.get_pointer<VersionedTensor>()->tensor;
  fail(ErrorCode::kArgument, "the tensor ", name, " did not give an unused capsule of DLPack 1");
}

}  // namespace

int update_with_folder(Engine& engine, const std::string& folder, std::optional<int> version) {
  WithoutGil released;
  return engine.update_weights(folder, {version, released.signal_checker()});
}

int update_with_capsules(Engine& engine,
                         const std::vector<std::pair<std::string, py::capsule>>& capsules,
                         std::optional<int> version) {
  std::vector<NamedTensor> tensors;
  tensors.reserve(capsules.size());
  for (const auto& [name, capsule] : capsules) tensors.push_back({name, tensor_in(name, capsule)});
  WithoutGil released;
  return engine.update_weights(tensors, {version, released.signal_checker()});
}

std::optional<py::bytearray> read_floats(const std::string& folder, const std::string& name,
                                         const std::vector<int>& shape) {
  const auto stored = open_safetensors(folder);
  if (!stored->contains(name)) return std::nullopt;
  const std::vector<float> values = stored->get(name).as_floats(shape).floats();
  return to_bytearray(values);
}

}  // namespace reasoning_core::python
