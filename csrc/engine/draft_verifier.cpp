#include "engine/draft_verifier.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "base/numeric.h"

namespace reasoning_core {

DraftVerifier::DraftVerifier(RadixTree& cache, Scheduler& scheduler, Forest& forest,
                             draft::Speculator& speculator, int most_rows)
    : cache_(&cache),
      scheduler_(&scheduler),
      forest_(&forest),
      speculator_(&speculator),
      most_rows_(most_rows) {}

void DraftVerifier::propose(const draft::ExecuteStep& execute) {
  const int base = scheduler_->is_prefilling() ? base_rows_ : 0;
  speculator_->propose(std::exchange(advanced_, {}), base, execute);
}

void DraftVerifier::add_drafts(std::vector<SampleOwner>& owners) {
  base_rows_ = count_of(scheduler_->step().rows);
  first_draft_ = count_of(owners);
  if (base_rows_ == 0 || !speculator_->has_drafter()) return;
  const auto drafting = [&](int sample) {
    return owners[sample].drawing ? owners[sample].drawing->drafting.get() : nullptr;
  };
  std::vector<draft::DraftRun*> runs;
  for (int root = 0; root < first_draft_; ++root) {
    if (draft::DraftRun* run = drafting(root)) runs.push_back(run);
  }
  speculator_->choose(runs, base_rows_, most_rows_ - base_rows_);
  for (int root = 0; root < first_draft_; ++root) {
    const draft::DraftRun* run = drafting(root);
    if (run && std::ranges::any_of(run->tree.nodes, &draft::DraftTree::Node::chosen))
      add_tree(root, owners);
  }
}

// The likeliest guesses go first, and so get the places in the path's own page.
void DraftVerifier::add_tree(int root, std::vector<SampleOwner>& owners) {
  const SampleOwner owner = owners[root];
  const SamplingRun& run = *owner.drawing;
  const draft::DraftTree& tree = run.drafting->tree;
  Step& step = scheduler_->step();
  TentativeRows& rows = trees_.emplace_back();
  rows.begin(*cache_, run.cursor);
  std::vector<int> samples(tree.nodes.size(), root);  // [node]
  std::vector<int> ranked;
  tree.rank(draft::DraftTree::kMostVerified, 0, ranked);
  for (const int node : ranked) {
    const draft::DraftTree::Node& guess = tree.nodes[node];
    if (!guess.chosen || !rows.has(guess.parent)) continue;
    const int row = rows.add(scheduler_->builder(), node, guess.parent, guess.token());
    if (row == TentativeRows::kNoRow) continue;
    // The drafters hash the path too, but no token may depend on anything of theirs.
    const int parent = samples[guess.parent];
    const std::uint64_t path_hash = hash_step(
        parent == root ? run.trace->path_hash : draft_of(parent).path_hash, guess.token());
    samples[node] = count_of(owners);
    owners.push_back(owner);
    drafts_.push_back({.rows = &rows, .node = node, .path_hash = path_hash});
    step.samples.push_back(describe(run, parent, guess, path_hash));
    step.samples.back().row = row;
    ++proposed_;
  }
}

Sample DraftVerifier::describe(const SamplingRun& run, int parent,
                               const draft::DraftTree::Node& guess, std::uint64_t path_hash) {
  Sample sample = scheduler_->step().samples[parent];
  sample.parent = parent;
  sample.noise_key = hash_step(run.noise_seed, path_hash);
  sample.allowed = run.rules->allowed(count_of(run.trace->tokens) + guess.depth);
  if (!run.counts) return sample;
  // The penalties have to count the guessed token too.
  auto& counts = token_counts_.emplace_back(sample.seen.begin(), sample.seen.end());
  auto seen = std::ranges::find(counts, guess.token(), &TokenCount::token);
  if (seen == counts.end()) seen = counts.insert(seen, {.token = guess.token(), .after_prompt = 0});
  ++seen->after_prompt;
  sample.seen = counts;
  return sample;
}

void DraftVerifier::keep(int sample, SamplingRun& run) {
  ++accepted_;
  ++accepted_in_step_;
  ++run.next_output;
  const Draft& draft = draft_of(sample);
  if (draft.rows->keep(draft.node, run.cursor)) ++kept_;
}

// A run gets its DraftRun at its first token. Its parent keeps the draft cursor too, so that the
// drafters need not read the path again for the parent's other children.
void DraftVerifier::prepare_for_token(SamplingRun& run) {
  if (run.drafting || run.most_tokens <= 1 || !speculator_->has_drafter()) return;
  NodeState& parent = *run.parent;
  const TreeState& tree = *parent.tree;
  const NodeState* known = &parent;
  while (known->draft_cursor.length == 0 && !known->is_origin()) known = known->parent;
  if (known != &parent) parent.draft_cursor = forest_->fork(known->draft_cursor);

  auto drafting = std::make_shared<draft::DraftRun>();
  drafting->scope = {tree.number, RadixTree::path_hash(tree.nodes.front().tip.cursor)};
  drafting->options = {run.rules, &run.rules->options().sampling};
  drafting->noise_seed = run.noise_seed;
  drafting->first_length = run.cursor.length;
  drafting->longest = run.cursor.length + run.most_tokens - 1;
  drafting->context =
      speculator_->follow(parent.draft_cursor, drafting->scope, tree.cache_namespace, run.cursor);
  drafting->draft_cursor = forest_->fork(parent.draft_cursor);
  run.drafting = std::move(drafting);
}

void DraftVerifier::note_token(SamplingRun& run, Token token) {
  if (!run.drafting) return;
  run.drafting->path = run.cursor;
  run.drafting->tree_tokens = run.parent->tree->tokens_generated;
  run.drafting->path_hash = run.trace->path_hash;
  speculator_->accept(*run.drafting, token);
}

void DraftVerifier::note_advanced(const SamplingRun& run) {
  if (run.drafting) advanced_.push_back(run.drafting);
}

void DraftVerifier::record_step(double seconds) {
  if (base_rows_ == 0 || !speculator_->has_drafter()) return;
  speculator_->record_step(base_rows_, count_of(drafts_), accepted_in_step_, seconds);
}

void DraftVerifier::end_step() {
  slots_wanted_ = 0;
  for (TentativeRows& rows : trees_) {
    slots_wanted_ += rows.slots_wanted();
    rows.end();
  }
  trees_.clear();
  drafts_.clear();
  token_counts_.clear();
  accepted_in_step_ = 0;
  speculator_->end_step();
}

int DraftVerifier::slots_held() const {
  int slots = 0;
  for (const TentativeRows& rows : trees_) slots += rows.slots_held();
  return slots;
}

void DraftVerifier::report(Stats& stats) const {
  stats.tokens_computed += kept_;
  stats.draft_tokens_proposed = proposed_;
  stats.draft_tokens_accepted = accepted_;
  if (const RadixTree* cache = speculator_->model_cache())
    stats.draft_pages_live = cache->pool().live();
}

}  // namespace reasoning_core
