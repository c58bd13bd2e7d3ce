#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "decode/landing.h"
#include "decode/loop_detector.h"
#include "decode/run_rules.h"
#include "decode/signal_history.h"
#include "decode/trace.h"

namespace reasoning_core {

// A Situation holds what a run's governors need to know and cannot tell from its trace. The engine
// builds one for each sampled token.
struct Situation {
  // The run's limits, other than quotas, leave it this many more tokens.
  int room = 0;
  // The context length and the size of the KV cache let the path grow by this many more tokens.
  int path_room = 0;
  // A request can have no children that continue it, so its answer has to fit within `room` too.
  bool is_request = false;
  // This is true once the caller has called Run::land().
  bool landing_requested = false;
  // The quotas leave the run this many more tokens. This is set only if that is less than `room`.
  std::optional<std::int64_t> quota_room;
  // The run has been charged this many tokens so far.
  std::int64_t quota_taken = 0;
  // This is the thinking budget as the LoadPolicy has reduced it, and is set only under overload.
  std::optional<int> budget_under_load;
  // At the end of a reasoning step, this has one hidden state for each of the run's value heads. At
  // other tokens it may be empty.
  std::span<const std::vector<float>> hidden;
};

// A Verdict tells the engine what to do with a sampled token. Every action but kGoOn discards the
// token.
struct Verdict {
  // kGoOn   accepts the token.
  // kLand   feeds the tokens of Supervisor::landing(), which close the thought.
  // kClose  feeds the part of the token that ends the closing marker, without the rest of it.
  // kWait   feeds Thinking::wait, so that the thought continues.
  // kProbe  starts a probe, which is a detour that asks the model for its answer so far.
  // kStop   ends the run as stopped.
  // kPrune  ends the run as pruned.
  enum class Action : std::uint8_t { kGoOn, kLand, kClose, kWait, kProbe, kStop, kPrune };

  Action action = Action::kGoOn;
  Cause cause{};
};

// A Supervisor applies one run's governors, which are the rules that end or prune its thinking. It
// judges each token that the model samples, before the run takes it, and returns a Verdict for the
// engine to carry out. Because nothing is decided after a token, a child that is forked at any
// token decides as its parent would have.
//
// To "land" is to close a thought by feeding a wrap-up and the closing marker. A "stretch" is the
// tokens since the path last entered or left thinking. The Supervisor's state covers only the
// current stretch.
class Supervisor {
 public:
  explicit Supervisor(const RunRules& rules);

  // A run that starts in the middle of a stretch needs its ancestors' state. The engine passes the
  // loop governor's state to inherit(), and the signals of up to the last signals_wanted() tokens
  // to add_signals(), oldest first.
  void inherit(const LoopDetector& loop_detector) { loop_detector_ = loop_detector; }
  int signals_wanted() const { return signals_wanted_; }
  void add_signals(float entropy, float confidence);
  const std::optional<LoopDetector>& loop_detector() const { return loop_detector_; }

  // Judges `drawn`, the token that the model has sampled to follow `trace`.
  Verdict review(const Trace& trace, Token drawn, const Situation& now) const;
  // Updates the governors' state after the run has added a token to `trace`.
  void observe(const Trace& trace);
  // Returns the tokens to feed for a verdict of kLand. The wrap-up is left out if it does not fit.
  Intervention landing(const Trace& trace, Cause cause, const Situation& now) const;
  // Returns the tokens to feed in place of `drawn` for a verdict of kClose.
  Intervention closing(const Trace& trace, Token drawn) const;

 private:
  // Returns kLand if a budget, a quota, the load, an earlier landing or the caller requires a
  // landing now.
  Verdict check_limits(const Trace& trace, const Situation& now) const;
  std::optional<Room> token_room(const Trace& trace, const Situation& now) const;
  std::optional<Room> quota_room(const Situation& now) const;
  // Returns whether thinking any longer would use tokens that are reserved for the answer.
  bool leaves_no_answer(const Trace& trace, const Situation& now) const;
  bool closes_into_constraint(const Trace& trace, std::string_view bytes) const;
  // Returns the verdict of the first governor that fires and whose action is possible now.
  Verdict ask_governors(const Trace& trace, const Situation& now) const;
  Verdict ask(const LoopGovernor& loop, const Trace& trace) const;
  Verdict ask(const ConfidenceGovernor& governor, const Trace& trace) const;
  Verdict ask(const AnswerProbe& probe, const Trace& trace, const Situation& now) const;
  Verdict ask(const ValueHead& head, const Trace& trace, std::span<const float> hidden) const;
  bool may_converge(const Trace& trace, GovernorAction action) const;

  const RunRules* rules_;
  const Thinking* thinking_;
  std::optional<LoopDetector> loop_detector_;
  int signals_wanted_ = 0;
  SignalHistory entropies_, confidences_;
};

}  // namespace reasoning_core
