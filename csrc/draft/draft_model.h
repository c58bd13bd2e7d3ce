#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "backend/backend.h"
#include "draft/draft_run.h"
#include "draft/features.h"
#include "schedule/step_builder.h"

namespace reasoning_core::draft {

// Runs a step on a backend and returns its result. The engine's mutex is released meanwhile, so any
// run may end during the call.
using ExecuteStep = std::function<StepResult&(Backend&, const Step&)>;

// A drafter that is a neural network: either a small language model, or a "head". A head is an
// EAGLE-3 head or the checkpoint's own MTP head, and reads the target model's hidden states (its
// features). A drafter has its own backend and its own paged KV cache. The Speculator drives it.
//
// It works in one round before each of the target's steps. A round is begin(), some forward passes,
// and end(). The first pass catches up with the runs' paths, by computing the KV that the draft
// model lacks. Each pass predicts the tokens that follow some nodes of the runs' DraftTrees.
class DraftModel {
 public:
  // The model predicts up to this many tokens after each node.
  static constexpr int kTopTokens = 8;

  // Asks a pass for the tokens that may follow one node of a run's DraftTree.
  struct NodeQuery {
    DraftRun* run;
    int node;
    // run_pass() puts the most probable tokens here, as the target's token ids. It may leave none.
    std::vector<TokenLogprob> top_tokens{};
    // run_pass() leaves this false if it had no room for the node's row.
    bool computed = false;
  };

  // `target_ids` maps each of this model's token ids to the target's, or to kNoToken if the token
  // must not be proposed. The model is never run on a path of more than `window` tokens. `features`
  // is given for a head, and is null otherwise.
  DraftModel(std::unique_ptr<Backend> backend, std::vector<Token> target_ids, int window,
             FeatureStore* features = nullptr);

  bool is_head() const { return features_ != nullptr; }
  RadixTree& cache() { return cache_; }
  Backend& backend() { return *backend_; }
  void close() { backend_.reset(); }

  // Extends the cursor's path in this model's cache by `tokens`, which start at the position
  // `draft_cursor.length`. The caller then updates that length. The namespace is used only on the
  // cursor's first call.
  void follow(DraftCursor& draft_cursor, std::span<const Token> tokens,
              const std::string& cache_namespace);
  // Keeps the KV that this model computed for the node `run.reached`. That node's token must have
  // been accepted, and passed to follow().
  void keep(DraftRun& run);

  // Returns how many rows the model has to compute before it can draft for the run. Its time is
  // linear in the pages of the path.
  int rows_behind(const DraftRun& run) const;
  // Starts a round, and returns the runs that take part: those whose paths fit in the window and in
  // this model's cache.
  std::vector<DraftRun*> begin(std::span<DraftRun* const> runs);
  // Runs one forward pass, fills in the queries' results, and returns the number of rows. The first
  // pass of a round has a query for node 0 of each run, and a parent's query must precede its
  // children's. A head needs a parent's output as input, so for a head a node cannot be in
  // the same pass as its parent.
  int run_pass(std::span<NodeQuery> queries, const ExecuteStep& execute);
  void end();

 private:
  // The state of one run during a round. `scheduled` has its own hold and pin on the path, since
  // the run may end during a pass.
  struct RunInRound {
    DraftRun* run;
    ScheduledRun scheduled;
    bool caught_up = false;
    // For a head, this has the output at each node, which is the input for the node's
    // children.
    std::vector<std::vector<float>> outputs{};
  };

  // Restarts a head's path at a later position, if the path has outgrown the window or too
  // many of the features that it needs are missing.
  void start_where_features_are(DraftRun& run);
  // Replaces the run's path in this model's cache by one that starts at the position `first`.
  void restart(DraftRun& run, int first);
  std::span<const float> features_before(const DraftRun& run, int position) const;
  void make_room(int slots);
  // Adds the rows that the run's path lacks, within `budget`. Returns the row of the path's last
  // token, or kNoRow if this pass does not get that far.
  int catch_up(RunInRound& entry, int& budget);
  // Adds the row for a node of the run's DraftTree, and returns it or kNoRow.
  int add_draft(RunInRound& entry, int node);
  void read_result(NodeQuery& query, StepResult& result, int sample);

  std::unique_ptr<Backend> backend_;
  std::vector<Token> target_ids_;
  int window_;
  FeatureStore* features_;
  // This is a pass's budget of rows for catching up. They take about as long as one of the target's
  // steps, so that streams stay smooth.
  int catch_up_rows_;
  RadixTree cache_;
  StepBuilder builder_;
  std::deque<RunInRound> in_round_;
  std::unordered_map<const DraftRun*, RunInRound*> by_run_;
};

}  // namespace reasoning_core::draft
