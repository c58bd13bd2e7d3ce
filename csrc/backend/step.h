// What the scheduler asks of a backend, and what comes back. KV is named only by slot, and logits
// stay on the device unless a sample asks for them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cache/page.h"
#include "cache/part_sizes.h"
#include "reasoning_core/options.h"
#include "reasoning_core/results.h"

namespace reasoning_core {

constexpr int kNoPart = -1;

// The pages that a step reads form a forest, in which a shared page stands once.
struct StepPage {
  Slot slot;
  // This is an earlier entry of Step::pages, or -1 for a path's first page.
  int parent;

  // The slots of the page's two parts start at these entries of Step::part_slots.
  //
  // A page within a row's window has a recent part. In a model without windows, a page that lacks
  // one has rows from its first position on. If a page with rows follows one whose state is missing
  // or is to be written, the backend folds that page's positions into the state before it.
  int recent = kNoPart;
  int state = kNoPart;
  // The recent part has this many positions once the step's copies are made. Rows write the rest.
  int recorded = 0;
  // If this is set, the step writes the state. Otherwise it is there already.
  bool writes_state = false;
};

// A row is one token that goes through the model. It attends to positions [0, position] along its
// page's path.
struct Row {
  Token token;
  int position;
  // This is an index into Step::pages.
  int page;
  // This is false for a row that only computes the output of a cached position again.
  bool writes_kv;
};

// A mirror sends a row's KV to a further slot, since a draft tree needs a page for each path.
struct Mirror {
  int row;
  Slot slot;
};

// This does the same for the recent part of one of Step::pages.
struct RecentMirror {
  int row;
  int page;
};

// A copy takes the first `positions` of a page. Copies happen in order, before any row is computed.
struct PageCopy {
  Slot from;
  Slot to;
  int positions;
};

// This says that a token is on a path, for the penalties.
struct TokenCount {
  Token token;
  // The token occurs this many times after the tree's prompt.
  int after_prompt;
};

constexpr Token kNoToken = -1;
constexpr int kNoSample = -1;

// A sample is one use of a row's logits, and a row may have many. Whatever a sample points to must
// outlive the step.
struct Sample {
  int row = 0;
  // If this is set, the token is scored and nothing is drawn.
  Token forced = kNoToken;
  const SamplingOptions* options = nullptr;
  // The draw's random numbers are a hash of this key and of each candidate token.
  std::uint64_t noise_key = 0;
  std::span<const TokenCount> seen;
  // This has a bit for each token that may be drawn. If it is empty, every token may be.
  std::span<const std::uint32_t> allowed;
  // These three ask for more of the model's own distribution, before any penalty or filter.
  int top_logprobs = 0;
  bool all_logprobs = false;
  bool entropy = false;
  // A sample on a draft's row has a parent, which is an earlier sample on an earlier row. It counts
  // only if the parent draws this row's token. The drafts of one parent differ in their tokens.
  int parent = kNoSample;
  // If this is set and a token is drawn, its log-probability is that of LogprobsMode::kProcessed.
  // The result then also ranks `top_processed` tokens in that way.
  bool processed = false;
  int top_processed = 0;
  bool routed_experts = false;
};

// A tap asks for a row's residual stream as it enters `layer`. The layer after the last stands for
// the last one's output.
struct Tap {
  int row;
  int layer;
};

// A step is one forward pass of the model.
struct Step {
  std::vector<PageCopy> copies;
  // These copy whole slots of recent parts.
  std::vector<PageCopy> part_copies;
  std::vector<StepPage> pages;
  std::vector<Slot> part_slots;
  std::vector<Row> rows;
  std::vector<Mirror> mirrors;
  std::vector<RecentMirror> recent_mirrors;
  std::vector<Sample> samples;
  std::vector<Tap> taps;
  // Only an EAGLE or MTP head has inputs, of the shape [row][width]. They are the target's features
  // at the position before each row, or else the head's own output there.
  std::vector<float> inputs;
  bool inputs_are_features = false;

  bool is_empty() const { return rows.empty() && copies.empty() && part_copies.empty(); }

  void clear() {
    part_copies.clear();
    part_slots.clear();
    recent_mirrors.clear();
    copies.clear();
    pages.clear();
    rows.clear();
    mirrors.clear();
    samples.clear();
    taps.clear();
    inputs.clear();
  }
};

// Returns a step that fills the page in slot 0, with any recent part in the slots after it. Timing
// it shows what a page costs to compute.
inline Step one_page_step(const PartSizes& parts = {}) {
  Step step;
  step.pages.push_back({.slot = 0, .parent = -1, .recent = parts.any() ? 0 : kNoPart});
  for (Slot slot = 1; slot <= parts.recent_slots; ++slot) step.part_slots.push_back(slot);
  for (int position = 0; position < kPageTokens; ++position)
    step.rows.push_back({0, position, 0, true});
  return step;
}

struct SampleResult {
  // There is no token if the logits are not finite, or if every token is ruled out.
  Token token = kNoToken;
  float logprob = 0;
  std::vector<TokenLogprob> top_logprobs;
  std::vector<float> all_logprobs;
  // This is the sample of the draft that guessed the token. Drafts off that path have no result.
  int next = kNoSample;
  float entropy = 0;
  std::vector<TokenLogprob> top_processed{};
  RoutedExperts routed_experts{};
};

struct StepResult {
  std::vector<SampleResult> samples;
  std::vector<std::vector<float>> taps;  // [tap][hidden_size]
};

}  // namespace reasoning_core
