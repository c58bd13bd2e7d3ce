#include "engine/governing.h"

#include <algorithm>
#include <ranges>

#include "base/numeric.h"

namespace reasoning_core {
namespace {

using Action = Verdict::Action;

const SamplingOptions& greedy() {
  static const SamplingOptions kGreedy{.temperature = 0, .logit_bias = {}};
  return kGreedy;
}

// From the nearest ancestor that has it. The node keeps it for its other children.
const Novelty& novelty_at(NodeState& end, int stretch, const LoopGovernor& loop) {
  std::vector<std::span<const Token>> since;  // Last first.
  const NodeState* node = &end;
  for (; stretch > 0 && !(node->novelty && node->novelty->suits(loop)); node = node->parent) {
    if (!node->trace->seed) continue;
    const std::span tokens(node->trace->tokens);
    since.push_back(tokens.last(std::min(stretch, count_of(tokens))));
    stretch -= count_of(since.back());
  }
  auto novelty =
      stretch > 0 ? std::make_unique<Novelty>(*node->novelty) : std::make_unique<Novelty>(loop);
  for (const Token token : since | std::views::reverse | std::views::join) novelty->add(token);
  end.novelty = std::move(novelty);
  return *end.novelty;
}

// Back to the start of the stretch, or to a node that recorded none.
void inherit_signals(Supervisor& supervisor, const NodeState& end, int stretch) {
  std::vector<std::pair<float, float>> signals;  // Last first.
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

// Before the job's first token.
std::unique_ptr<Supervisor> supervisor_for(const Job& job) {
  auto supervisor = std::make_unique<Supervisor>(*job.rules);
  const int stretch = job.trace->thought.stretch;
  if (stretch == 0) return supervisor;
  if (const auto* loop = job.rules->find<LoopGovernor>())
    supervisor->inherit(novelty_at(*job.parent, stretch, *loop));
  inherit_signals(*supervisor, *job.parent, stretch);
  return supervisor;
}

}  // namespace

Governing::Governing(Forest& forest, const Scheduler& scheduler, MaskThreads& masks,
                     std::optional<LoadPolicy> load_policy, int context_length)
    : forest_(&forest),
      scheduler_(&scheduler),
      masks_(&masks),
      load_policy_(load_policy),
      context_length_(context_length) {}

Sample Governing::describe_probe(const Job& job) {
  const Vocabulary& vocabulary = job.rules->vocabulary();
  Sample sample;
  sample.options = &greedy();
  if (vocabulary.has_gaps) sample.allowed = vocabulary.mask;
  return sample;
}

// A draft's text is not decoded yet, so this goes by the last byte of a step's end.
void Governing::add_taps(const Job& job, Step& step, int row) {
  const std::string& bytes = job.rules->vocabulary().pieces[step.rows[row].token].bytes;
  const int before = count_of(step.taps);
  bool wanted = false;
  for (const Governor& governor : job.rules->options().governors) {
    const auto* head = std::get_if<ValueHead>(&governor);
    if (!head) continue;
    wanted = wanted || head->step.empty() || bytes.find(head->step.back()) != std::string::npos;
    step.taps.push_back({row, head->layer});
  }
  if (!wanted) step.taps.resize(before);
}

bool Governing::offer(Job& job, SampleResult& drawn, std::span<const std::vector<float>> hidden) {
  const bool probing = job.probe != nullptr;
  if (!probing && !admits(job, drawn.token, hidden)) return false;
  const TreeState& tree = *job.parent->tree;
  const bool spends_quota = tree.quota.left == 1 || tree.namespace_quota->left == 1;
  if (probing) {
    continue_probe(job, drawn.token);
  } else {
    accept(job, drawn);
  }
  if (!job.ended && job.allowance.is_spent())
    forest_->end_by(job, FinishReason::kLength, GovernorKind::kQuota);
  if (spends_quota) forest_->end_runs_without_quota();
  return !probing;
}

void Governing::accept(Job& job, SampleResult& drawn) {
  Trace& trace = *job.trace;
  const bool was_due = job.is_constrained_now();
  if (was_due && !trace.thought.constrained && job.answer->covers(trace, drawn.token))
    trace.intervene(job.answer->takeover());
  forest_->accept(job, drawn);
  if (!was_due || job.ended) return;
  job.answer->follow(trace);
  if (job.answer->needs_mask()) masks_->request(job_of(&job));
}

bool Governing::admits(Job& job, Token drawn, std::span<const std::vector<float>> hidden) {
  if (!job.supervisor) job.supervisor = supervisor_for(job);
  Trace& trace = *job.trace;
  Situation now = situation_of(job);
  now.hidden = hidden;
  const auto [action, cause] = job.supervisor->review(trace, drawn, now);
  const bool ruled_out =
      job.answer && job.answer->covers(trace, drawn) && !job.answer->allows(drawn);
  if (action == Action::kGoOn && !ruled_out) return true;
  --job.next_output;
  if (action == Action::kGoOn) {
    trace.intervene(job.answer->takeover());
  } else if (action == Action::kLand) {
    trace.intervene(job.supervisor->landing(trace, cause, now));
  } else if (action == Action::kClose) {
    trace.intervene(job.supervisor->closing(trace, drawn));
  } else if (action == Action::kWait) {
    trace.intervene({Intervention::Kind::kWait, {}, job.rules->options().thinking.wait});
  } else if (action == Action::kProbe) {
    start_probe(job);
  } else {
    forest_->end_by(job, action == Action::kStop ? FinishReason::kStop : FinishReason::kPruned,
                    cause.governor);
  }
  return false;
}

Situation Governing::situation_of(const Job& job) const {
  Situation now;
  now.room = job.most_tokens - count_of(job.trace->tokens);
  now.path_room = forest_->longest_path() - job.cursor.length;
  now.is_request = job.parent->tree->closes_with_run;
  now.landing_requested = job.landing_requested;
  now.quota_room = job.allowance.room(now.room);
  now.quota_taken = job.allowance.taken();
  if (!load_policy_) return now;
  const int served = std::min(scheduler_->runs() - scheduler_->waiting(),
                              load_policy_->runs.value_or(scheduler_->runs()));
  if (served == scheduler_->runs()) return now;
  const std::int64_t budget = job.rules->options().thinking.budget.value_or(context_length_);
  now.budget_under_load =
      std::max<std::int64_t>(load_policy_->floor, budget * served / scheduler_->runs());
  return now;
}

void Governing::start_probe(Job& job) {
  std::vector<Token> tokens = job.trace->text.markers()->closer;
  const std::vector<Token>& cue = job.rules->find<AnswerProbe>()->cue;
  tokens.insert(tokens.end(), cue.begin(), cue.end());
  forest_->start_probe(job, tokens);
}

void Governing::continue_probe(Job& job, Token token) {
  const Vocabulary& vocabulary = job.rules->vocabulary();
  Probe& probe = *job.probe;
  ++probe.tokens;
  probe.is_whole = vocabulary.is_eos(token) || probe.answer.add(vocabulary.pieces[token].bytes) ||
                   probe.tokens == job.rules->find<AnswerProbe>()->max_tokens;
  forest_->accept_probed(job, token, probe.is_whole || job.landing_requested);
}

}  // namespace reasoning_core
