#include "draft/draft_model.h"

#include <algorithm>

#include "base/numeric.h"

namespace reasoning_core::draft {
namespace {

// A cache hit lacks the features of its last position, which is not worth a new start.
constexpr int kMostMissingFeatures = 2;
constexpr int kNoRow = TentativeRows::kNoRow;

// The position in its page's path of the first token that lacks KV, in O(pages).
int first_uncomputed(Cursor path) {
  int first = path.length;
  for (const Page* page = path.page; !page->is_root(); page = page->parent) {
    const int positions = std::min(kPageTokens, path.length - page->first_position());
    const int known = page->kv.slot == kNoSlot ? RadixTree::find_donor(page, positions).positions
                                               : page->kv.computed;
    if (known < positions) first = page->first_position() + known;
  }
  return first;
}

const Page* root_of(const Page* page) {
  while (!page->is_root()) page = page->parent;
  return page;
}

}  // namespace

DraftModel::DraftModel(std::unique_ptr<Backend> backend, std::vector<Token> target_ids, int window,
                       FeatureStore* features)
    : backend_(std::move(backend)),
      target_ids_(std::move(target_ids)),
      window_(window),
      features_(features),
      catch_up_rows_(is_eagle() ? 2 * backend_->info().prefill_chunk
                                : 4 * backend_->info().free_rows),
      cache_(backend_->info().pool_pages),
      builder_(cache_, true) {}

// A head's row has a token and the features before it, so it has none for the very first token.
void DraftModel::follow(DraftCursor& draft_cursor, std::span<const Token> tokens,
                        const std::string& cache_namespace) {
  if (!draft_cursor.in_cache.page) {
    draft_cursor.in_cache = cache_.open(cache_namespace);
    draft_cursor.first = is_eagle() ? 1 : 0;
  }
  int position = draft_cursor.length;
  for (const Token token : tokens) {
    if (position++ >= draft_cursor.first) cache_.advance(draft_cursor.in_cache, token);
  }
}

// A head's guesses were fed its own outputs, and the target's features are better.
void DraftModel::keep(DraftRun& run) {
  if (!is_eagle()) run.model_rows.keep(run.reached, run.draft_cursor.in_cache);
}

std::span<const float> DraftModel::features_before(const DraftRun& run, int position) const {
  return features_->find(RadixTree::path_hash(RadixTree::shortened(run.path, position)));
}

// The target never computes anything for a head's sake.
void DraftModel::start_where_features_are(DraftRun& run) {
  const DraftCursor& draft_cursor = run.draft_cursor;
  const int window = std::min(window_, cache_.pool().capacity() / 2 * kPageTokens);
  const int needed = draft_cursor.in_cache.length > window
                         ? draft_cursor.length - window / 2
                         : draft_cursor.first + first_uncomputed(draft_cursor.in_cache);
  int first = draft_cursor.length;
  int missing = 0;
  for (Cursor before = run.path; before.length > needed && missing <= kMostMissingFeatures;) {
    before = RadixTree::shortened(before, before.length - 1);
    if (features_->find(RadixTree::path_hash(before)).empty()) {
      ++missing;
    } else if (missing == 0) {
      first = before.length;
    }
  }
  if (missing > kMostMissingFeatures || draft_cursor.in_cache.length > window) restart(run, first);
}

void DraftModel::restart(DraftRun& run, int first) {
  DraftCursor& draft_cursor = run.draft_cursor;
  Cursor fresh = cache_.open(cache_.namespace_of(root_of(draft_cursor.in_cache.page)));
  for (const Token token : RadixTree::path_tokens(run.path, first)) cache_.advance(fresh, token);
  cache_.release(std::exchange(draft_cursor.in_cache, fresh), Release::kDiscard);
  draft_cursor.first = first;
}

// A head's are few, and far cheaper than the target's that gave their features.
int DraftModel::rows_behind(const DraftRun& run) const {
  const Cursor path = run.draft_cursor.in_cache;
  return is_eagle() || run.model_is_level ? 1 : std::max(1, path.length - first_uncomputed(path));
}

std::vector<DraftRun*> DraftModel::begin(std::span<DraftRun* const> runs) {
  std::vector<DraftRun*> admitted;
  for (DraftRun* run : runs) {
    if (is_eagle()) start_where_features_are(*run);
    const Cursor path = run->draft_cursor.in_cache;
    if (path.length == 0 || path.length > window_ ||
        cache_.pinned() + RadixTree::pages_to_pin(path) > cache_.pool().capacity())
      continue;
    Member& member = members_.emplace_back(Member{run, {}});
    member.scheduled.cursor = cache_.fork(path);
    member.scheduled.next_output = path.length - 1;
    cache_.pin(path);
    by_run_[run] = &member;
    admitted.push_back(run);
  }
  return admitted;
}

void DraftModel::end() {
  for (const Member& member : members_) {
    cache_.unpin(member.scheduled.cursor);
    cache_.release(member.scheduled.cursor, Release::kDiscard);
  }
  members_.clear();
  by_run_.clear();
}

void DraftModel::make_room(int slots) {
  SlotRange& device = cache_.pool().device;
  while (device.free() < slots && device.first_victim()) cache_.evict(device.first_victim());
}

// Gives the row of the path's last token, if it gets that far.
int DraftModel::catch_up(Member& member, int& budget) {
  Step& step = builder_.step();
  DraftRun& run = *member.run;
  const int first_row = count_of(step.rows);
  int allowed = DraftTree::kMostVerified + 1 + budget;  // Its last step's tokens are its due.
  allowed = std::min(allowed, kMostDraftRows - first_row);
  run.model_is_level = member.caught_up = builder_.add(member.scheduled, allowed);
  budget = std::min(budget, allowed);
  for (int row = first_row; is_eagle() && row < count_of(step.rows); ++row) {
    const auto features = features_before(run, run.draft_cursor.first + step.rows[row].position);
    step.inputs.insert(step.inputs.end(), features.begin(), features.end());
    step.inputs.resize((row + std::size_t{1}) * features_->width());
  }
  if (!member.caught_up) return kNoRow;
  run.model_rows.begin(cache_, member.scheduled.cursor);
  return builder_.outputs().back().row;
}

int DraftModel::add_guess(Member& member, int node) {
  DraftRun& run = *member.run;
  const DraftTree::Node& guess = run.tree.nodes[node];
  if (count_of(builder_.step().rows) >= kMostDraftRows) return kNoRow;
  if (!member.caught_up || !run.model_rows.has(guess.parent)) return kNoRow;
  const int row = run.model_rows.add(builder_, node, guess.parent, guess.token());
  if (row != kNoRow && is_eagle()) {
    const std::vector<float>& output = member.outputs.at(guess.parent);
    std::vector<float>& inputs = builder_.step().inputs;
    inputs.insert(inputs.end(), output.begin(), output.end());
  }
  return row;
}

int DraftModel::ask(std::span<Question> questions, const ExecuteStep& execute) {
  make_room(2 * count_of(questions) + pages_for(catch_up_rows_));
  builder_.begin();
  Step& step = builder_.step();
  step.inputs_are_features = questions.front().node == 0;
  int budget = catch_up_rows_;
  std::vector<Question*> asked;  // [sample]
  for (Question& question : questions) {
    Member& member = *by_run_.at(question.run);
    const int row =
        question.node == 0 ? catch_up(member, budget) : add_guess(member, question.node);
    if (row == kNoRow) continue;
    question.asked = true;
    asked.push_back(&question);
    Sample& sample = step.samples.emplace_back();
    sample.row = row;
    sample.forced = 0;
    sample.top_logprobs = std::min(kTopTokens, count_of(target_ids_));
    if (is_eagle()) step.taps.push_back({row, 1});
  }
  if (step.rows.empty() && step.copies.empty()) return 0;
  StepResult& result = execute(*backend_, step);
  for (int sample = 0; sample < count_of(asked); ++sample)
    read_answer(*asked[sample], result, sample);
  return count_of(step.rows);
}

void DraftModel::read_answer(Question& question, StepResult& result, int sample) {
  for (const auto [token, logprob] : result.samples[sample].top_logprobs) {
    if (target_ids_[token] != kNoToken) question.answer.push_back({target_ids_[token], logprob});
  }
  if (!is_eagle()) return;
  auto& outputs = by_run_.at(question.run)->outputs;
  outputs.resize(std::max(count_of(outputs), question.node + 1));
  outputs[question.node] = std::move(result.taps[sample]);
}

}  // namespace reasoning_core::draft
