#include "tiers/remote_health.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/fail.h"
#include "cache/page.h"

namespace reasoning_core {
namespace {

// A slow store may waste this share of the time.
constexpr double kWastedShare = 0.05;
constexpr double kShortestBackoff = 0.25;
constexpr double kLongestBackoff = 4;
constexpr double kTrustedSeconds = 60;
// Trouble that recurs within this time counts as the same trouble, and gets no new warning.
constexpr double kQuietSeconds = 600;
// The newest prefill has this weight in the moving average of the time to compute a page.
constexpr double kNewestWeight = 0.25;

}  // namespace

RemoteHealth::RemoteHealth(double timeout, double page_seconds, Clock clock, Warn warn)
    : timeout_(timeout),
      page_seconds_(page_seconds),
      clock_(std::move(clock)),
      warn_(std::move(warn)),
      budget_(timeout),
      last_tick_(clock_()) {}

double RemoteHealth::trusted_since() const {
  return std::max(recovered_at_, now() - kTrustedSeconds);
}

void RemoteHealth::tick() {
  const double time = now();
  budget_ = std::min(timeout_, budget_ + kWastedShare * (time - std::exchange(last_tick_, time)));
  if (budget_ >= timeout_ / 2) too_slow_ = false;
}

void RemoteHealth::note_prefill(int rows, double seconds) {
  if (rows >= kPageTokens)
    page_seconds_ = std::lerp(page_seconds_, seconds / rows * kPageTokens, kNewestWeight);
}

void RemoteHealth::note_read(bool gained_page, double seconds) {
  if (gained_page) backoff_ = 0;
  budget_ = std::clamp(budget_ + (gained_page ? page_seconds_ : 0) - seconds, 0.0, timeout_);
  if (budget_ > 0) return;
  too_slow_ = true;
  warn_once(last_slow_, "is slower than computing. Reads pause whenever they do not pay.");
}

void RemoteHealth::note_write(bool stored) {
  backoff_ = 0;
  // A store that has just restarted may not have its memory back yet.
  if (!stored && now() - recovered_at_ > kTrustedSeconds)
    warn_once(last_refusal_, "refuses pages, and may be full. They stay local.");
}

void RemoteHealth::note_damage() {
  warn_once(last_damage_, "gave a damaged page. Such pages are computed again and replaced.");
}

void RemoteHealth::note_failure(const std::string& cause) {
  up_ = false;
  backoff_ = std::clamp(2 * backoff_, kShortestBackoff, kLongestBackoff);
  next_greeting_ = now() + backoff_;
  warn_once(last_failure_,
            concat("cannot be used: ", cause, ". Pages are computed here until it returns."));
}

void RemoteHealth::note_recovery() {
  up_ = true;
  recovered_at_ = now();
}

void RemoteHealth::warn_once(double& last_time, const std::string& message) {
  const double time = now();
  if (time - std::exchange(last_time, time) > kQuietSeconds) warn_("the remote cache " + message);
}

}  // namespace reasoning_core
