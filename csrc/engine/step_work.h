#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "draft/speculator.h"
#include "engine/forest.h"
#include "engine/governing.h"
#include "engine/latency_meter.h"
#include "model/final_norm.h"
#include "schedule/tentative_rows.h"

namespace reasoning_core {

// What the jobs ask of one step, and what they get from it. The caller has the engine's mutex.
//
// A draft's sample is the very one that its job would ask for after those tokens. That, and the
// backend's exactness, is why speculation changes nothing.
class StepWork {
 public:
  // A step has at most `most_rows` once drafts are added.
  StepWork(RadixTree& cache, RemoteTier& remote, Scheduler& scheduler, Forest& forest,
           Governing& governing, draft::Speculator& speculator, const FinalNorm& final_norm,
           int most_rows);

  // For the runs that got a token in the last step.
  void draft(const draft::ExecuteStep& execute);
  // Adds samples, drafts and taps to the step that the scheduler has built.
  void describe();
  void commit(StepResult& result, double seconds);
  // Ends the prefills and queries that the step served. True if there were any.
  bool complete();
  // After every step, even one that failed.
  void end();

  // Free slots that the last step's drafts asked for, and those that this step's have.
  int slots_wanted() const { return slots_wanted_; }
  int slots_held() const;
  void report(Stats& stats) const;
  const Latencies& latencies() const { return meter_.latencies(); }

 private:
  struct Sampled {
    std::shared_ptr<Job> job;  // It may end during the step, but what the step points to must stay.
    bool draws = false;        // False if it scores a token that is given.
    TentativeRows* rows = nullptr;  // For a draft.
    int node = 0;
    int first_tap = 0;
    int taps = 0;
  };

  void add_drafts();
  void add_tree(int root);
  Sample describe_draft(const Job& job, int parent, Token token, int depth);
  void add_taps();
  std::span<std::vector<float>> hidden_states(const Sampled& sampled, StepResult& result) const;
  bool commit_path(int sample, StepResult& result);
  bool give_token(Job& job, SampleResult& drawn, std::span<const std::vector<float>> hidden);
  void start_branch(Job& job);

  RadixTree* cache_;
  RemoteTier* remote_;
  Scheduler* scheduler_;
  Forest* forest_;
  Governing* governing_;
  draft::Speculator* speculator_;
  const FinalNorm* final_norm_;
  int most_rows_;
  LatencyMeter meter_;

  std::vector<Sampled> sampled_;  // [step.samples]
  std::vector<std::shared_ptr<Job>> completing_;
  std::vector<std::uint64_t> path_hashes_;   // [step.samples], as in Trace.
  std::vector<std::uint64_t> feature_keys_;  // [the scheduler's rows], if they are tapped.
  std::deque<TentativeRows> trees_;
  std::deque<std::vector<TokenCount>> draft_counts_;
  draft::DraftRuns advanced_;
  int base_rows_ = 0;
  int slots_wanted_ = 0;
  std::int64_t proposed_ = 0, accepted_ = 0, kept_ = 0;
};

}  // namespace reasoning_core
