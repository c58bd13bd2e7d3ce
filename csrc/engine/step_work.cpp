#include "engine/step_work.h"

#include <algorithm>

#include "base/clock.h"
#include "base/hash.h"
#include "base/numeric.h"

namespace reasoning_core {
namespace {

std::unique_ptr<TokenCounts> count_path(const Job& job) {
  auto counts = std::make_unique<TokenCounts>();
  int position = 0;
  for (const Token token : RadixTree::path_tokens(job.cursor)) {
    counts->add(token, position++ >= job.parent->prompt_length);
  }
  return counts;
}

Sample describe_draw(Job& job) {
  if (job.probe) return Governing::describe_probe(job);
  const RunRules& rules = *job.rules;
  if (rules.has_penalties() && !job.counts) job.counts = count_path(job);
  Sample sample;
  sample.options = &rules.options().sampling;
  sample.noise_key = hash_step(job.noise_seed, job.trace->path_hash);
  if (job.counts) sample.seen = job.counts->counts();
  sample.allowed = rules.allowed(count_of(job.trace->tokens));
  sample.entropy = rules.options().signals;
  sample.top_logprobs =
      std::max(rules.options().top_logprobs, sample.entropy ? kConfidenceTokens : 0);
  if (const Thought& thought = job.trace->thought; thought.owes_tokens()) {
    sample.forced = thought.owed_token();
  } else if (job.is_constrained_now()) {
    job.answer_mask = job.answer->allowed(*job.trace);
    sample.allowed = job.answer_mask;
  } else if (job.trace->must_answer()) {
    job.answer_mask = rules.allowed_in_answer(*job.trace);
    sample.allowed = job.answer_mask;
  }
  return sample;
}

Sample describe_query(const Job& job, int position) {
  Sample sample;
  sample.forced = job.targets[position + 1 - job.parent->trace->path_length];
  sample.all_logprobs = job.kind == JobKind::kNextLogprobs;
  return sample;
}

Sample describe_prompt(const Job& job, int position) {
  Sample sample;
  sample.forced = job.parent->trace->tokens[position + 1];
  sample.top_logprobs = job.rules->options().prompt_logprobs.value_or(0);
  return sample;
}

// Drafts are sampled with the rules' own masks, and with nothing forced.
bool may_draft(const Job& job) {
  return !job.trace->thought.owes_tokens() && !job.trace->must_answer() &&
         !job.is_constrained_now();
}

// Why a sample gave no token.
Error failure_of(const Job& job, const Sample& sample) {
  if (sample.options && job.rules && job.rules->bans_all(sample.allowed)) {
    return {ErrorCode::kArgument,
            "no token can be chosen: logit_bias, min_tokens and any schema or grammar together "
            "rule out every one"};
  }
  return {ErrorCode::kInternal,
          "no token can be chosen, since the logits are not finite. The weights may be damaged, or "
          "a key, a value or another activation may have left the range of float16"};
}

}  // namespace

StepWork::StepWork(RadixTree& cache, RemoteTier& remote, Scheduler& scheduler, Forest& forest,
                   Governing& governing, draft::Speculator& speculator, const FinalNorm& final_norm,
                   int most_rows)
    : cache_(&cache),
      remote_(&remote),
      scheduler_(&scheduler),
      forest_(&forest),
      governing_(&governing),
      speculator_(&speculator),
      final_norm_(&final_norm),
      most_rows_(most_rows) {}

void StepWork::draft(const draft::ExecuteStep& execute) {
  const int base = scheduler_->is_prefilling() ? base_rows_ : 0;
  speculator_->propose(std::exchange(advanced_, {}), base, execute);
}

void StepWork::describe() {
  for (ScheduledRun* run : scheduler_->newly_started())
    meter_.note_start(*job_of(run), seconds_now());
  Step& step = scheduler_->step();
  for (const auto [run, row] : scheduler_->outputs()) {
    Sampled& sampled = sampled_.emplace_back(Sampled{job_of(run)});
    Job& job = *sampled.job;
    const int position = step.rows[row].position;
    sampled.draws = job.kind == JobKind::kSample && position + 1 >= job.parent->trace->path_length;
    if (job.kind != JobKind::kSample) {
      step.samples.push_back(describe_query(job, position));
    } else {
      step.samples.push_back(sampled.draws ? describe_draw(job) : describe_prompt(job, position));
    }
    step.samples.back().row = row;
    path_hashes_.push_back(job.trace->path_hash);
  }
  for (ScheduledRun* run : scheduler_->caught_up()) {
    const auto& job = job_of(run);
    if (job->kind == JobKind::kPublish) {
      const std::optional<int> tokens = remote_->published(job->cursor, job->offered_since);
      if (!tokens) continue;
      job->values = {static_cast<float>(*tokens)};
    }
    if (job->kind != JobKind::kSample) completing_.push_back(job);
  }
  base_rows_ = count_of(step.rows);
  if (base_rows_ > 0 && speculator_->has_drafter()) add_drafts();
  add_taps();
}

void StepWork::add_taps() {
  Step& step = scheduler_->step();
  if (speculator_->wants_features(count_of(scheduler_->caught_up()))) {
    speculator_->features()->add_taps(step);
    for (const Cursor path : scheduler_->builder().row_paths())
      feature_keys_.push_back(RadixTree::path_hash(path));
  }
  for (std::size_t sample = 0; sample < sampled_.size(); ++sample) {
    Sampled& sampled = sampled_[sample];
    const Job& job = *sampled.job;
    const int row = step.samples[sample].row;
    sampled.first_tap = count_of(step.taps);
    if (job.kind == JobKind::kHidden) step.taps.push_back({row, job.layer});
    if (sampled.draws && !job.probe) Governing::add_taps(job, step, row);
    sampled.taps = count_of(step.taps) - sampled.first_tap;
  }
}

std::span<std::vector<float>> StepWork::hidden_states(const Sampled& sampled,
                                                      StepResult& result) const {
  for (int tap = sampled.first_tap; tap < sampled.first_tap + sampled.taps; ++tap)
    final_norm_->apply(scheduler_->step().taps[tap].layer, result.taps[tap]);
  return std::span(result.taps).subspan(sampled.first_tap, sampled.taps);
}

void StepWork::add_drafts() {
  const int roots = count_of(sampled_);
  std::vector<draft::DraftRun*> branches;
  for (const Sampled& sampled : sampled_) {
    if (sampled.job->branch) branches.push_back(sampled.job->branch.get());
  }
  speculator_->choose(branches, base_rows_, most_rows_ - base_rows_);
  for (int root = 0; root < roots; ++root) {
    const auto& branch = sampled_[root].job->branch;
    if (branch && std::ranges::any_of(branch->tree.nodes, &draft::DraftTree::Node::chosen))
      add_tree(root);
  }
}

// The likeliest go first, and so get the place in the path's own page.
void StepWork::add_tree(int root) {
  const std::shared_ptr<Job> job = sampled_[root].job;
  const draft::DraftTree& tree = job->branch->tree;
  Step& step = scheduler_->step();
  TentativeRows& rows = trees_.emplace_back();
  rows.begin(*cache_, job->cursor);
  std::vector<int> samples(tree.nodes.size(), root);  // [node]
  std::vector<int> ranked;
  tree.rank(draft::DraftTree::kMostVerified, 0, ranked);
  for (const int node : ranked) {
    const draft::DraftTree::Node& guess = tree.nodes[node];
    if (!guess.chosen || !rows.has(guess.parent)) continue;
    const int row = rows.add(scheduler_->builder(), node, guess.parent, guess.token());
    if (row == TentativeRows::kNoRow) continue;
    samples[node] = count_of(sampled_);
    sampled_.push_back({job, true, &rows, node});
    step.samples.push_back(describe_draft(*job, samples[guess.parent], guess.token(), guess.depth));
    step.samples.back().row = row;
    ++proposed_;
  }
}

// The drafters hash the path too, but no token may rest on anything of theirs.
Sample StepWork::describe_draft(const Job& job, int parent, Token token, int depth) {
  Sample sample = scheduler_->step().samples[parent];
  sample.parent = parent;
  path_hashes_.push_back(hash_step(path_hashes_[parent], token));
  sample.noise_key = hash_step(job.noise_seed, path_hashes_.back());
  sample.allowed = job.rules->allowed(count_of(job.trace->tokens) + depth);
  if (!job.counts) return sample;
  auto& counts = draft_counts_.emplace_back(sample.seen.begin(), sample.seen.end());
  const auto known = std::ranges::find(counts, token, &TokenCount::token);
  ++(known == counts.end() ? counts.emplace_back(TokenCount{token, 0}) : *known).after_prompt;
  sample.seen = counts;
  return sample;
}

void StepWork::commit(StepResult& result, double seconds) {
  for (int row = 0; row < count_of(feature_keys_); ++row)
    speculator_->features()->store(feature_keys_[row], result, row);
  const std::int64_t accepted_before = accepted_;
  const double now = seconds_now();
  for (int sample = 0; sample < count_of(sampled_) && !sampled_[sample].rows; ++sample) {
    Job& job = *sampled_[sample].job;
    if (job.ended) continue;
    const bool advanced = commit_path(sample, result);
    if (sampled_[sample].draws) meter_.note_step(job, now);
    if (advanced && job.branch && may_draft(job)) advanced_.push_back(job.branch);
  }
  if (base_rows_ == 0 || !speculator_->has_drafter()) return;
  speculator_->record_step(base_rows_, count_of(scheduler_->step().rows) - base_rows_,
                           static_cast<int>(accepted_ - accepted_before), seconds);
}

// A sample, and then the drafts that guessed right, for as long as the run goes on. False if a
// governor turned one down, or the next token is one that cannot be drafted.
bool StepWork::commit_path(int sample, StepResult& result) {
  Job& job = *sampled_[sample].job;
  for (; sample != kNoSample && !job.ended; sample = result.samples[sample].next) {
    if (const Sampled& draft = sampled_[sample]; draft.rows) {
      ++accepted_;
      ++job.next_output;
      if (draft.rows->keep(draft.node, job.cursor)) ++kept_;
      if (!feature_keys_.empty())
        speculator_->features()->store(RadixTree::path_hash(job.cursor), result,
                                       scheduler_->step().samples[sample].row);
    }
    SampleResult& drawn = result.samples[sample];
    const auto hidden = hidden_states(sampled_[sample], result);
    if (drawn.token == kNoToken) {
      forest_->fail_job(job, failure_of(job, scheduler_->step().samples[sample]));
    } else if (sampled_[sample].draws) {
      if (!give_token(job, drawn, hidden) || !may_draft(job)) return false;
    } else if (job.kind == JobKind::kSample) {
      forest_->accept_scored(job, drawn);
    } else if (job.kind == JobKind::kScore) {
      job.values.push_back(drawn.logprob);
    } else {
      job.values = std::move(job.kind == JobKind::kHidden ? hidden.front() : drawn.all_logprobs);
    }
  }
  return true;
}

bool StepWork::give_token(Job& job, SampleResult& drawn,
                          std::span<const std::vector<float>> hidden) {
  const bool goes_on = job.most_tokens > 1;
  if (!job.branch && goes_on && speculator_->has_drafter()) start_branch(job);
  if (!governing_->offer(job, drawn, hidden)) return false;
  if (!job.branch) return true;
  job.branch->path = job.cursor;
  job.branch->tree_tokens = job.parent->tree->tokens_generated;
  job.branch->path_hash = job.trace->path_hash;
  speculator_->accept(*job.branch, drawn.token);
  return true;
}

// The parent keeps the draft_cursor too, so its other children need not read the path again.
void StepWork::start_branch(Job& job) {
  NodeState& parent = *job.parent;
  const TreeState& tree = *parent.tree;
  const NodeState* known = &parent;
  while (known->draft_cursor.length == 0 && !known->is_origin()) known = known->parent;
  if (known != &parent) parent.draft_cursor = forest_->fork(known->draft_cursor);

  auto branch = std::make_shared<draft::DraftRun>();
  branch->scope = {tree.number, RadixTree::path_hash(tree.nodes.front().tip.cursor)};
  branch->options = {job.rules, &job.rules->options().sampling};
  branch->noise_seed = job.noise_seed;
  branch->first_length = job.cursor.length;
  branch->longest = job.cursor.length + job.most_tokens - 1;
  branch->context =
      speculator_->follow(parent.draft_cursor, branch->scope, tree.cache_namespace, job.cursor);
  branch->draft_cursor = forest_->fork(parent.draft_cursor);
  job.branch = std::move(branch);
}

bool StepWork::complete() {
  for (const auto& job : completing_) {
    if (!job->ended) forest_->complete(*job);
  }
  return !completing_.empty();
}

void StepWork::end() {
  slots_wanted_ = 0;
  for (TentativeRows& rows : trees_) {
    slots_wanted_ += rows.slots_wanted();
    rows.end();
  }
  trees_.clear();
  sampled_.clear();
  completing_.clear();
  path_hashes_.clear();
  feature_keys_.clear();
  draft_counts_.clear();
  speculator_->end_step();
}

int StepWork::slots_held() const {
  int slots = 0;
  for (const TentativeRows& rows : trees_) slots += rows.slots_held();
  return slots;
}

void StepWork::report(Stats& stats) const {
  stats.tokens_computed += kept_;
  stats.draft_tokens_proposed = proposed_;
  stats.draft_tokens_accepted = accepted_;
  if (const RadixTree* cache = speculator_->model_cache())
    stats.draft_pages_live = cache->pool().live();
}

}  // namespace reasoning_core
