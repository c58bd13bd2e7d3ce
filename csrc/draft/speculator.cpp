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

std::uint64_t path_hash_at(const Branch& branch, int node) {
  if (node == 0) return branch.path_hash;
  const DraftTree::Node& guess = branch.tree.nodes[node];
  return hash_step(path_hash_at(branch, guess.parent), guess.token());
}

// Runs that are equal so far share one row, which a draft for each would undo.
void drop_twins(std::vector<Branch*>& branches) {
  std::vector<std::pair<const Page*, int>> ends;
  for (const Branch* branch : branches) {
    if (branch->path.page->pins > 1) ends.emplace_back(branch->path.page, branch->path.length);
  }
  std::ranges::sort(ends);
  std::erase_if(branches, [&](const Branch* branch) {
    return std::ranges::equal_range(
               ends, std::pair<const Page*, int>(branch->path.page, branch->path.length))
               .size() > 1;
  });
}

}  // namespace

Speculator::Speculator(Drafters drafters, int free_rows)
    : suffix_(std::move(drafters.suffix)),
      features_(std::move(drafters.features)),
      model_(std::move(drafters.model)),
      clock_(drafters.clock ? std::move(drafters.clock) : seconds_now),
      economy_(free_rows, model_ && !model_->is_eagle()) {}

Context Speculator::follow(Footing& footing, const Scope& scope, const std::string& cache_namespace,
                           Cursor path) {
  if (model_)
    model_->follow(footing, RadixTree::path_tokens(path, footing.length), cache_namespace);
  const int first_new =
      std::max(std::exchange(footing.length, path.length), path.length - kMostGivenTokens);
  const int first = std::max(0, first_new - Context::kTokens);
  const std::vector<Token> tokens = RadixTree::path_tokens(path, first);
  const int known = suffix_ ? first_new - first : count_of(tokens);
  Context context;
  for (const Token token : std::span(tokens).first(known)) context = context.then(token);
  return suffix_ ? suffix_->learn_given(scope, context, std::span(tokens).subspan(known)) : context;
}

void Speculator::propose(Branches branches, int base, const RunStep& run) {
  branches_ = std::move(branches);
  std::erase_if(branches_, [](const auto& branch) { return branch->ended; });
  for (const auto& branch : branches_) {
    if (branch->path.length < branch->longest) open_.push_back(branch.get());
  }
  base_ = std::max(base, count_of(branches_));
  drop_twins(open_);
  if (open_.empty()) return;
  floor_ = std::max(kLeastChance, static_cast<float>(economy_.row_price(base_, 0)) / 2);
  for (Branch* branch : open_) {
    branch->tree.reset(branch->context, branch->longest - branch->path.length);
    branch->reached = 0;
  }
  grow_suffixes();
  if (!model_ || model_failed_) return;
  consult_model(model_->begin(branches_for_model()), run);
  model_->end();
}

void Speculator::grow_suffixes() {
  if (!suffix_) return;
  for (Branch* branch : open_)
    branch->tree.grow(*suffix_, branch->scope, DraftTree::kMostVerified, floor_);
}

// Those that repay it, or else perhaps one for a trial. The only drafter is always used.
std::vector<Branch*> Speculator::branches_for_model() {
  if (!suffix_) return open_;
  std::vector<Branch*> branches;
  if (economy_.model_pays(base_)) {
    on_trial_.reset();
    branches = open_;
  } else {
    try_model_on_one();
    if (on_trial_) branches.push_back(on_trial_.get());
  }
  std::erase_if(branches, [&](const Branch* branch) {
    const int rows = model_->rows_behind(*branch);
    return rows > 1 && !economy_.catching_up_pays(base_, rows, branch->tree_tokens,
                                                  branch->longest - branch->path.length);
  });
  return branches;
}

void Speculator::try_model_on_one() {
  if (economy_.trial_goes_on() && std::ranges::count(open_, on_trial_.get()) > 0) return;
  on_trial_.reset();
  const Branch* shortest =
      std::ranges::min(open_, {}, [](const Branch* one) { return one->path.length; });
  if (economy_.start_trial(base_, model_->rows_behind(*shortest)))
    on_trial_ = *std::ranges::find(branches_, shortest, &std::shared_ptr<Branch>::get);
}

// Taps cost most in a batch too large for any head to pay in.
bool Speculator::wants_features(int runs) const {
  if (!features_ || model_failed_) return false;
  return !model_ || !suffix_ || on_trial_ || economy_.any_model_could_pay(std::max(1, runs));
}

void Speculator::consult_model(std::span<Branch* const> branches, const RunStep& run) {
  for (int pass = 0; pass < DraftTree::kMostVerified && !branches.empty(); ++pass) {
    const double gain = list_questions(branches, pass == 0);
    if (questions_.empty()) return;
    if (pass > 0 && gain <= economy_.pass_price(base_, count_of(questions_))) return;
    const double start = now();
    const int rows = model_->ask(questions_, run);
    if (rows == 0) return;
    economy_.record_pass(rows, now() - start, on_trial_ != nullptr);
    for (const DraftModel::Question& question : questions_) {
      if (question.asked && !question.branch->ended) take_answer(question);
    }
    grow_suffixes();
  }
}

