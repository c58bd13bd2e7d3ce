#include "draft/draft_model.h"

#include <algorithm>

#include "base/numeric.h"

namespace reasoning_core::draft {
namespace {

// After a cache hit, the features of the hit's last position are missing. So small a gap is filled
// with zeros, since it is not worth a restart.
constexpr int kMostMissingFeatures = 2;
constexpr int kNoRow = TentativeRows::kNoRow;

// Returns the position of the path's first token that lacks KV, or the path's length if none does.
// It visits every page of the path.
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
      catch_up_rows_(is_head() ? 2 * backend_->info().prefill_chunk
                               : 4 * backend_->info().free_rows),
      cache_(backend_->info().pool_pages, 0, backend_->info().parts),
      builder_(cache_, true) {}

// A head's row takes a token and the features of the position before it, so the head has no
// row for the path's very first token.
void DraftModel::follow(DraftCursor& draft_cursor, std::span<const Token> tokens,
                        const std::string& cache_namespace) {
  if (!draft_cursor.in_cache.page) {
    draft_cursor.in_cache = cache_.open(cache_namespace);
    draft_cursor.first = is_head() ? 1 : 0;
  }
  int position = draft_cursor.length;
  for (const Token token : tokens) {
    if (position++ >= draft_cursor.first) cache_.advance(draft_cursor.in_cache, token);
  }
}

// A head computed its drafts' KV from its own outputs. It keeps none of that, and computes
// the positions again from the target's features, which are better.
void DraftModel::keep(DraftRun& run) {
  if (!is_head()) run.model_rows.keep(run.reached, run.draft_cursor.in_cache);
}

std::span<const float> DraftModel::features_before(const DraftRun& run, int position) const {
  return features_->find(RadixTree::path_hash(RadixTree::shortened(run.path, position)));
}

// The head makes do with the features that are stored, because the target never computes anything
// for a head's sake.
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

// A head always counts as one row behind. Its rows are few, and far cheaper than the
// target's rows that produced their features.
int DraftModel::rows_behind(const DraftRun& run) const {
  const Cursor path = run.draft_cursor.in_cache;
  if (is_head() || run.model_caught_up) return 1;
  int first = first_uncomputed(path);
  if (path.length > 0 && cache_.part_sizes().any()) {
    const Page* start = cache_.checkpoints().nearest(path.page);
    first = std::min(
        first, start->first_position() + cache_.checkpoints().positions_in(start, start->recent));
  }
  return std::max(1, path.length - first);
}

std::vector<DraftRun*> DraftModel::begin(std::span<DraftRun* const> runs) {
  std::vector<DraftRun*> admitted;
  for (DraftRun* run : runs) {
    if (is_head()) start_where_features_are(*run);
    const Cursor path = run->draft_cursor.in_cache;
    if (path.length == 0 || path.length > window_) continue;
    Page* const start = run->draft_cursor.anchor ? run->draft_cursor.anchor : path.page;
    const int to_pin = cache_.slots_to_pin(path, start);
    if (cache_.pinned() + to_pin > cache_.pool().capacity()) continue;
    RunInRound& entry = in_round_.emplace_back(RunInRound{run, {}});
    entry.scheduled.cursor = cache_.fork(path);
    entry.scheduled.next_output = path.length - 1;
    cache_.pin(path);
    cache_.move_anchor(entry.scheduled.anchor, start, true);
    by_run_[run] = &entry;
    admitted.push_back(run);
  }
  return admitted;
}

void DraftModel::end() {
  for (RunInRound& entry : in_round_) {
    if (!entry.run->ended)
      cache_.move_anchor(entry.run->draft_cursor.anchor, entry.scheduled.anchor, false);
    cache_.move_anchor(entry.scheduled.anchor, nullptr, true);
    cache_.unpin(entry.scheduled.cursor);
    cache_.release(entry.scheduled.cursor, Release::kDiscard);
  }
  in_round_.clear();
  by_run_.clear();
}

void DraftModel::make_room(int slots) {
  SlotRange& device = cache_.pool().device;
  while (device.free() < slots && device.first_victim()) cache_.evict(device.first_victim());
}

int DraftModel::catch_up(RunInRound& entry, int& budget) {
  Step& step = builder_.step();
  DraftRun& run = *entry.run;
  const int first_row = count_of(step.rows);
  // A run may always have rows for as many tokens as one step can give it, whatever is left of the
  // budget.
  int allowed = DraftTree::kMostVerified + 1 + budget;
  allowed = std::min(allowed, kMostDraftRows - first_row);
  run.model_caught_up = entry.caught_up = builder_.add(entry.scheduled, allowed);
  budget = std::min(budget, allowed);
  for (int row = first_row; is_head() && row < count_of(step.rows); ++row) {
    const auto features = features_before(run, run.draft_cursor.first + step.rows[row].position);
    step.inputs.insert(step.inputs.end(), features.begin(), features.end());
    step.inputs.resize((row + std::size_t{1}) * features_->width());
  }
  if (!entry.caught_up) return kNoRow;
  run.model_rows.begin(cache_, entry.scheduled.cursor);
  return builder_.outputs().back().row;
}

int DraftModel::add_draft(RunInRound& entry, int node) {
  DraftRun& run = *entry.run;
  const DraftTree::Node& draft_node = run.tree.nodes[node];
  if (count_of(builder_.step().rows) >= kMostDraftRows) return kNoRow;
  if (!entry.caught_up || !run.model_rows.has(draft_node.parent)) return kNoRow;
  const int row = run.model_rows.add(builder_, node, draft_node.parent, draft_node.token());
  if (row != kNoRow && is_head()) {
    const std::vector<float>& output = entry.outputs.at(draft_node.parent);
    std::vector<float>& inputs = builder_.step().inputs;
    inputs.insert(inputs.end(), output.begin(), output.end());
  }
  return row;
}

int DraftModel::run_pass(std::span<NodeQuery> queries, const ExecuteStep& execute) {
  const PartSizes& parts = cache_.part_sizes();
  make_room((2 * count_of(queries) + pages_for(catch_up_rows_)) * (1 + parts.recent_slots) +
            count_of(queries) * parts.state_slots);
  builder_.begin();
  Step& step = builder_.step();
  step.inputs_are_features = queries.front().node == 0;
  int budget = catch_up_rows_;
  std::vector<NodeQuery*> computed;  // [sample]
  for (NodeQuery& query : queries) {
    RunInRound& entry = *by_run_.at(query.run);
    const int row = query.node == 0 ? catch_up(entry, budget) : add_draft(entry, query.node);
    if (row == kNoRow) continue;
    query.computed = true;
    computed.push_back(&query);
    Sample& sample = step.samples.emplace_back();
    sample.row = row;
    sample.forced = 0;
    sample.top_logprobs = std::min(kTopTokens, count_of(target_ids_));
    if (is_head()) step.taps.push_back({row, 1});
  }
  builder_.finish();
  if (step.is_empty()) return 0;
  StepResult& result = execute(*backend_, step);
  for (int sample = 0; sample < count_of(computed); ++sample)
    read_result(*computed[sample], result, sample);
  return count_of(step.rows);
}

void DraftModel::read_result(NodeQuery& query, StepResult& result, int sample) {
  for (const auto [token, logprob] : result.samples[sample].top_logprobs) {
    if (target_ids_[token] != kNoToken) query.top_tokens.push_back({target_ids_[token], logprob});
  }
  if (!is_head()) return;
  auto& outputs = by_run_.at(query.run)->outputs;
  outputs.resize(std::max(count_of(outputs), query.node + 1));
  outputs[query.node] = std::move(result.taps[sample]);
}

}  // namespace reasoning_core::draft
