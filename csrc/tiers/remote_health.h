#pragma once

#include <functional>
#include <limits>
#include <string>

#include "base/warn.h"

namespace reasoning_core {

// A circuit breaker that tells RemoteTier whether the remote store is worth using now. It does no
// I/O. The store is down from a failure until it answers a greeting, and greetings are retried with
// exponential backoff.
//
// A store that is up can still be too slow, so reads have a budget of time. Each read adds the time
// that computing its page would have taken, and subtracts the time that the read took. Reads pause
// when the budget is spent. The budget is at most one timeout, and it also grows by a small share
// of the time that passes. So a slow store wastes only that share, and is tried again
// automatically.
class RemoteHealth {
 public:
  // A clock returns the time in seconds.
  using Clock = std::function<double()>;

  // `page_seconds` is a first estimate of the time to compute one page, which note_prefill()
  // refines.
  RemoteHealth(double timeout, double page_seconds, Clock clock, Warn warn);

  double now() const { return clock_(); }
  double timeout() const { return timeout_; }
  bool is_up() const { return up_; }
  bool is_worth_reading() const { return up_ && !too_slow_; }
  // Returns the time at which a store that is down should next be tried.
  double next_greeting() const { return next_greeting_; }
  // Returns the time before which blocks that were offered to the store may have been lost. That is
  // a minute ago, or the store's last recovery if that is later.
  double trusted_since() const;

  // Adds the share of the elapsed time to the budget. Reads resume once the budget is half full.
  void tick();
  void note_prefill(int rows, double seconds);
  // Charges a read to the budget. `gained_page` is false for a look-up, and for a read that
  // returned no usable block.
  void note_read(bool gained_page, double seconds);
  void note_write(bool stored);
  void note_damage();
  // Marks the store as down, and schedules the next greeting.
  void note_failure(const std::string& cause);
  // Marks the store as up, after it has answered a greeting.
  void note_recovery();

 private:
  static constexpr double kLongAgo = -std::numeric_limits<double>::infinity();

  // Warns only if the same trouble, which was last seen at `last_time`, has been absent for a
  // while.
  void warn_once(double& last_time, const std::string& message);

  double timeout_;
  double page_seconds_;
  Clock clock_;
  Warn warn_;
  bool up_ = true;
  bool too_slow_ = false;
  double budget_;
  double last_tick_;
  // This is the wait in seconds before the next greeting. It doubles with each failure, up to a
  // limit, and is reset when a block is read or a write is answered.
  double backoff_ = 0;
  double next_greeting_ = 0;
  double recovered_at_ = kLongAgo;
  // These are the times at which each kind of trouble was last seen, for warn_once().
  double last_slow_ = kLongAgo, last_damage_ = kLongAgo;
  double last_failure_ = kLongAgo, last_refusal_ = kLongAgo;
};

}  // namespace reasoning_core
