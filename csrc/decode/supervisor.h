#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "decode/landing.h"
#include "decode/novelty.h"
#include "decode/run_rules.h"
#include "decode/signal_history.h"
#include "decode/trace.h"

namespace reasoning_core {

// What a run's governors cannot tell from its path.
struct Situation {
  int room = 0;             // The tokens that its limits leave it.
  int path_room = 0;        // Those that the context and the memory leave its path.
  bool is_request = false;  // It can have no children, so its answer has to fit too.
  bool landing_requested = false;
  std::optional<std::int64_t> quota_room;  // Set if that is less than `room`.
  std::int64_t quota_taken = 0;
  std::optional<int> budget_under_load;
  // For each of its value heads, at the end of a step: the hidden state. Otherwise perhaps empty.
  std::span<const std::vector<float>> hidden;
};

struct Verdict {
  // kClose feeds the part of the drawn token that ends the closer, without the rest of it.
  enum class Action : std::uint8_t { kGoOn, kLand, kClose, kWait, kProbe, kStop, kPrune };

  Action action = Action::kGoOn;
  Cause cause{};
};

// One run's governors. It judges each token that the model draws, before the run takes it, and only
// says what is to be done. Judging before a token, and not after one, is what makes a child decide
// as its parent would have.
class Supervisor {
 public:
  explicit Supervisor(const RunRules& rules);

  // For a run that starts within a stretch: the state there, and the latest signals in order.
  void inherit(const Novelty& novelty) { novelty_ = novelty; }
  int signals_wanted() const { return signals_wanted_; }
  void add_signals(float entropy, float confidence);
  const std::optional<Novelty>& novelty() const { return novelty_; }

  Verdict review(const Trace& trace, Token drawn, const Situation& now) const;
  // The run has taken a token.
  void observe(const Trace& trace);
  // What is fed for kLand, and for kClose.
  Intervention landing(const Trace& trace, Cause cause, const Situation& now) const;
  Intervention closing(const Trace& trace, Token drawn) const;

 private:
  Verdict check_limits(const Trace& trace, const Situation& now) const;
  std::optional<Room> token_room(const Trace& trace, const Situation& now) const;
  std::optional<Room> quota_room(const Situation& now) const;
  bool leaves_no_answer(const Trace& trace, const Situation& now) const;
  bool closes_into_constraint(const Trace& trace, std::string_view bytes) const;
  Verdict ask_governors(const Trace& trace, const Situation& now) const;
  Verdict ask(const LoopGovernor& loop, const Trace& trace) const;
  Verdict ask(const ConfidenceGovernor& governor, const Trace& trace) const;
  Verdict ask(const AnswerProbe& probe, const Trace& trace, const Situation& now) const;
  Verdict ask(const ValueHead& head, const Trace& trace, std::span<const float> hidden) const;
  bool may_converge(const Trace& trace, GovernorAction action) const;

  const RunRules* rules_;
  const Thinking* thinking_;
  std::optional<Novelty> novelty_;
  int signals_wanted_ = 0;
  SignalHistory entropies_, confidences_;
};

}  // namespace reasoning_core
