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

// The drafters that a Speculator uses. Any of them may be absent.
struct Drafters {
  std::unique_ptr<SuffixDrafter> suffix{};
  // This is set if `model` is an EAGLE-3 or MTP head.
  std::unique_ptr<FeatureStore> features{};
  std::unique_ptr<DraftModel> model{};
  // This returns the time in seconds. Tests set it to simulate costs, and it is otherwise left
  // empty for the real clock.
  std::function<double()> clock{};
};

// The engine's entry point to speculative decoding. It grows a tree of drafts for each run, and
// chooses the drafts that the target model verifies. Nothing here can change a token, only how soon
// it comes. The caller holds the engine's mutex.
//
// For each step, the engine calls propose(), choose(), accept() for each token that a run takes,
// record_step() and end_step(). `base` is always the number of rows that the step has without
// drafts.
class Speculator {
 public:
  // `free_rows` is about how many rows a step can have before its time starts to rise, and `costs`
  // are the target model's.
  Speculator(Drafters drafters, int free_rows, const ModelCosts& costs);

  bool has_drafter() const { return suffix_ || model_; }
  double now() const { return clock_(); }
  // Returns the draft model's cache, or null if there is no draft model.
  RadixTree* model_cache() { return model_ ? &model_->cache() : nullptr; }
  // Counts the slots that this step's drafts have borrowed from the draft model's cache.
  int slots_held() const;
  // Returns the draft model's backend, or null if there is no draft model.
  Backend* model_backend() { return model_ ? &model_->backend() : nullptr; }
  // Drops the draft model's KV and the target's features. The runs' paths stay.
  void drop_computed();
  FeatureStore* features() { return features_.get(); }
  // Returns whether a step with this many runs should put its rows' features in features().
  bool wants_features(int runs) const;
  void set_features(std::unique_ptr<FeatureStore> features) { features_ = std::move(features); }

  // Brings the draft cursor to the end of `path`, and returns the context there. The drafters read
  // the tokens on the way as given text, such as a prompt, and not as output.
  Context follow(DraftCursor& draft_cursor, const Scope& scope, const std::string& cache_namespace,
                 Cursor path);

  // Grows the DraftTree of each run, before the step is scheduled. The step is expected to have
  // `base` rows, or one for each run if that is more. `execute` runs the draft model's passes.
  void propose(DraftRuns runs, int base, const ExecuteStep& execute);
  // Sets `chosen` on the nodes that are worth verifying, at most `most_rows` of them in all.
  void choose(std::span<DraftRun* const> runs, int base, int most_rows);
  // Tells the drafters that the run has taken `token`, whether or not it was a draft. The caller
  // has already advanced the run's `path` and `path_hash`.
  void accept(DraftRun& run, Token token);
  // Records that a step with `drafts` rows of drafts took `seconds`, and how many of them were
  // accepted.
  void record_step(int base, int drafts, int accepted, double seconds);
  // Clears the step's trees, and frees the slots that they borrowed.
  void end_step();

  // Makes the suffix drafter forget past outputs, and evicts the draft model's cached pages.
  void forget();
  // Cleans up after the draft model has thrown, and stops using it for good.
  void give_up_model();
  // Calls Backend::abandon() on the draft model's backend, when the engine is closing.
  void abandon();
  // Frees the drafters' memory. No run may be left.
  void close();

 private:
  // The prediction of one node's children, which is kept so that accept() can learn from it.
  // `candidates` mixes both drafters, and `suffix_best` is the suffix drafter's own choice.
  struct Prediction {
    Candidates candidates;
    Token suffix_best;
  };

  void grow_suffixes();
  // Returns the runs that the draft model should draft for in this step.
  std::vector<DraftRun*> runs_for_model();
  // Continues or starts a trial of the draft model on one run, if the policy allows, and sets
  // on_trial_.
  void try_model_on_one();
  void run_model_passes(std::span<DraftRun* const> runs, const ExecuteStep& execute);
  // Fills queries_ with the nodes whose children are probable enough to repay their rows. Returns
  // the number of tokens that a pass over those nodes is expected to gain.
  double list_queries(std::span<DraftRun* const> runs, bool first_pass);
  void apply_result(const DraftModel::NodeQuery& query);
  // Fills ranked_nodes_ with the runs' most probable drafts, best first, and returns how many of
  // them are worth verifying.
  int rank_all(std::span<DraftRun* const> runs, int base, int most_rows);

  std::unique_ptr<SuffixDrafter> suffix_;
  std::unique_ptr<FeatureStore> features_;
  std::unique_ptr<DraftModel> model_;
  std::function<double()> clock_;
  CandidateMixer mixer_;
  SpeculationPolicy policy_;
  bool model_failed_ = false;
  // While the draft model does not pay, it drafts for this run alone, or for none if this is null.
  std::shared_ptr<DraftRun> on_trial_;

  // These runs were given to propose() for this step.
  DraftRuns runs_;
  // These are the members of runs_ that get drafts.
  std::vector<DraftRun*> drafting_;
  int base_ = 0;
  // In this step, a draft with a lower probability cannot be worth a row.
  float min_probability_ = 0;
  std::deque<Prediction> predictions_;
  std::vector<DraftModel::NodeQuery> queries_;
  std::vector<int> ranked_;
  std::vector<DraftTree::Node*> ranked_nodes_;
  // These are the probabilities of the first nodes in ranked_nodes_.
  std::vector<float> probabilities_;
};

}  // namespace reasoning_core::draft
