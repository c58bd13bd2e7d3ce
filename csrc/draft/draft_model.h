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

// Runs a step without the engine's mutex, so any run may end meanwhile.
using ExecuteStep = std::function<StepResult&(Backend&, const Step&)>;

// A small model or an EAGLE-3 head, with a paged cache of its own.
//
// A round is begin(), passes and end(). The first pass catches up with the runs' paths, and
// each one asks the model what follows some nodes of their trees.
class DraftModel {
 public:
  static constexpr int kTopTokens = 8;

  struct Question {
    DraftRun* run;
    int node;
    std::vector<TokenLogprob> answer{};  // In the target's ids. Empty if there is none.
    bool asked = false;                  // False if there was no room for it.
  };

  // `target_ids` is [the model's token], and kNoToken for those that the target must not get.
  // It is given no path longer than `window`. `features` is for a head.
  DraftModel(std::unique_ptr<Backend> backend, std::vector<Token> target_ids, int window,
             FeatureStore* features = nullptr);

  bool is_eagle() const { return features_ != nullptr; }
  RadixTree& cache() { return cache_; }
  Backend& backend() { return *backend_; }
  void close() { backend_.reset(); }

  // Moves a draft_cursor that stands at `draft_cursor.length` on by these tokens.
  void follow(DraftCursor& draft_cursor, std::span<const Token> tokens,
              const std::string& cache_namespace);
  // The token of run.reached has been accepted, and followed.
  void keep(DraftRun& run);

  // The rows that it has to run before it can guess. It takes O(pages).
  int rows_behind(const DraftRun& run) const;
  // Gives those of the runs that there is room for.
  std::vector<DraftRun*> begin(std::span<DraftRun* const> runs);
  // Parents precede children. A head needs a parent's output, so it takes no node with its parent.
  // Gives the rows that it ran.
  int ask(std::span<Question> questions, const ExecuteStep& execute);
  void end();

 private:
  // A run in a round. The run has its own hold and pin.
  struct Member {
    DraftRun* run;
    ScheduledRun scheduled;
    bool caught_up = false;
    std::vector<std::vector<float>> outputs{};  // [node], of a head.
  };

  void start_where_features_are(DraftRun& run);
  void restart(DraftRun& run, int first);
  std::span<const float> features_before(const DraftRun& run, int position) const;
  void make_room(int slots);
  int catch_up(Member& member, int& budget);
  int add_guess(Member& member, int node);
  void read_answer(Question& question, StepResult& result, int sample);

  std::unique_ptr<Backend> backend_;
  std::vector<Token> target_ids_;
  int window_;
  FeatureStore* features_;
  int catch_up_rows_;  // In a pass. They take about as long as a step, so streams stay smooth.
  RadixTree cache_;
  StepBuilder builder_;
  std::deque<Member> members_;
  std::unordered_map<const DraftRun*, Member*> by_run_;
};

}  // namespace reasoning_core::draft
