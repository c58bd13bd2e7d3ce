// What the scheduler asks of a backend, and what comes back. KV is named only by slot, and logits
// stay on the device unless a sample asks for them.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cache/page.h"
#include "reasoning_core/options.h"
#include "reasoning_core/results.h"

namespace reasoning_core {

// The pages that a step reads form a forest, in which a shared page stands once.
struct StepPage {
  Slot slot;
  int parent;  // An earlier entry of Step::pages, or -1 for a sequence's first page.
};

// One token through the model. It attends to positions [0, position] along its page's path.
struct Row {
  Token token;
  int position;
  int page;        // In Step::pages.
  bool writes_kv;  // False to get the output of a cached position again.
};

// A row's KV goes to this slot too, since a draft that branches needs a page for each path.
struct Mirror {
  int row;
  Slot slot;
};

// Copies happen in order, before any row is computed.
struct PageCopy {
  Slot from;
  Slot to;
  int positions;
};

struct TokenCount {
  Token token;
  int after_prompt;  // 0 if it occurs only in the tree's prompt.
};

constexpr Token kNoToken = -1;
constexpr int kNoSample = -1;

// One use of a row's logits. A row may have many. What it points to outlives the step.
struct Sample {
  int row = 0;
  Token forced = kNoToken;  // If set, it is scored and nothing is drawn.
  const SamplingOptions* options = nullptr;
  std::uint64_t noise_key = 0;
  std::span<const TokenCount> seen;        // For the penalties.
  std::span<const std::uint32_t> allowed;  // A bit for each token. Empty allows all.
  int top_logprobs = 0;
  bool all_logprobs = false;
  bool entropy = false;
  // For a draft: an earlier sample, on an earlier row, which has to give this row's token for this
  // sample to count. Drafts with one parent differ in their tokens.
  int parent = kNoSample;
};

// Asks for a row's residual stream as it enters `layer`. One past the last layer is its output.
struct Tap {
  int row;
  int layer;
};

struct Step {
  std::vector<PageCopy> copies;
  std::vector<StepPage> pages;
  std::vector<Row> rows;
  std::vector<Mirror> mirrors;
  std::vector<Sample> samples;
  std::vector<Tap> taps;
  // For an EAGLE head alone, [row][width]: the target's features at the position before each row,
  // or else the head's own output there.
  std::vector<float> inputs;
  bool inputs_are_features = false;

  void clear() {
    copies.clear();
    pages.clear();
    rows.clear();
    mirrors.clear();
    samples.clear();
    taps.clear();
    inputs.clear();
  }
};

// It fills the page in slot 0, which shows what a page costs to compute.
inline Step one_page_step() {
  Step step;
  step.pages.push_back({0, -1});
  for (int position = 0; position < kPageTokens; ++position)
    step.rows.push_back({0, position, 0, true});
  return step;
}

struct SampleResult {
  Token token = kNoToken;  // Stays so if the logits are not finite, or every token is ruled out.
  float logprob = 0;
  std::vector<TokenLogprob> top_logprobs;
  std::vector<float> all_logprobs;
  int next = kNoSample;  // The draft that guessed this token. Drafts off that path have no result.
  float entropy = 0;
};

struct StepResult {
  std::vector<SampleResult> samples;
  std::vector<std::vector<float>> taps;  // [tap][hidden_size]
};

}  // namespace reasoning_core
