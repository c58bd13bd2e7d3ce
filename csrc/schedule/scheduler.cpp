#include "schedule/scheduler.h"

#include <algorithm>

#include "base/numeric.h"

namespace reasoning_core {
namespace {

// Once a tenant's `setup_tokens` in a step reach this number, its other new runs produce their
// first output in a later step. That keeps the engine's mutex from being held for more than some
// milliseconds.
constexpr int kSetupTokensInStep = 32'768;

}  // namespace

Scheduler::Scheduler(RadixTree& tree, Tiers& tiers, Admission& admission,
                     const SchedulerSettings& settings)
    : tree_(&tree),
      tiers_(&tiers),
      prefill_chunk_(settings.prefill_chunk),
      queue_(tree, tiers, admission, settings.max_batch),
      builder_(tree, settings.lists_whole_paths) {}

void Scheduler::schedule(const std::function<void()>& complete) {
  queue_.admit();
  prepare_pages();
  builder_.begin();
  caught_up_.clear();
  add_decoding_rows();
  share_prefill_budget();
  if (!step().rows.empty()) queue_.count_step();
  complete();
  builder_.finish();
}

void Scheduler::prepare_pages() {
  const int prefill_pages = pages_for(prefill_chunk_) + 1;
  tiers_->begin();
  ready_.clear();
  parts_.clear();
  for (TenantRuns& runs : queue_.tenants()) {
    for (ScheduledRun* run : runs.running) {
      if (tiers_->prepare(run->cursor, prefill_pages) && prepare_parts(*run, prefill_pages) &&
          !run->sits_out)
        ready_.push_back(run);
    }
    parts_.push_back({&runs, ready_.size()});
  }
  const ScheduledRun* upcoming = queue_.upcoming();
  // The headroom is about as many slots as the next few steps will take.
  const int headroom = prefill_pages + count_of(queue_.running()) / 8;
  tiers_->move(headroom, upcoming ? &upcoming->cursor : nullptr);
}

// Siblings have the same checkpoint. So a run that has just forked stays on its old page, whose
// recent part the new one will start from.
bool Scheduler::prepare_parts(ScheduledRun& run, int most_pages) {
  const PartSizes& sizes = tree_->part_sizes();
  if (!run.anchor) return true;
  Page* const start = tiers_->find_checkpoint(builder_.first_page_with_work(run));
  if (!start) return false;
  if (start->parent != run.anchor->parent) tree_->move_anchor(run.anchor, start, true);
  const int further = std::min(most_pages, run.cursor.page->index - start->index);
  const bool has_recent = tree_->checkpoints().positions_in(start, start->recent) > 0;
  const int recents =
      (has_recent ? 0 : 1) + (sizes.window_pages > 0 ? further : std::min(further, 1));
  // A step that goes far may leave a checkpoint on its way.
  const int states = std::min(further, 2);
  return tiers_->prepare_anchor(run.anchor,
                                recents * sizes.recent_slots + states * sizes.state_slots);
}

// A run that needs only one row gets it outside the prefill budget.
void Scheduler::add_decoding_rows() {
  std::size_t next = 0;
  for (TenantPart& part : parts_) {
    for (; next < part.ready_end; ++next) {
      ScheduledRun* run = ready_[next];
      const int rows = builder_.rows_needed(*run);
      int own_row = 1;
      if (rows > 1 || !serve(part, run, own_row)) part.prefilling.emplace_back(rows, run);
    }
  }
}

// The tenants get equal parts of the budget, and then any of them may use what the others left. If
// there are more tenants than rows, those that have waited longest go first.
void Scheduler::share_prefill_budget() {
  std::erase_if(parts_, [](const TenantPart& part) { return part.prefilling.empty(); });
  std::ranges::sort(parts_, {}, [](const TenantPart& part) {
    return std::pair(part.runs->last_prefill, part.ready_end);
  });
  int budget = prefill_chunk_;
  int left = count_of(parts_);
  for (TenantPart& part : parts_) budget -= prefill(part, ceil_div(budget, left--));
  if (parts_.size() < 2) return;
  for (TenantPart& part : parts_) budget -= prefill(part, budget);
}

// Half of the budget goes to the best ranked run, so that it cannot starve. The rest goes to the
// shortest runs first, so that a short prompt does not wait for a long one.
int Scheduler::prefill(TenantPart& part, int budget) {
  auto& waiting = part.prefilling;
  if (waiting.empty() || budget == 0) return 0;
  part.runs->last_prefill = queue_.steps();
  int first_share = ceil_div(budget, 2);
  int left = budget - first_share;
  if (serve(part, waiting.front().second, first_share)) waiting.erase(waiting.begin());
  left += first_share;
  std::ranges::sort(waiting, {},
                    [](const auto& entry) { return std::pair(entry.first, entry.second->rank); });
  for (const auto& entry : std::exchange(waiting, {})) {
    if (!serve(part, entry.second, left)) waiting.push_back(entry);
  }
  return budget - left;
}

bool Scheduler::serve(TenantPart& part, ScheduledRun* run, int& budget) {
  if (run->setup_tokens > 0 && part.setup_tokens >= kSetupTokensInStep) return false;
  if (!builder_.add(*run, budget)) return false;
  part.setup_tokens += std::exchange(run->setup_tokens, 0);
  caught_up_.push_back(run);
  return true;
}

void Scheduler::report(Stats& stats) const {
  stats.tokens_computed = builder_.counts().tokens_computed;
  stats.tokens_recomputed = builder_.counts().tokens_recomputed;
  stats.tokens_replayed = builder_.counts().tokens_replayed;
  stats.pages_copied = builder_.counts().pages_copied;
  stats.steps = queue_.steps();
  stats.suspensions = queue_.suspensions();
  stats.runs_running = count_of(queue_.running());
  stats.runs_waiting = waiting();
}

}  // namespace reasoning_core
