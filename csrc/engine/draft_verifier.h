#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "draft/speculator.h"
#include "engine/forest.h"
#include "engine/sample_owner.h"
#include "schedule/tentative_rows.h"

namespace reasoning_core {

// Puts the drafters' guesses into a step, keeps the KV of those that were right, and tells the
// drafters what came. The caller has the engine's mutex.
//
// A draft's sample is the very one that its run would ask for after the guessed tokens. That, and
// the backend's exactness, is why speculation changes no output.
class DraftVerifier {
 public:
  // A step has at most `most_rows` once its drafts have been added.
  DraftVerifier(RadixTree& cache, Scheduler& scheduler, Forest& forest,
                draft::Speculator& speculator, int most_rows);

  // Before a step is built, this has the drafters guess for the runs that advanced in the last.
  void propose(const draft::ExecuteStep& execute);
  // Adds a row, a sample and an owner for each draft that is worth verifying.
  void add_drafts(std::vector<SampleOwner>& owners);

  // The run's path has come to end with the token that this sample's draft guessed.
  void keep(int sample, SamplingRun& run);
  // Call these before a drawn token is offered to a run, and after the run has taken it.
  void prepare_for_token(SamplingRun& run);
  void note_token(SamplingRun& run, Token token);
  // The run took all its tokens of this step, so it gets drafts in the next.
  void note_advanced(const SamplingRun& run);
  // Tells the drafters what the step cost and gained.
  void record_step(double seconds);
  // Call this after every step, even one that failed.
  void end_step();

  // Returns how many free slots the last step's drafts asked for.
  int slots_wanted() const { return slots_wanted_; }
  // Returns how many slots the drafts of the step in flight have.
  int slots_held() const;
  void report(Stats& stats) const;

 private:
  struct Draft {
    TentativeRows* rows;
    // The draft is this node of its run's DraftTree.
    int node;
    // This is what Trace::path_hash will be if the draft is right.
    std::uint64_t path_hash;
  };

  void add_tree(int root, std::vector<SampleOwner>& owners);
  Sample describe(const SamplingRun& run, int parent, const draft::DraftTree::Node& guess,
                  std::uint64_t path_hash);
  const Draft& draft_of(int sample) const { return drafts_[sample - first_draft_]; }

  RadixTree* cache_;
  Scheduler* scheduler_;
  Forest* forest_;
  draft::Speculator* speculator_;
  int most_rows_;

  // The step has this many rows without its drafts, whose samples start at first_draft_.
  int base_rows_ = 0;
  int first_draft_ = 0;
  std::vector<Draft> drafts_;
  // The step and the drafts point into these two, which is why they are deques.
  std::deque<TentativeRows> trees_;
  std::deque<std::vector<TokenCount>> token_counts_;
  int accepted_in_step_ = 0;

  draft::DraftRuns advanced_;
  int slots_wanted_ = 0;
  // These count the drafts that were verified, those that were right, and those whose KV was kept.
  std::int64_t proposed_ = 0, accepted_ = 0, kept_ = 0;
};

}  // namespace reasoning_core
