// These functions convert the engine's results to dicts, from which the Python package builds its
// dataclasses.
#pragma once

#include "bindings/bindings.h"

namespace reasoning_core::python {

// Ranks holds the likeliest tokens at each position. Python converts a position to a dict only when
// it reads that position, because dicts take ten times the memory, and because making them all in
// one call would hold the GIL for a long time.
struct Ranks {
  std::vector<std::vector<TokenLogprob>> positions;
};

// Returns the three fields. `shown` becomes a byte for each character, as Python counts them.
py::tuple to_tuple(const Markup& markup);
py::dict to_dict(Output output);
py::dict to_dict(const Stats& stats);
py::dict to_dict(const Latencies& latencies);
py::dict to_dict(const EngineInfo& info);

}  // namespace reasoning_core::python
