// These functions take weights from Python to the engine, and a reward model's head to Python.
// Paths are bytes in the file system's encoding.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "bindings/bindings.h"

namespace reasoning_core::python {

int update_with_folder(Engine& engine, const std::string& folder, std::optional<int> version);
// Each capsule is what a tensor's __dlpack__() returned.
int update_with_capsules(Engine& engine,
                         const std::vector<std::pair<std::string, py::capsule>>& capsules,
                         std::optional<int> version);
// Returns a checkpoint's tensor of this shape as float32, or nothing if there is no such name.
std::optional<py::bytearray> read_floats(const std::string& folder, const std::string& name,
                                         const std::vector<int>& shape);

}  // namespace reasoning_core::python
