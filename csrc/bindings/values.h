#pragma once

#include "bindings/bindings.h"

namespace reasoning_core::python {

// The likeliest tokens at each position. Python makes dicts of them only as it reads them, since
// those take ten times the memory, and making them all in one call would keep the GIL for long.
struct Ranks {
  std::vector<std::vector<TokenLogprob>> positions;
};

py::dict to_dict(Output output);
py::dict to_dict(const Stats& stats);
py::dict to_dict(const Latencies& latencies);
py::dict to_dict(const EngineInfo& info);

}  // namespace reasoning_core::python
