#include "engine/governor_runner.h"

#include <algorithm>
#include <ranges>

#include "base/numeric.h"

namespace reasoning_core {
namespace {

using Action = Verdict::Action;

// Returns the loop detector's state after the last `stretch` tokens of a node's path. It starts
// from the nearest ancestor that has one, and the node keeps the result for its other children.
const LoopDetector& loop_detector_at(NodeState& end, int stretch, const LoopGovernor& loop) {
  // This collects the sampled tokens since that ancestor, with the last node's first.
  std::vector<std::span<const Token>> since;
  const NodeState* node = &end;
  for (; stretch > 0 && !(node->loop_detector && node->loop_detector->suits(loop));
       node = node->parent) {
    if (!node->trace->seed) continue;
    const std::span tokens(node->trace->tokens);
    since.push_back(tokens.last(std::min(stretch, count_of(tokens))));
    stretch -= count_of(since.back());
  }
  auto loop_detector = stretch > 0 ? std::make_unique<LoopDetector>(*node->loop_detector)
                                   : std::make_unique<LoopDetector>(loop);
  for (const Token token : since | std::views::reverse | std::views::join)
    loop_detector->add(token);
  end.loop_detector = std::move(loop_detector);
  return *end.loop_detector;
}

// Gives the supervisor the ancestors' entropies and confidences. They are read back to the start of
// the stretch, or to a node that recorded none.
void inherit_signals(Supervisor& supervisor, const NodeState& end, int stretch) {
  std::vector<std::pair<float, float>> signals;
  const int wanted = std::min(stretch, supervisor.signals_wanted());
  for (const NodeState* node = &end; count_of(signals) < wanted; node = node->parent) {
    const Trace& trace = *node->trace;
    if (trace.entropies.size() < trace.logprobs.size()) break;
    for (int i = count_of(trace.entropies) - 1; i >= 0 && count_of(signals) < wanted; --i)
      signals.emplace_back(trace.entropies[i], trace.confidences[i]);
  }
  for (const auto& [entropy, confidence] : std::views::reverse(signals))
    supervisor.add_signals(entropy, confidence);
}

// Makes the supervisor of a run that has no token yet, in the state that its parent's path left.
std::unique_ptr<Supervisor> supervisor_for(const SamplingRun& run) {
  auto supervisor = std::make_unique<Supervisor>(*run.rules);
  const int stretch = run.trace->thought.stretch;
  if (stretch == 0) return supervisor;
  if (const auto* loop = run.rules->find<LoopGovernor>())
    supervisor->inherit(loop_detector_at(*run.parent, stretch, *loop));
  inherit_signals(*supervisor, *run.parent, stretch);
  return supervisor;
}

}  // namespace

GovernorRunner::GovernorRunner(Forest& forest, const Scheduler& scheduler, MaskThreads& masks,
                               std::optional<LoadPolicy> load_policy, int context_length)
    : forest_(&forest),
      scheduler_(&scheduler),
      masks_(&masks),
      load_policy_(load_policy),
      context_length_(context_length) {}

// A draft's text is not decoded yet, so this goes by the last byte of a step's end.
void GovernorRunner::add_taps(const SamplingRun& run, Step& step, int row) {
  if (run.probe) return;
  const std::string& bytes = run.rules->vocabulary().pieces[step.rows[row].token].bytes;
  const int before = count_of(step.taps);
  bool wanted = false;
  for (const Governor& governor : run.rules->options().governors) {
    const auto* head = std::get_if<ValueHead>(&governor);
    if (!head) continue;
    wanted = wanted || head->step.empty() || bytes.find(head->step.back()) != std::string::npos;
    step.taps.push_back({row, head->layer});
  }
  if (!wanted) step.taps.resize(before);
}

bool GovernorRunner::offer(SamplingRun& run, SampleResult& drawn,
                           std::span<const std::vector<float>> hidden) {
  const bool probing = run.probe != nullptr;
  if (!probing && !admits(run, drawn.token, hidden)) return false;
  const TreeState& tree = *run.parent->tree;
  const bool spends_quota = tree.quota.left == 1 || tree.namespace_quota->left == 1;
  if (probing) {
    continue_probe(run, drawn);
  } else {
    accept(run, drawn);
  }
  if (!run.ended && run.account.is_spent())
    forest_->end_by(run, FinishReason::kLength, GovernorKind::kQuota);
  if (spends_quota) forest_->end_runs_without_quota();
  return !probing;
}

void GovernorRunner::accept(SamplingRun& run, SampleResult& drawn) {
  Trace& trace = *run.trace;
  const bool was_due = run.is_constrained_now();
  if (was_due && !trace.thought.constrained && run.answer->covers(trace, drawn.token))
    trace.intervene(run.answer->takeover(trace));
  forest_->accept(run, drawn);
  if (!was_due || run.ended) return;
  run.answer->follow(trace);
  if (run.answer->needs_mask()) masks_->request(run);
}

// Returns true if the run may take the token. Otherwise this does what the supervisor says instead.
bool GovernorRunner::admits(SamplingRun& run, Token drawn,
                            std::span<const std::vector<float>> hidden) {
  if (!run.supervisor) run.supervisor = supervisor_for(run);
  Trace& trace = *run.trace;
  Situation now = situation_of(run);
  now.hidden = hidden;
  const auto [action, cause] = run.supervisor->review(trace, drawn, now);
  const bool ruled_out = run.answer && run.answer->rules_out(trace, drawn);
  if (action == Action::kGoOn && !ruled_out) return true;
  --run.next_output;
  if (action == Action::kGoOn) {
    trace.intervene(run.answer->takeover(trace));
  } else if (action == Action::kLand) {
    trace.intervene(run.supervisor->landing(trace, cause, now));
  } else if (action == Action::kClose) {
    trace.intervene(run.supervisor->closing(trace, drawn));
  } else if (action == Action::kWait) {
    trace.intervene({Intervention::Kind::kFeed, {}, run.rules->options().thinking.wait});
  } else if (action == Action::kProbe) {
    start_probe(run);
  } else {
    forest_->end_by(run, action == Action::kStop ? FinishReason::kStop : FinishReason::kPruned,
                    cause.governor);
  }
  return false;
}

Situation GovernorRunner::situation_of(const SamplingRun& run) const {
  Situation now;
  now.room = run.most_tokens - count_of(run.trace->tokens);
  now.path_room = forest_->longest_path() - run.cursor.length;
  now.is_request = run.parent->tree->closes_with_run;
  now.landing_requested = run.landing_requested;
  now.quota_room = run.account.room(now.room);
  now.quota_taken = run.account.taken();
  if (!load_policy_) return now;
  const int served = std::min(scheduler_->runs() - scheduler_->waiting(),
                              load_policy_->runs.value_or(scheduler_->runs()));
  if (served == scheduler_->runs()) return now;
  const std::int64_t budget = run.rules->options().thinking.budget.value_or(context_length_);
  now.budget_under_load =
      std::max<std::int64_t>(load_policy_->floor, budget * served / scheduler_->runs());
  return now;
}

void GovernorRunner::start_probe(SamplingRun& run) {
  const Markers& markers = *run.trace->text.markers();
  std::vector<Token> tokens = markers.closer;
  tokens.insert(tokens.end(), markers.answer_opener.begin(), markers.answer_opener.end());
  const std::vector<Token>& cue = run.rules->find<AnswerProbe>()->cue;
  tokens.insert(tokens.end(), cue.begin(), cue.end());
  forest_->start_probe(run, tokens);
}

void GovernorRunner::continue_probe(SamplingRun& run, const SampleResult& drawn) {
  const Token token = drawn.token;
  const Vocabulary& vocabulary = run.rules->vocabulary();
  Probe& probe = *run.probe;
  ++probe.tokens;
  probe.is_whole = vocabulary.is_eos(token) ||
                   probe.answer.add(vocabulary.pieces[token].bytes, drawn.logprob) ||
                   probe.tokens == run.rules->find<AnswerProbe>()->max_tokens;
  forest_->accept_probed(run, token, probe.is_whole || run.landing_requested);
}

}  // namespace reasoning_core
