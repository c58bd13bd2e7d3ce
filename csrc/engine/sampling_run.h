#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "backend/step.h"
#include "decode/constrained_answer.h"
#include "decode/probe_answer.h"
#include "decode/quota.h"
#include "decode/run_rules.h"
#include "decode/supervisor.h"
#include "decode/token_counts.h"
#include "draft/draft_run.h"
#include "engine/run_state.h"

namespace reasoning_core {

// A probe is a run's detour to ask for its answer so far. The run's own cursor makes the detour,
// so the run keeps its place in the scheduler.
struct Probe {
  // The run goes on from this cursor afterwards. The probe holds it.
  Cursor home;
  ProbeAnswer answer{};
  int tokens = 0;
  // This is true once the answer has ended by itself, or has reached the probe's limit.
  bool is_whole = false;
};

// A run that generates tokens. It gives a node, even when it is cut short.
struct SamplingRun final : RunState {
  // The LatencyMeter keeps these.
  struct Times {
    // The run was queued, was started or last got a token at this time, and had `tokens` then.
    double last_event = 0;
    std::size_t tokens = 0;
    double first_token = 0;
  };

  SamplingRun* as_sampling() override { return this; }
  // Its stops, its limits and its governors end the run.
  bool ends_once_computed() override { return false; }
  void restart_scoring() override;

  // Says whether the run needs the outputs of its prompt's rows.
  bool scores_prompt() const;
  // Says whether the row at this position draws a token. The rows before score the prompt.
  bool draws_at(int position) const { return position + 1 >= parent->trace->path_length; }
  // Returns the sample that draws the next token. It points into the run, which must outlive it.
  Sample describe_draw();
  // Returns the sample that scores the prompt's token after this position.
  Sample describe_prompt_score(int position) const;
  // Says whether a grammar decides which tokens may come next.
  bool is_constrained_now() const { return answer && ConstrainedAnswer::is_due(*trace); }
  // Says whether the next token may be a draft. A draft is sampled with the rules' own mask, and
  // with nothing forced.
  bool may_draft() const;

  std::shared_ptr<const RunRules> rules;
  // This is a hash of the seed and the index. A draw's noise depends on it and on the path alone.
  std::uint64_t noise_seed = 0;
  // The run has the outputs of this many of its prompt's rows.
  int prompt_scores = 0;
  // If there are penalties, the first draw counts the path's tokens into this.
  std::unique_ptr<TokenCounts> counts;
  // If there is a drafter, this exists from the run's first token on.
  std::shared_ptr<draft::DraftRun> drafting;
  // This judges the run's tokens for its governors, and is made at the first draw.
  std::unique_ptr<Supervisor> supervisor;
  QuotaAccount account;
  bool landing_requested = false;
  // This follows the answer through its grammar, if the run has one.
  std::shared_ptr<ConstrainedAnswer> answer;
  // The step in flight samples with this mask, unless it uses one of the rules' own.
  std::vector<std::uint32_t> answer_mask;
  std::unique_ptr<Probe> probe;
  // This holds the home of the last probe. The probe's tokens stand in that page, so the run goes
  // on in a copy of the page, and a copy can be made only while the page is held.
  Cursor probed;
  Times times;
};

}  // namespace reasoning_core
