#include "draft/speculator.h"

#include <algorithm>
#include <limits>

#include "base/clock.h"
#include "base/hash.h"
#include "base/numeric.h"

namespace reasoning_core::draft {
namespace {

// The suffix drafter learns at most this many tokens from the end of a prompt, which takes a few
// milliseconds.
constexpr int kMostGivenTokens = 16384;
constexpr float kLeastProbability = 0.03F;

std::uint64_t path_hash_at(const DraftRun& run, int node) {
  if (node == 0) return run.path_hash;
  const DraftTree::Node& draft_node = run.tree.nodes[node];
  return hash_step(path_hash_at(run, draft_node.parent), draft_node.token());
}

// Removes the runs whose paths are equal to another's. Such runs share one row, and drafts for each
// of them would undo that saving.
void drop_identical_runs(std::vector<DraftRun*>& runs) {
  std::vector<std::pair<const Page*, int>> ends;
  for (const DraftRun* run : runs) {
    if (run->path.page->pins > 1) ends.emplace_back(run->path.page, run->path.length);
  }
  std::ranges::sort(ends);
  std::erase_if(runs, [&](const DraftRun* run) {
    return std::ranges::equal_range(ends,
                                    std::pair<const Page*, int>(run->path.page, run->path.length))
               .size() > 1;
  });
}

}  // namespace

Speculator::Speculator(Drafters drafters, int free_rows, const ModelCosts& costs)
    : suffix_(std::move(drafters.suffix)),
      features_(std::move(drafters.features)),
      model_(std::move(drafters.model)),
      clock_(drafters.clock ? std::move(drafters.clock) : seconds_now),
      policy_(free_rows, costs, model_ && !model_->is_head()) {}

Context Speculator::follow(DraftCursor& draft_cursor, const Scope& scope,
                           const std::string& cache_namespace, Cursor path) {
  if (model_)
    model_->follow(draft_cursor, RadixTree::path_tokens(path, draft_cursor.length),
                   cache_namespace);
  const int first_new =
      std::max(std::exchange(draft_cursor.length, path.length), path.length - kMostGivenTokens);
  const int first = std::max(0, first_new - Context::kTokens);
  const std::vector<Token> tokens = RadixTree::path_tokens(path, first);
  const int known = suffix_ ? first_new - first : count_of(tokens);
  Context context;
  for (const Token token : std::span(tokens).first(known)) context = context.then(token);
  return suffix_ ? suffix_->learn_given(scope, context, std::span(tokens).subspan(known)) : context;
}

void Speculator::propose(DraftRuns runs, int base, const ExecuteStep& execute) {
  runs_ = std::move(runs);
  std::erase_if(runs_, [](const auto& run) { return run->ended; });
  for (const auto& run : runs_) {
    if (run->path.length < run->longest) drafting_.push_back(run.get());
  }
  base_ = std::max(base, count_of(runs_));
  drop_identical_runs(drafting_);
  if (drafting_.empty()) return;
  min_probability_ =
      std::max(kLeastProbability, static_cast<float>(policy_.row_price(base_, 0)) / 2);
  for (DraftRun* run : drafting_) {
    run->tree.reset(run->context, run->longest - run->path.length);
    run->reached = 0;
  }
  grow_suffixes();
  if (!model_ || model_failed_) return;
  run_model_passes(model_->begin(runs_for_model()), execute);
  model_->end();
}

void Speculator::grow_suffixes() {
  if (!suffix_) return;
  for (DraftRun* run : drafting_)
    run->tree.grow(*suffix_, run->scope, DraftTree::kMostVerified, min_probability_);
}

// A draft model that is the only drafter is always used. Otherwise it gets every run if it pays,
// and at most one for a trial if it does not. A run is left out if catching up would cost too much.
std::vector<DraftRun*> Speculator::runs_for_model() {
  if (!suffix_) return drafting_;
  std::vector<DraftRun*> runs;
  if (policy_.model_pays(base_)) {
    on_trial_.reset();
    runs = drafting_;
  } else {
    try_model_on_one();
    if (on_trial_) runs.push_back(on_trial_.get());
  }
  std::erase_if(runs, [&](const DraftRun* run) {
    const int rows = model_->rows_behind(*run);
    return rows > 1 && !policy_.catching_up_pays(base_, rows, run->tree_tokens,
                                                 run->longest - run->path.length);
  });
  return runs;
}

void Speculator::try_model_on_one() {
  if (policy_.trial_goes_on() && std::ranges::count(drafting_, on_trial_.get()) > 0) return;
  on_trial_.reset();
  const DraftRun* shortest =
      std::ranges::min(drafting_, {}, [](const DraftRun* one) { return one->path.length; });
  if (policy_.start_trial(base_, model_->rows_behind(*shortest)))
    on_trial_ = *std::ranges::find(runs_, shortest, &std::shared_ptr<DraftRun>::get);
}

// Taps cost most in a large batch, so they are skipped if no head could pay in such a batch.
bool Speculator::wants_features(int runs) const {
  if (!features_ || model_failed_) return false;
  return !model_ || !suffix_ || on_trial_ || policy_.any_model_could_pay(std::max(1, runs));
}

void Speculator::run_model_passes(std::span<DraftRun* const> runs, const ExecuteStep& execute) {
  for (int pass = 0; pass < DraftTree::kMostVerified && !runs.empty(); ++pass) {
    const double gain = list_queries(runs, pass == 0);
    if (queries_.empty()) return;
    if (pass > 0 && gain <= policy_.pass_price(base_, count_of(queries_))) return;
    const double start = now();
    const int rows = model_->run_pass(queries_, execute);
    if (rows == 0) return;
    policy_.record_pass(rows, now() - start, on_trial_ != nullptr);
    for (const DraftModel::NodeQuery& query : queries_) {
      if (query.computed && !query.run->ended) apply_result(query);
    }
    grow_suffixes();
  }
}

double Speculator::list_queries(std::span<DraftRun* const> runs, bool first_pass) {
  const int drafts = rank_all(drafting_, base_, std::numeric_limits<int>::max());
  const double row_price = policy_.row_price(base_, std::max(0, drafts - 1));
  const int count = count_of(runs);
  const double least =
      row_price + policy_.pass_price(base_, count + 3) - policy_.pass_price(base_, count + 2);
  queries_.clear();
  double gain = 0;
  // This says for each node whether the model has its KV, or will compute it in this pass.
  std::vector<char> known;
  for (DraftRun* run : runs) {
    if (run->ended || (!first_pass && !run->model_rows.has(0))) continue;
    const DraftTree& tree = run->tree;
    known.assign(tree.nodes.size(), 0);
    for (int node = 0; node < count_of(tree.nodes); ++node) {
      const DraftTree::Node& draft_node = tree.nodes[node];
      known[node] = run->model_rows.has(node) ? 1 : 0;
      const double worth = draft_node.probability * policy_.accuracy();
      if (known[node] != 0 ||
          (node > 0 && (known[draft_node.parent] == 0 || worth < least || !tree.may_grow(node))))
        continue;
      queries_.push_back({run, node});
      if (!model_->is_head()) known[node] = 1;
      // Predicting a child that the suffix drafter has already found gains nothing. A head
      // is the exception, since it can reach deeper nodes only through this pass.
      float found = 0;
      for (const DraftTree::Node& child : std::span(tree.nodes).subspan(node + 1)) {
        if (child.parent == node && !model_->is_head())
          found = std::max(found, child.conditional_probability);
      }
      gain += (1 - found) * (worth - row_price);
    }
  }
  return gain;
}

void Speculator::apply_result(const DraftModel::NodeQuery& query) {
  if (query.top_tokens.empty()) {
    policy_.record_model_prediction(false, false);
    return;
  }
  DraftRun& run = *query.run;
  DraftTree::Node& node = run.tree.nodes[query.node];
  const Candidates suffix = suffix_ ? suffix_->guess(run.scope, node.context) : Candidates();
  const CandidateMixer::Draw draw{
      run.options.get(), hash_step(run.noise_seed, path_hash_at(run, query.node)), node.depth};
  node.asked_suffix = true;
  node.prediction = count_of(predictions_);
  predictions_.push_back({mixer_.mix(query.top_tokens, draw, suffix), suffix.best_token()});
  run.tree.set_children(query.node, predictions_.back().candidates.items(), min_probability_);
}

int Speculator::rank_all(std::span<DraftRun* const> runs, int base, int most_rows) {
  ranked_nodes_.clear();
  for (DraftRun* run : runs) {
    run->tree.rank(DraftTree::kMostVerified, min_probability_, ranked_);
    for (const int node : ranked_) ranked_nodes_.push_back(&run->tree.nodes[node]);
  }
  std::ranges::sort(ranked_nodes_, {}, [](const DraftTree::Node* node) {
    return std::pair(-node->probability, node->depth);
  });
  probabilities_.clear();
  for (const DraftTree::Node* node :
       std::span(ranked_nodes_).first(std::clamp(most_rows, 0, count_of(ranked_nodes_))))
    probabilities_.push_back(node->probability);
  return policy_.rows_worth_it(base, probabilities_);
}

void Speculator::choose(std::span<DraftRun* const> runs, int base, int most_rows) {
  const int count = rank_all(runs, base, most_rows);
  for (DraftTree::Node* node : std::span(ranked_nodes_).first(count)) node->chosen = true;
}

void Speculator::accept(DraftRun& run, Token token) {
  if (suffix_)
    policy_.record_suffix_prediction(suffix_->learn_output(run.scope, run.context, token));
  run.context = run.context.then(token);
  if (model_) model_->follow(run.draft_cursor, {&token, 1}, {});
  ++run.draft_cursor.length;
  if (run.reached == DraftTree::kNoNode) return;
  if (const int index = run.tree.nodes[run.reached].prediction; index >= 0) {
    const Prediction& prediction = predictions_[index];
    mixer_.learn(prediction.candidates, token);
    policy_.record_model_prediction(prediction.candidates.best_token() == token,
                                    prediction.suffix_best == token);
  }
  run.reached = run.tree.child(run.reached, token);
  if (model_ && run.reached != DraftTree::kNoNode) model_->keep(run);
}

void Speculator::record_step(int base, int drafts, int accepted, double seconds) {
  const auto predicted = [](const DraftRun* run) {
    return run->tree.nodes.front().prediction >= 0;
  };
  const bool with_model = base == count_of(drafting_) && std::ranges::all_of(drafting_, predicted);
  policy_.record_step(base, drafts, accepted, seconds, with_model);
}

void Speculator::end_step() {
  for (const auto& run : runs_) {
    if (run->ended) policy_.record_run(run->path.length - run->first_length);
  }
  for (DraftRun* run : drafting_) {
    if (!run->model_rows.has(0)) run->model_caught_up = false;
    run->tree.clear();
    run->reached = DraftTree::kNoNode;
    run->model_rows.end();
  }
  drafting_.clear();
  runs_.clear();
  predictions_.clear();
}

int Speculator::slots_held() const {
  int slots = 0;
  for (const DraftRun* run : drafting_) slots += run->model_rows.slots_held();
  return slots;
}

void Speculator::forget() {
  if (suffix_) suffix_->forget_outputs();
  if (model_) model_->cache().clear_cached();
}

void Speculator::drop_computed() {
  if (features_) features_->clear();
  if (model_) model_->cache().drop_all_kv();
}

void Speculator::give_up_model() {
  end_step();
  if (!model_) return;
  model_failed_ = true;
  model_->end();
  model_->cache().drop_all_kv();
}

void Speculator::abandon() {
  if (model_) model_->backend().abandon();
}

void Speculator::close() {
  suffix_.reset();
  features_.reset();
  if (model_) model_->close();
}

}  // namespace reasoning_core::draft
