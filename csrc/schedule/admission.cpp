#include "schedule/admission.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/numeric.h"

namespace reasoning_core {
namespace {

constexpr std::size_t kHistory = 1024;

// Counts the run's pages that no other running run shares, and that its end therefore frees.
int own_pages(const ScheduledRun& run) {
  return RadixTree::pages_with_pins(run.cursor, run.running ? 1 : 0);
}

}  // namespace

void Forecast::record_end(const ScheduledRun& ended) {
  if (ended.produced() == 0) return;
  if (ends_ < kHistory) recent_.emplace_back();
  recent_[ends_++ % kHistory] = ended.produced();
}

int Forecast::tokens_left(const ScheduledRun& run) const {
  const int produced = run.produced();
  const auto longer = std::ranges::upper_bound(sorted_, produced);
  // The fractional parts of the golden ratio's multiples are spread evenly, and a run's arrival
  // number gives it the same draw every time.
  const double multiple = static_cast<double>(run.rank.second) * std::numbers::phi;
  const double draw = multiple - std::floor(multiple);
  const auto pick = static_cast<std::ptrdiff_t>(draw * static_cast<double>(sorted_.end() - longer));
  // A run that is longer than all the recent ones is assumed to be two thirds of the way to its
  // end.
  const int left = longer == sorted_.end() ? produced / 2 : longer[pick] - produced;
  return std::min(left, run.most_tokens - produced);
}

bool Forecast::admits(const RankedRuns& running, const ScheduledRun& next) {
  if (std::exchange(sorted_ends_, ends_) != ends_) {
    sorted_ = recent_;
    std::ranges::sort(sorted_);
  }
  std::int64_t pages_now = tree_->pinned() + tree_->slots_to_pin(next.cursor, next.cursor.page);
  predictions_.assign(1, {&next, 0});
  for (const ScheduledRun* run : running) predictions_.push_back({run, 0});
  std::int64_t growth = 0;
  for (LengthPrediction& prediction : predictions_) {
    prediction.tokens_left = tokens_left(*prediction.run);
    growth += pages_for(prediction.tokens_left);
    if (prediction.run->anchor) pages_now += predict_parts(prediction);
  }
  pages_now += tree_->part_sizes().further_spare_slots(count_of(predictions_));
  return pages_now + growth <= capacity_ || peak(pages_now) <= capacity_;
}

// A run's parts soon stop being shared and then stop growing, so they count in full at once. Until
// some runs have ended, tokens_left is 0 for a new run. So each run is assumed to write at least a
// page, if its token limit allows that.
int Forecast::predict_parts(LengthPrediction& prediction) const {
  const ScheduledRun& run = *prediction.run;
  const int own = own_pages(run);
  const int tokens =
      std::max(prediction.tokens_left, std::min(kPageTokens, run.most_tokens - run.produced()));
  prediction.part_slots = own_part_slots(std::max(1, own) + pages_for(tokens));
  // A run that is still early in its prefill has pinned fewer parts than its path will need.
  const int pinned = tree_->checkpoints().slots_with_pins(run.anchor, run.running ? 1 : 0);
  return prediction.part_slots - std::min(pinned, own_part_slots(own));
}

// Memory use peaks just before some run ends, so only those moments are checked. Shared pages count
// once, and are assumed never to be freed.
std::int64_t Forecast::peak(std::int64_t pages_now) {
  std::ranges::sort(predictions_, {}, &LengthPrediction::tokens_left);
  std::int64_t highest = 0;
  std::int64_t growing = count_of(predictions_);
  for (const auto [run, tokens_left, part_slots] : predictions_) {
    highest = std::max(highest, pages_now + growing-- * tokens_left / kPageTokens);
    pages_now -= own_pages(*run) + part_slots;
  }
  return highest;
}

}  // namespace reasoning_core
