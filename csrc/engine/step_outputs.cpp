#include "engine/step_outputs.h"

#include "base/clock.h"
#include "base/numeric.h"
#include "engine/query_runs.h"

namespace reasoning_core {
namespace {

// Only sampling runs and queries ask the scheduler for outputs.
QueryRun* as_query(RunState& run) {
  return run.as_sampling() ? nullptr : static_cast<QueryRun*>(&run);
}

Error why_no_token(const SampleOwner& owner, const Sample& sample) {
  if (owner.drawing && owner.drawing->rules->bans_all(sample.allowed)) {
    return {ErrorCode::kArgument,
            "no token can be chosen: logit_bias, min_tokens and any schema or grammar together "
            "rule out every one"};
  }
  return {ErrorCode::kInternal,
          "no token can be chosen, since the logits are not finite. The weights may be damaged, or "
          "a key, a value or another activation may have left the range of float16. On a GPU, "
          "operands=\"bfloat16\" gives the other activations more range"};
}

}  // namespace

StepOutputs::StepOutputs(Scheduler& scheduler, Forest& forest, GovernorRunner& governors,
                         DraftVerifier& drafts, FeatureRecorder& features,
                         const FinalNorm& final_norm)
    : scheduler_(&scheduler),
      forest_(&forest),
      governors_(&governors),
      drafts_(&drafts),
      features_(&features),
      final_norm_(&final_norm) {}

void StepOutputs::request() {
  for (ScheduledRun* started : scheduler_->newly_started()) {
    if (SamplingRun* run = shared_state_of(started)->as_sampling())
      meter_.note_start(*run, seconds_now());
  }
  for (const OutputRow& output : scheduler_->outputs()) add_sample(output);
  own_samples_ = count_of(owners_);
  for (ScheduledRun* caught_up : scheduler_->caught_up()) {
    const std::shared_ptr<RunState>& run = shared_state_of(caught_up);
    if (run->ends_once_computed()) completing_.push_back(run);
  }
  drafts_->add_drafts(owners_);
  features_->add_taps();
  add_taps();
}

void StepOutputs::add_sample(const OutputRow& output) {
  Step& step = scheduler_->step();
  const int position = step.rows[output.row].position;
  const std::shared_ptr<RunState>& run = shared_state_of(output.run);
  SamplingRun* sampling = run->as_sampling();
  if (!sampling && !as_query(*run)->wants(position)) return;
  SampleOwner& owner = owners_.emplace_back(SampleOwner{.run = run});
  if (!sampling) {
    step.samples.push_back(as_query(*owner.run)->describe(position));
  } else if (sampling->draws_at(position)) {
    owner.drawing = sampling;
    step.samples.push_back(sampling->describe_draw());
  } else {
    step.samples.push_back(sampling->describe_prompt_score(position));
  }
  step.samples.back().row = output.row;
}

void StepOutputs::add_taps() {
  Step& step = scheduler_->step();
  for (int sample = 0; sample < count_of(owners_); ++sample) {
    SampleOwner& owner = owners_[sample];
    const int row = step.samples[sample].row;
    owner.first_tap = count_of(step.taps);
    if (owner.drawing) {
      GovernorRunner::add_taps(*owner.drawing, step, row);
    } else if (const QueryRun* query = as_query(*owner.run)) {
      query->add_taps(step, row);
    }
    owner.taps = count_of(step.taps) - owner.first_tap;
  }
}

std::span<std::vector<float>> StepOutputs::hidden_states(int sample, StepResult& result) const {
  const SampleOwner& owner = owners_[sample];
  for (int tap = owner.first_tap; tap < owner.first_tap + owner.taps; ++tap)
    final_norm_->apply(scheduler_->step().taps[tap].layer, result.taps[tap]);
  return std::span(result.taps).subspan(owner.first_tap, owner.taps);
}

void StepOutputs::deliver(StepResult& result) {
  features_->store_scheduled_rows(result);
  const double now = seconds_now();
  for (int sample = 0; sample < own_samples_; ++sample) {
    const SampleOwner& owner = owners_[sample];
    if (owner.run->ended) continue;
    if (!owner.drawing) {
      deliver_score(sample, result);
      continue;
    }
    if (deliver_tokens(sample, result)) drafts_->note_advanced(*owner.drawing);
    meter_.note_step(*owner.drawing, now);
  }
}

// Returns true if the sample gave no token, in which case its run has now failed.
bool StepOutputs::fail_without_token(int sample, const StepResult& result) {
  if (result.samples[sample].token != kNoToken) return false;
  const SampleOwner& owner = owners_[sample];
  forest_->fail_run(*owner.run, why_no_token(owner, scheduler_->step().samples[sample]));
  return true;
}

void StepOutputs::deliver_score(int sample, StepResult& result) {
  if (fail_without_token(sample, result)) return;
  RunState& run = *owners_[sample].run;
  if (SamplingRun* sampling = run.as_sampling()) {
    forest_->accept_scored(*sampling, result.samples[sample]);
  } else {
    as_query(run)->receive(result.samples[sample], hidden_states(sample, result));
  }
}

// Gives a run the token that it drew, and then one more for each draft that guessed right. Returns
// false if the run ended, if a governor turned a token down, or if the next token may not be a
// draft.
bool StepOutputs::deliver_tokens(int root, StepResult& result) {
  SamplingRun& run = *owners_[root].drawing;
  for (int sample = root; sample != kNoSample; sample = result.samples[sample].next) {
    if (sample != root) {
      drafts_->keep(sample, run);
      features_->store_draft_row(run.cursor, result, scheduler_->step().samples[sample].row);
    }
    if (fail_without_token(sample, result)) return false;
    SampleResult& drawn = result.samples[sample];
    drafts_->prepare_for_token(run);
    if (!governors_->offer(run, drawn, hidden_states(sample, result))) return false;
    drafts_->note_token(run, drawn.token);
    if (run.ended || !run.may_draft()) return false;
  }
  return true;
}

bool StepOutputs::end_completed_runs() {
  for (const auto& run : completing_) {
    if (!run->ended) forest_->complete(*run);
  }
  return !completing_.empty();
}

void StepOutputs::end_step() {
  owners_.clear();
  completing_.clear();
}

}  // namespace reasoning_core
