#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "reasoning_core/options.h"

namespace reasoning_core {

enum class FinishReason { kEos, kStop, kLength, kCancelled, kPruned, kCapacity };
enum class ThinkingEnd { kNatural, kBudget, kLoop, kConverged, kRequested, kLoad };
enum class GovernorKind { kBudget, kLoop, kConfidence, kAnswerProbe, kValueHead, kQuota, kLoad };

struct TokenLogprob {
  Token token;
  float logprob;
};

struct Usage {
  int prompt_tokens = 0;  // The tokens on the path that this run did not sample.
  int cached_tokens = 0;  // Those of them that it did not have to compute.
  int completion_tokens = 0;
  int reasoning_tokens = 0;  // Those of them that are thinking, without its markers.
  int probe_tokens = 0;      // Decoded by an AnswerProbe, beside the completion.
};

// One node's own tokens. All text is valid UTF-8.
struct Output {
  std::vector<Token> tokens;
  // The model's own, before temperature and filters. Empty for tokens that were given.
  std::vector<float> logprobs;
  std::vector<std::vector<TokenLogprob>> top_logprobs;  // [token][rank], if asked for.
  // If asked for, for each of the prompt's tokens but the first: the likeliest in its place, and
  // then itself if it is not among them.
  std::vector<std::vector<TokenLogprob>> prompt_logprobs;
  // If asked for, of each token's distribution: its entropy in nats, and minus the mean of its 20
  // largest log-probabilities.
  std::vector<float> entropies;
  std::vector<float> confidences;
  std::vector<int> forced_indices;  // Of the tokens that a governor fed in place of sampling.
  std::string text;                 // The answer, cut at a stop.
  std::string reasoning;
  std::string text_with_reasoning;            // Both as they came, with the markers, cut at a stop.
  std::string raw_text;                       // With markers, special tokens and stops.
  std::optional<std::uint64_t> seed;          // Unset for tokens that were given.
  std::optional<FinishReason> finish_reason;  // Unset unless a run ended here.
  std::optional<ThinkingEnd> thinking_end;    // Set if thinking closed here.
  std::optional<GovernorKind> governor;       // The last that landed, stopped or pruned the run.
  Usage usage;
};

// A piece of a stream. The pieces join to the Output's fields of the same names.
struct Delta {
  std::string text;
  std::string reasoning;
  std::string text_with_reasoning;
  std::vector<Token> tokens;
  std::vector<float> logprobs;
  std::vector<std::vector<TokenLogprob>> top_logprobs;
  bool last = false;
};

// How far one reader has come in a stream.
struct ReadPosition {
  std::size_t tokens = 0;
  std::size_t bytes = 0;
};

// Pages are counted over all tiers, once for each tier that has them.
struct Stats {
  std::int64_t pages_live = 0;    // Held by a node or a run.
  std::int64_t pages_cached = 0;  // Kept for reuse.
  std::int64_t pages_free = 0;
  std::int64_t page_tokens = 0;
  std::int64_t page_bytes = 0;
  std::int64_t pages_copied = 0;
  std::int64_t pages_evicted = 0;
  std::int64_t tokens_computed = 0;    // Rows that wrote KV that was kept.
  std::int64_t tokens_recomputed = 0;  // Those of them that replaced KV evicted from a live page.
  std::int64_t tokens_cached = 0;      // The sum of Usage::cached_tokens.
  std::int64_t tokens_generated = 0;
  std::int64_t steps = 0;
  std::int64_t suspensions = 0;
  std::int64_t runs_running = 0;
  std::int64_t runs_waiting = 0;

  // Guesses that the model was asked to verify, and those that were right.
  std::int64_t draft_tokens_proposed = 0;
  std::int64_t draft_tokens_accepted = 0;
  std::int64_t draft_pages_live = 0;  // In the draft model's or head's own cache.

  // What each tier holds, and the pages that a run found there when it started or resumed.
  std::int64_t device_bytes = 0;
  std::int64_t device_bytes_live = 0;
  std::int64_t device_hits = 0;
  std::int64_t host_bytes = 0;
  std::int64_t host_bytes_live = 0;
  std::int64_t host_hits = 0;
  std::int64_t disk_bytes = 0;
  std::int64_t disk_hits = 0;  // Pages read, ahead of need or not.
  std::int64_t disk_bytes_written = 0;
  std::int64_t disk_errors = 0;  // Pages that were damaged, or could not be read or written.
  std::int64_t transfers_pending = 0;
  std::int64_t remote_available = 0;  // 1 while there is a store that answers and is fast enough.
  std::int64_t remote_hits = 0;
  std::int64_t remote_bytes_written = 0;
  std::int64_t remote_errors = 0;  // Outages, and pages that were damaged or refused.
};

// Durations in seconds. counts[i] is of those up to kBounds[i] that exceed the bound before it, and
// the last count is of those that exceed every bound.
struct Histogram {
  static constexpr std::array kBounds{0.001, 0.0025, 0.005, 0.01,  0.025,  0.05,   0.1,
                                      0.25,  0.5,    1.0,   2.5,   5.0,    10.0,   25.0,
                                      50.0,  100.0,  250.0, 500.0, 1000.0, 2500.0, 5000.0};
  std::array<std::int64_t, kBounds.size() + 1> counts{};
  double sum = 0;
};

// Of the runs that sample, since the engine was made.
struct Latencies {
  Histogram queue;           // Until a run first has a place in the batch.
  Histogram prefill;         // From then until its first token.
  Histogram decode;          // From then until its last, if it was not cancelled or pruned.
  Histogram between_tokens;  // From one step that gives a run tokens to the next that does.
};

struct EngineInfo {
  std::string architecture;
  std::string device;         // "cpu", or such as "cuda:0".
  std::string arithmetic_id;  // Engines with equal ids give equal bits for one checkpoint.
  int threads = 0;
  int context_length = 0;
  int vocab_size = 0;  // Rows of the output matrix, which may exceed the tokenizer's ids.
  int hidden_size = 0;
  int layers = 0;
  std::size_t weight_bytes = 0;
  std::size_t kv_cache_bytes = 0;  // On the CPU, it includes the host cache.
  std::size_t host_cache_bytes = 0;
  std::size_t disk_cache_bytes = 0;
};

}  // namespace reasoning_core
