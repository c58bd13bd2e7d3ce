#pragma once

#include <optional>

#include "decode/constrained_answer.h"
#include "decode/run_rules.h"
#include "decode/trace.h"

namespace reasoning_core {

// What a run takes over from its parent. It is worked out without the engine's mutex.
struct Start {
  // `path()` lists the traces from the root to the parent. A plain fork does not pay for that.
  template <class Path>
  Start(const Trace& parent, const Path& path, const RunRules& rules) : trace(parent.fork()) {
    const auto& markers = rules.markers();
    if (markers && *markers != *trace.text.markers())
      trace.switch_markers(markers, ends_in_thinking(path(), markers, rules.vocabulary()));
    if (rules.options().constraint) answer.emplace(rules, trace, path());
  }

  Trace trace;  // A fork of the parent, under the run's markers.
  std::optional<ConstrainedAnswer> answer;
};

}  // namespace reasoning_core
