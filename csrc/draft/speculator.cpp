#include "draft/speculator.h"

#include <algorithm>
#include <limits>

#include "base/clock.h"
#include "base/hash.h"
#include "base/numeric.h"

namespace reasoning_core::draft {
namespace {

// Of a longer prompt, the suffix drafter learns only the end. It takes a few milliseconds.
constexpr int kMostGivenTokens = 16384;
constexpr float kLeastChance = 0.03F;

std::uint64_t path_hash_at(const DraftRun& run, int node) {
  if (node == 0) return run.path_hash;
  const DraftTree::Node& guess = run.tree.nodes[node];
  return hash_step(path_hash_at(run, guess.parent), guess.token());
}

// Runs that are equal so far share one row, which a draft for each would undo.
void drop_twins(std::vector<DraftRun*>& runs) {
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

Speculator::Speculator(Drafters drafters, int free_rows)
    : suffix_(std::move(drafters.suffix)),
      features_(std::move(drafters.features)),
      model_(std::move(drafters.model)),
      clock_(drafters.clock ? std::move(drafters.clock) : seconds_now),
      policy_(free_rows, model_ && !model_->is_eagle()) {}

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
    if (run->path.length < run->longest) open_.push_back(run.get());
  }
  base_ = std::max(base, count_of(runs_));
  drop_twins(open_);
  if (open_.empty()) return;
  floor_ = std::max(kLeastChance, static_cast<float>(policy_.row_price(base_, 0)) / 2);
  for (DraftRun* run : open_) {
    run->tree.reset(run->context, run->longest - run->path.length);
    run->reached = 0;
  }
  grow_suffixes();
  if (!model_ || model_failed_) return;
  consult_model(model_->begin(runs_for_model()), execute);
  model_->end();
}

void Speculator::grow_suffixes() {
  if (!suffix_) return;
  for (DraftRun* run : open_)
    run->tree.grow(*suffix_, run->scope, DraftTree::kMostVerified, floor_);
}

// Those that repay it, or else perhaps one for a trial. The only drafter is always used.
std::vector<DraftRun*> Speculator::runs_for_model() {
  if (!suffix_) return open_;
  std::vector<DraftRun*> runs;
  if (policy_.model_pays(base_)) {
    on_trial_.reset();
    runs = open_;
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
  if (policy_.trial_goes_on() && std::ranges::count(open_, on_trial_.get()) > 0) return;
  on_trial_.reset();
  const DraftRun* shortest =
      std::ranges::min(open_, {}, [](const DraftRun* one) { return one->path.length; });
  if (policy_.start_trial(base_, model_->rows_behind(*shortest)))
    on_trial_ = *std::ranges::find(runs_, shortest, &std::shared_ptr<DraftRun>::get);
}

// Taps cost most in a batch too large for any head to pay in.
bool Speculator::wants_features(int runs) const {
  if (!features_ || model_failed_) return false;
  return !model_ || !suffix_ || on_trial_ || policy_.any_model_could_pay(std::max(1, runs));
}

void Speculator::consult_model(std::span<DraftRun* const> runs, const ExecuteStep& execute) {
  for (int pass = 0; pass < DraftTree::kMostVerified && !runs.empty(); ++pass) {
    const double gain = list_questions(runs, pass == 0);
    if (questions_.empty()) return;
    if (pass > 0 && gain <= policy_.pass_price(base_, count_of(questions_))) return;
    const double start = now();
    const int rows = model_->ask(questions_, execute);
    if (rows == 0) return;
    policy_.record_pass(rows, now() - start, on_trial_ != nullptr);
    for (const DraftModel::Question& question : questions_) {
      if (question.asked && !question.run->ended) take_answer(question);
    }
    grow_suffixes();
  }
}

// The nodes whose children are likely enough to repay their rows. Gives the tokens to be gained.
double Speculator::list_questions(std::span<DraftRun* const> runs, bool first_pass) {
  const int drafts = rank_all(open_, base_, std::numeric_limits<int>::max());
  const double row_price = policy_.row_price(base_, std::max(0, drafts - 1));
  const int count = count_of(runs);
  const double least =
      row_price + policy_.pass_price(base_, count + 3) - policy_.pass_price(base_, count + 2);
  questions_.clear();
  double gain = 0;
  std::vector<char> known;  // [node]: the model has its KV, or gets it in this pass.
  for (DraftRun* run : runs) {
    if (run->ended || (!first_pass && !run->model_rows.has(0))) continue;
    const DraftTree& tree = run->tree;
    known.assign(tree.nodes.size(), 0);
    for (int node = 0; node < count_of(tree.nodes); ++node) {
      const DraftTree::Node& guess = tree.nodes[node];
      known[node] = run->model_rows.has(node) ? 1 : 0;
      const double worth = guess.chance * policy_.accuracy();
      if (known[node] != 0 ||
          (node > 0 && (known[guess.parent] == 0 || worth < least || !tree.may_grow(node))))
        continue;
      questions_.push_back({run, node});
      if (!model_->is_eagle()) known[node] = 1;
      // A child that the suffix drafter has found is no gain, unless it is the way to further ones.
      float found = 0;
      for (const DraftTree::Node& child : std::span(tree.nodes).subspan(node + 1)) {
        if (child.parent == node && !model_->is_eagle()) found = std::max(found, child.odds);
      }
      gain += (1 - found) * (worth - row_price);
    }
  }
  return gain;
}

void Speculator::take_answer(const DraftModel::Question& question) {
  if (question.answer.empty()) {
    policy_.record_guesses(false, false);
    return;
  }
  DraftRun& run = *question.run;
  DraftTree::Node& node = run.tree.nodes[question.node];
  const Candidates suffix = suffix_ ? suffix_->guess(run.scope, node.context) : Candidates();
  const CandidateMixer::Draw draw{
      run.options.get(), hash_step(run.noise_seed, path_hash_at(run, question.node)), node.depth};
  node.asked_suffix = true;
  node.candidates = count_of(opinions_);
  opinions_.push_back({mixer_.rate(question.answer, draw, suffix), suffix.best_token()});
  run.tree.set_children(question.node, opinions_.back().candidates.guesses(), floor_);
}

// Leaves the likeliest guesses in best_, and gives how many of them are worth verifying.
int Speculator::rank_all(std::span<DraftRun* const> runs, int base, int most_rows) {
  best_.clear();
  for (DraftRun* run : runs) {
    run->tree.rank(DraftTree::kMostVerified, floor_, ranked_);
    for (const int node : ranked_) best_.push_back(&run->tree.nodes[node]);
  }
  std::ranges::sort(
      best_, {}, [](const DraftTree::Node* node) { return std::pair(-node->chance, node->depth); });
  chances_.clear();
  for (const DraftTree::Node* node :
       std::span(best_).first(std::clamp(most_rows, 0, count_of(best_))))
    chances_.push_back(node->chance);
  return policy_.rows_worth_it(base, chances_);
}

void Speculator::choose(std::span<DraftRun* const> runs, int base, int most_rows) {
  const int count = rank_all(runs, base, most_rows);
  for (DraftTree::Node* node : std::span(best_).first(count)) node->chosen = true;
}

void Speculator::accept(DraftRun& run, Token token) {
  if (suffix_) policy_.record_guess(suffix_->learn_output(run.scope, run.context, token));
  run.context = run.context.then(token);
  if (model_) model_->follow(run.draft_cursor, {&token, 1}, {});
  ++run.draft_cursor.length;
  if (run.reached == DraftTree::kNoNode) return;
  if (const int index = run.tree.nodes[run.reached].candidates; index >= 0) {
    const Opinion& opinion = opinions_[index];
    mixer_.learn(opinion.candidates, token);
    policy_.record_guesses(opinion.candidates.best_token() == token, opinion.suffix_best == token);
  }
  run.reached = run.tree.child(run.reached, token);
  if (model_ && run.reached != DraftTree::kNoNode) model_->keep(run);
}

void Speculator::record_step(int base, int drafts, int accepted, double seconds) {
  const auto answered = [](const DraftRun* run) { return run->tree.nodes.front().candidates >= 0; };
  const bool with_model = base == count_of(open_) && std::ranges::all_of(open_, answered);
  policy_.record_step(base, drafts, accepted, seconds, with_model);
}

void Speculator::end_step() {
  for (const auto& run : runs_) {
    if (run->ended) policy_.record_run(run->path.length - run->first_length);
  }
  for (DraftRun* run : open_) {
    if (!run->model_rows.has(0)) run->model_is_level = false;
    run->tree.clear();
    run->reached = DraftTree::kNoNode;
    run->model_rows.end();
  }
  open_.clear();
  runs_.clear();
  opinions_.clear();
}

int Speculator::slots_held() const {
  int slots = 0;
  for (const DraftRun* run : open_) slots += run->model_rows.slots_held();
  return slots;
}

void Speculator::forget() {
  if (suffix_) suffix_->forget_outputs();
  if (model_) model_->cache().clear_cached();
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
