#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "draft/candidate_mixer.h"
#include "draft/draft_model.h"
#include "draft/draft_run.h"
#include "draft/speculation_policy.h"
#include "draft/suffix.h"

namespace reasoning_core::draft {

struct Drafters {
  std::unique_ptr<SuffixDrafter> suffix{};
  std::unique_ptr<FeatureStore> features{};  // For a head.
  std::unique_ptr<DraftModel> model{};
  std::function<double()> clock{};  // In seconds. Tests make costs up with it.
};

// Grows each run's tree of guesses, and picks those that the step verifies. Nothing here can
// change a token, only how soon it comes. The caller has the engine's mutex.
//
// A step is propose(), choose(), accept() for each token that comes, and record_step().
class Speculator {
 public:
  Speculator(Drafters drafters, int free_rows);

  bool has_drafter() const { return suffix_ || model_; }
  double now() const { return clock_(); }
  // Null without a draft model.
  RadixTree* model_cache() { return model_ ? &model_->cache() : nullptr; }
  // In that cache, for this step's guesses.
  int slots_held() const;
  FeatureStore* features() { return features_.get(); }
  // Whether the rows of a step with so many runs are to be tapped.
  bool wants_features(int runs) const;
  void set_features(std::unique_ptr<FeatureStore> features) { features_ = std::move(features); }

  // Brings a draft_cursor to the end of `path`, over tokens that were given. Gives the context
  // there.
  Context follow(DraftCursor& draft_cursor, const Scope& scope, const std::string& cache_namespace,
                 Cursor path);

  // The step is expected to have `base` rows without drafts, or one for each run if that is
  // more.
  void propose(DraftRuns runs, int base, const ExecuteStep& execute);
  // Marks the nodes to verify, beside the step's `base` rows.
  void choose(std::span<DraftRun* const> runs, int base, int most_rows);
  // The run's path and hash have moved on by `token`.
  void accept(DraftRun& run, Token token);
  void record_step(int base, int drafts, int accepted, double seconds);
  // Lets go of what the step's drafts held.
  void end_step();

  void forget();
  // After the draft model threw. It is not used again.
  void give_up_model();
  void abandon();
  // Frees the memory, once no run is left.
  void close();

 private:
  // What a model said of one node's children.
  struct Opinion {
    Candidates candidates;
    Token suffix_best;
  };

  void grow_suffixes();
  std::vector<DraftRun*> runs_for_model();
  void try_model_on_one();
  void consult_model(std::span<DraftRun* const> runs, const ExecuteStep& execute);
  double list_questions(std::span<DraftRun* const> runs, bool first_pass);
  void take_answer(const DraftModel::Question& question);
  int rank_all(std::span<DraftRun* const> runs, int base, int most_rows);

  std::unique_ptr<SuffixDrafter> suffix_;
  std::unique_ptr<FeatureStore> features_;
  std::unique_ptr<DraftModel> model_;
  std::function<double()> clock_;
  CandidateMixer mixer_;
  SpeculationPolicy policy_;
  bool model_failed_ = false;
  std::shared_ptr<DraftRun> on_trial_;

  DraftRuns runs_;               // This step's.
  std::vector<DraftRun*> open_;  // Those of them that get drafts.
  int base_ = 0;
  float floor_ = 0;  // No less likely guess can be worth a row.
  std::deque<Opinion> opinions_;
  std::vector<DraftModel::Question> questions_;
  std::vector<int> ranked_;
  std::vector<DraftTree::Node*> best_;
  std::vector<float> chances_;  // [best_]
};

}  // namespace reasoning_core::draft
