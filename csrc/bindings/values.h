#pragma once

#include "bindings/bindings.h"

namespace reasoning_core::python {

py::dict to_dict(const Output& output);
py::dict to_dict(const Stats& stats);
py::dict to_dict(const EngineInfo& info);
py::dict to_dict(const MachineInfo& info);

}  // namespace reasoning_core::python
