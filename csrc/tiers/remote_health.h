#pragma once

#include <functional>
#include <limits>
#include <string>

#include "base/warn.h"

namespace reasoning_core {

// Whether a remote store is worth using now. It does no I/O.
//
// Each read earns the time that computing its page would have taken, and pays the time that it
// took. Reads pause when that balance is spent. It holds one timeout at most, and grows by a small
// share of the time that passes. So a slow store costs that share, and is tried again by itself.
class RemoteHealth {
 public:
  using Clock = std::function<double()>;  // In seconds.

  // `page_seconds` is a first measure of what a page takes to compute.
  RemoteHealth(double timeout, double page_seconds, Clock clock, Warn warn);

  double now() const { return clock_(); }
  double timeout() const { return timeout_; }
  bool is_up() const { return up_; }
  bool is_worth_reading() const { return up_ && !too_slow_; }
  // While it is down.
  double next_greeting() const { return next_greeting_; }
  // What was offered to the store before this may be gone.
  double trusted_since() const;

  void tick();
  void note_prefill(int rows, double seconds);
  // A look-up, or a read that gave nothing, gains no page.
  void note_read(bool gained_page, double seconds);
  void note_write(bool stored);
  void note_damage();
  void note_failure(const std::string& cause);
  void note_return();

 private:
  static constexpr double kLongAgo = -std::numeric_limits<double>::infinity();

  void warn_once(double& last_time, const std::string& message);

  double timeout_;
  double page_seconds_;
  Clock clock_;
  Warn warn_;
  bool up_ = true;
  bool too_slow_ = false;
  double balance_;
  double last_tick_;
  double pause_ = 0;  // Before a greeting. It doubles until a page gets through.
  double next_greeting_ = 0;
  double returned_ = kLongAgo;
  double last_slow_ = kLongAgo, last_damage_ = kLongAgo;
  double last_failure_ = kLongAgo, last_refusal_ = kLongAgo;
};

}  // namespace reasoning_core
