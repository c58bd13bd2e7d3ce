#pragma once

#include "bindings/bindings.h"

namespace reasoning_core::python {

py::list to_dicts(const std::vector<std::vector<TokenLogprob>>& positions);
py::dict to_dict(const Output& output);
py::dict to_dict(const Stats& stats);
py::dict to_dict(const EngineInfo& info);

}  // namespace reasoning_core::python
