#include "tiers/remote_health.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/fail.h"
#include "cache/page.h"

namespace reasoning_core {
namespace {

constexpr double kWastedShare = 0.05;
constexpr double kShortestPause = 0.25;
constexpr double kLongestPause = 4;
constexpr double kTrustedSeconds = 60;
// Trouble that comes back sooner than this is the same trouble.
constexpr double kQuietSeconds = 600;
constexpr double kNewestWeight = 0.25;

}  // namespace

RemoteHealth::RemoteHealth(double timeout, double page_seconds, Clock clock, Warn warn)
    : timeout_(timeout),
      page_seconds_(page_seconds),
      clock_(std::move(clock)),
      warn_(std::move(warn)),
      balance_(timeout),
      last_tick_(clock_()) {}

double RemoteHealth::trusted_since() const { return std::max(returned_, now() - kTrustedSeconds); }

void RemoteHealth::tick() {
  const double time = now();
  balance_ = std::min(timeout_, balance_ + kWastedShare * (time - std::exchange(last_tick_, time)));
  if (balance_ >= timeout_ / 2) too_slow_ = false;
}

void RemoteHealth::note_prefill(int rows, double seconds) {
  if (rows >= kPageTokens)
    page_seconds_ = std::lerp(page_seconds_, seconds / rows * kPageTokens, kNewestWeight);
}

void RemoteHealth::note_read(bool gained_page, double seconds) {
  if (gained_page) pause_ = 0;
  balance_ = std::clamp(balance_ + (gained_page ? page_seconds_ : 0) - seconds, 0.0, timeout_);
  if (balance_ > 0) return;
  too_slow_ = true;
  warn_once(last_slow_, "is slower than computing. Reads pause whenever they do not pay.");
}

void RemoteHealth::note_write(bool stored) {
  pause_ = 0;
  // A store that has just restarted may not have its memory back yet.
  if (!stored && now() - returned_ > kTrustedSeconds)
    warn_once(last_refusal_, "refuses pages, and may be full. They stay local.");
}

void RemoteHealth::note_damage() {
  warn_once(last_damage_, "gave a damaged page. Such pages are computed again and replaced.");
}

void RemoteHealth::note_failure(const std::string& cause) {
  up_ = false;
  pause_ = std::clamp(2 * pause_, kShortestPause, kLongestPause);
  next_greeting_ = now() + pause_;
  warn_once(last_failure_,
            concat("cannot be used: ", cause, ". Pages are computed here until it returns."));
}

void RemoteHealth::note_return() {
  up_ = true;
  returned_ = now();
}

void RemoteHealth::warn_once(double& last_time, const std::string& message) {
  const double time = now();
  if (time - std::exchange(last_time, time) > kQuietSeconds) warn_("the remote cache " + message);
}

}  // namespace reasoning_core
