#pragma once

#include <deque>
#include <memory>

#include "schedule/scheduler.h"
#include "simulate/carriers.h"
#include "simulate/simulation.h"

namespace reasoning_core::simulate {

// One engine. It is always in a round: a step, or a wait for a request or a transfer.
class Worker {
 public:
  // It adds to `report`.
  Worker(const CostModel& cost, const Settings& settings, const std::vector<Request>& requests,
         Fabric& fabric, Report& report);

  int most_tokens() const { return tree_.pool().capacity() * kPageTokens; }
  // The requests that it has been given and has not finished.
  int load() const { return load_; }
  double memory_used() const;
  // When it next has something to do, or kNever.
  double next_event() const { return std::min(round_ends_, carriers_.next_end()); }

  // It sees the request when its step ends.
  void give(int request);
  // True if a round ended.
  bool run_next_event();
  void add_totals();

 private:
  struct Job : ScheduledRun {
    int request = 0;
    int tokens = 0;
    double last_token = 0;
  };

  bool tiered() const { return settings_->policy == Policy::kTiered; }
  Storage& with_lower_tiers(Storage& storage, const Fabric& fabric);
  std::unique_ptr<Admission> new_admission() const;
  void arrive(int request);
  void begin_round();
  void end_round(double time);
  void emit(Job& job);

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
  Carriers carriers_;
  std::vector<int> inbox_;
  std::deque<Job> jobs_;
};

}  // namespace reasoning_core::simulate
