#pragma once

#include <optional>

#include "decode/constrained_answer.h"
#include "decode/run_rules.h"
#include "decode/trace.h"

namespace reasoning_core {

// A RunStart is the initial decoding state that a sampling run derives from its parent node.
// Building it can be slow, so the engine does that without holding its mutex.
struct RunStart {
  // `path()` returns the traces from the root to the parent. It is called only if the run changes
  // the thinking markers or has a constraint, so that a plain fork takes constant time.
  template <class Path>
  RunStart(const Trace& parent, const Path& path, const RunRules& rules) : trace(parent.fork()) {
    const auto& markers = rules.markers();
    if (markers && *markers != *trace.text.markers())
      trace.switch_markers(markers, ends_in_thinking(path(), markers, rules.vocabulary()));
    if (rules.options().constraint) answer.emplace(rules, trace, path());
  }

  // This is a fork of the parent's trace, switched to the run's thinking markers.
  Trace trace;
  // This is set if the run has a constraint.
  std::optional<ConstrainedAnswer> answer;
};

}  // namespace reasoning_core