// The nodes whose children are likely enough to repay their rows. Gives the tokens to be gained.
double Speculator::list_questions(std::span<Branch* const> branches, bool first_pass) {
  const int drafts = rank_all(open_, base_, std::numeric_limits<int>::max());
  const double row_price = economy_.row_price(base_, std::max(0, drafts - 1));
  const int count = count_of(branches);
  const double least =
      row_price + economy_.pass_price(base_, count + 3) - economy_.pass_price(base_, count + 2);
  questions_.clear();
  double gain = 0;
  std::vector<char> known;  // [node]: the model has its KV, or gets it in this pass.
  for (Branch* branch : branches) {
    if (branch->ended || (!first_pass && !branch->model_rows.has(0))) continue;
    const DraftTree& tree = branch->tree;
    known.assign(tree.nodes.size(), 0);
    for (int node = 0; node < count_of(tree.nodes); ++node) {
      const DraftTree::Node& guess = tree.nodes[node];
      known[node] = branch->model_rows.has(node) ? 1 : 0;
      const double worth = guess.chance * economy_.accuracy();
      if (known[node] != 0 ||
          (node > 0 && (known[guess.parent] == 0 || worth < least || !tree.may_grow(node))))
        continue;
      questions_.push_back({branch, node});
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
    economy_.record_guesses(false, false);
    return;
  }
  Branch& branch = *question.branch;
  DraftTree::Node& node = branch.tree.nodes[question.node];
  const Evidence suffix = suffix_ ? suffix_->guess(branch.scope, node.context) : Evidence();
  const Blend::Draw draw{branch.options.get(),
                         hash_step(branch.noise_seed, path_hash_at(branch, question.node)),
                         node.depth};
  node.asked_suffix = true;
  node.evidence = count_of(opinions_);
  opinions_.push_back({blend_.rate(question.answer, draw, suffix), suffix.best_token()});
  branch.tree.set_children(question.node, opinions_.back().evidence.guesses(), floor_);
}

// Leaves the likeliest guesses in best_, and gives how many of them are worth verifying.
int Speculator::rank_all(std::span<Branch* const> branches, int base, int most_rows) {
  best_.clear();
  for (Branch* branch : branches) {
    branch->tree.rank(DraftTree::kMostVerified, floor_, ranked_);
    for (const int node : ranked_) best_.push_back(&branch->tree.nodes[node]);
  }
  std::ranges::sort(
      best_, {}, [](const DraftTree::Node* node) { return std::pair(-node->chance, node->depth); });
  chances_.clear();
  for (const DraftTree::Node* node :
       std::span(best_).first(std::clamp(most_rows, 0, count_of(best_))))
    chances_.push_back(node->chance);
  return economy_.rows_worth_it(base, chances_);
}

void Speculator::choose(std::span<Branch* const> branches, int base, int most_rows) {
  const int count = rank_all(branches, base, most_rows);
  for (DraftTree::Node* node : std::span(best_).first(count)) node->chosen = true;
}

void Speculator::accept(Branch& branch, Token token) {
  if (suffix_) economy_.record_guess(suffix_->learn_output(branch.scope, branch.context, token));
  branch.context = branch.context.then(token);
  if (model_) model_->follow(branch.footing, {&token, 1}, {});
  ++branch.footing.length;
  if (branch.reached == DraftTree::kNoNode) return;
  if (const int index = branch.tree.nodes[branch.reached].evidence; index >= 0) {
    const Opinion& opinion = opinions_[index];
    blend_.learn(opinion.evidence, token);
    economy_.record_guesses(opinion.evidence.best_token() == token, opinion.suffix_best == token);
  }
  branch.reached = branch.tree.child(branch.reached, token);
  if (model_ && branch.reached != DraftTree::kNoNode) model_->keep(branch);
}

void Speculator::record_step(int base, int drafts, int accepted, double seconds) {
  const auto answered = [](const Branch* branch) {
    return branch->tree.nodes.front().evidence >= 0;
  };
  const bool with_model = base == count_of(open_) && std::ranges::all_of(open_, answered);
  economy_.record_step(base, drafts, accepted, seconds, with_model);
}

void Speculator::end_step() {
  for (const auto& branch : branches_) {
    if (branch->ended) economy_.record_run(branch->path.length - branch->first_length);
  }
  for (Branch* branch : open_) {
    if (!branch->model_rows.has(0)) branch->model_is_level = false;
    branch->tree.clear();
    branch->reached = DraftTree::kNoNode;
    branch->model_rows.end();
  }
  open_.clear();
  branches_.clear();
  opinions_.clear();
}

int Speculator::slots_held() const {
  int slots = 0;
  for (const Branch* branch : open_) slots += branch->model_rows.slots_held();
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
