#pragma once

#include <deque>
#include <memory>

#include "schedule/scheduler.h"
#include "simulate/links.h"
#include "simulate/simulation.h"

namespace reasoning_core::simulate {

// One simulated engine, with a real Scheduler, RadixTree and Tiers. simulate::run() advances it
// from event to event. A worker is always in a round, which is either a step or a wait for a
// request or a transfer.
class Worker {
 public:
  // The worker adds its results to `report`. All the arguments must outlive it.
  Worker(const CostModel& cost, const Settings& settings, const std::vector<Request>& requests,
         Fabric& fabric, Report& report);

  // Returns the length of the longest request that fits in the pool.
  int most_tokens() const { return tree_.most_pages() * kPageTokens; }
  // Counts the requests that the worker has been assigned and has not finished.
  int load() const { return load_; }
  // Returns the share of the device's pool that running requests pin.
  double memory_used() const;
  // Returns the time at which the current round or a batch of transfers next ends, or kNever.
  double next_event() const { return std::min(round_ends_, links_.next_end()); }

  // Assigns the request with this index. The worker sees it when the current step ends, or on its
  // arrival if no step is running.
  void assign(int request);
  // Advances to next_event(), and returns true if a round ended there.
  bool run_next_event();
  // Adds the worker's counters to the report. It is called once, at the end of the simulation.
  void add_totals();

 private:
  struct SimulatedRun : ScheduledRun {
    int request = 0;
    int tokens = 0;
    double last_token = 0;
  };

  bool tiered() const { return settings_->policy == Policy::kTiered; }
  // Gives `storage` the disk index and the remote store's health that the settings call for, and
  // returns it.
  Storage& with_lower_tiers(Storage& storage, const Fabric& fabric);
  std::unique_ptr<Admission> new_admission() const;
  void arrive(int request);
  void begin_round();
  void end_round(double time);
  // Gives the run one token, and ends the run if that was its last.
  void emit(SimulatedRun& run);

  const CostModel* cost_;
  const Settings* settings_;
  const std::vector<Request>* requests_;
  Report* report_;
  double now_ = 0;
  double round_ends_ = kNever;
  bool stepping_ = false;
  int load_ = 0;
  RadixTree tree_;
  Storage storage_;
  Tiers tiers_;
  std::unique_ptr<Admission> admission_;
  Scheduler scheduler_;
  Links links_;
  // These requests have been assigned, and are added to the scheduler when the next round begins.
  std::vector<int> inbox_;
  std::deque<SimulatedRun> runs_;
};

}  // namespace reasoning_core::simulate
