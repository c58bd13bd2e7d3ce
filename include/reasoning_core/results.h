// These are the plain structs that the engine returns: the output of nodes and runs, and the
// engine's statistics. governors.h defines the terms "governor" and "to land".
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "reasoning_core/options.h"

namespace reasoning_core {

// A FinishReason says why a run ended. kCapacity means that its path outgrew the KV cache.
enum class FinishReason { kEos, kStop, kLength, kCancelled, kPruned, kCapacity };
// A ThinkingEnd says why a thought closed. docs/thinking.md lists the causes of each value.
enum class ThinkingEnd { kNatural, kBudget, kLoop, kConverged, kRequested, kLoad };
// A GovernorKind names the limit or the governor that landed, stopped or pruned a run.
enum class GovernorKind { kBudget, kLoop, kConfidence, kAnswerProbe, kValueHead, kQuota, kLoad };

struct TokenLogprob {
  Token token;
  float logprob;
};

struct Usage {
  // This counts the tokens on the path that this run did not sample.
  int prompt_tokens = 0;
  // This counts the prompt tokens that the run did not have to compute.
  int cached_tokens = 0;
  int completion_tokens = 0;
  // This counts the completion tokens that are thinking, without the thinking markers.
  int reasoning_tokens = 0;
  // This counts the tokens that an AnswerProbe decoded. They are not among the completion tokens.
  int probe_tokens = 0;
};

// A Markup is an answer as the model wrote it, for reading tool calls from. Beside the answer's
// text, it has the special tokens and the headers that calls are often made of. It has no thinking
// and no end-of-sequence token.
struct Markup {
  std::string text;
  // This says, for each byte of `text`, whether the byte is also in the answer's text.
  std::vector<bool> shown;
  // This is true if an end-of-sequence token follows the text, which so was not cut off.
  bool ends_turn = false;
};

// These are the experts that some consecutive positions chose in a mixture.
struct RoutedExperts {
  static constexpr std::int16_t kNone = -1;

  int layers = 0;
  int choices = 0;
  // This is [position][layer][choice], with the best choice first. A layer without experts has
  // kNone.
  std::vector<std::int16_t> ids;
};

// An Output describes one node's own tokens, without those of its ancestors. All its text is valid
// UTF-8.
struct Output {
  std::vector<Token> tokens;
  // These are the log-probabilities of `tokens`, as RunOptions::logprobs_mode defines them. The
  // list is empty for a prompt or an append.
  std::vector<float> logprobs;
  // This has the version of the weights that drew each token, and is empty when `logprobs` is.
  std::vector<int> weight_versions;
  // If RunOptions::routed_experts is set, the first has the position that drew each token, which is
  // the one before it. For a request, the second has all the positions before those.
  RoutedExperts routed_experts, prompt_routed_experts;
  // If RunOptions::top_logprobs is above 0, this has the likeliest tokens at each position, as
  // [token][rank].
  std::vector<std::vector<TokenLogprob>> top_logprobs;
  // If RunOptions::prompt_logprobs is set, this has a list for each token of the prompt except the
  // first. Each list has the likeliest tokens at that position, followed by the prompt's own token
  // if it is not among them.
  std::vector<std::vector<TokenLogprob>> prompt_logprobs;
  // If signals were requested, `entropies` and `confidences` describe the distribution at each
  // token. Entropy is in nats. Confidence is minus the mean of the 20 largest log-probabilities.
  std::vector<float> entropies;
  std::vector<float> confidences;
  // These are the indices in `tokens` of those that a governor fed in place of sampling.
  std::vector<int> forced_indices;
  // `text` is the answer and `reasoning` is the thinking. The answer is cut at a stop.
  std::string text;
  std::string reasoning;
  // This has the thinking and the answer in their original order, with the markers, and is cut at a
  // stop.
  std::string text_with_reasoning;
  // This is the text of all the tokens, including markers, special tokens and stops.
  std::string raw_text;
  Markup markup;
  // The seed is unset for a prompt or an append.
  std::optional<std::uint64_t> seed;
  // This is set only if a sampling run ended at this node.
  std::optional<FinishReason> finish_reason;
  // This is set only if a thought closed within this node.
  std::optional<ThinkingEnd> thinking_end;
  // This is the last governor that landed, stopped or pruned the run, if any did.
  std::optional<GovernorKind> governor;
  Usage usage;
};

// A Delta is one piece of a run's stream, as Run::read() returns it. Concatenating a field over all
// the pieces yields the Output field of the same name.
struct Delta {
  std::string text;
  std::string reasoning;
  std::string text_with_reasoning;
  Markup markup;
  std::vector<Token> tokens;
  std::vector<float> logprobs;
  std::vector<std::vector<TokenLogprob>> top_logprobs;
  // This is true if the run has ended without an error, so that no more output will follow.
  bool last = false;
};

// A ReadPosition records how much of a run's stream one reader has read. Run::read() advances it.
struct ReadPosition {
  std::size_t tokens = 0;
  std::size_t bytes = 0;
};

// Stats is a snapshot of the engine's counters. A page is the unit of the KV cache, and a tier is a
// place that stores pages: the device, the host, the disk or the remote store. The counts of live
// and cached pages are sums over the device, the host and the disk, so a page is counted once for
// each of those tiers that has it.
struct Stats {
  // A live page is held by a node or a run. A cached page is held by neither, and is kept for
  // reuse. Windows and recurrent states count as the pages that they fill, and are live only while
  // a running run needs them.
  std::int64_t pages_live = 0;
  std::int64_t pages_cached = 0;
  std::int64_t pages_free = 0;
  // `page_tokens` and `page_bytes` are the size of one page.
  std::int64_t page_tokens = 0;
  std::int64_t page_bytes = 0;
  std::int64_t pages_copied = 0;
  std::int64_t pages_evicted = 0;
  // This counts the token positions for which the model computed KV that was kept.
  std::int64_t tokens_computed = 0;
  // This counts the computed tokens that replaced KV which had been evicted from a live page.
  std::int64_t tokens_recomputed = 0;
  // This counts the tokens that had their KV, but were computed again to bring back a window or a
  // recurrent state.
  std::int64_t tokens_replayed = 0;
  // This is the sum of Usage::cached_tokens over all runs.
  std::int64_t tokens_cached = 0;
  std::int64_t tokens_generated = 0;
  std::int64_t steps = 0;
  std::int64_t suspensions = 0;
  std::int64_t runs_running = 0;
  std::int64_t runs_waiting = 0;

  // These count the speculative draft tokens that the model was asked to verify, and those it
  // accepted.
  std::int64_t draft_tokens_proposed = 0;
  std::int64_t draft_tokens_accepted = 0;
  // This counts the live pages in the separate KV cache of the draft model or EAGLE-3 head.
  std::int64_t draft_pages_live = 0;

  // For each tier, `_bytes` is how much the tier holds, and `_hits` counts the pages that runs
  // found there when they started or resumed.
  std::int64_t device_bytes = 0;
  std::int64_t device_bytes_live = 0;
  std::int64_t device_hits = 0;
  std::int64_t host_bytes = 0;
  std::int64_t host_bytes_live = 0;
  std::int64_t host_hits = 0;
  std::int64_t disk_bytes = 0;
  // This counts every page that was read from the disk, including those that were prefetched.
  std::int64_t disk_hits = 0;
  std::int64_t disk_bytes_written = 0;
  // This counts the pages that were damaged, or could not be read or written.
  std::int64_t disk_errors = 0;
  std::int64_t transfers_pending = 0;
  // This is 1 while there is a remote store that responds and is fast enough, and 0 otherwise.
  std::int64_t remote_available = 0;
  std::int64_t remote_hits = 0;
  std::int64_t remote_bytes_written = 0;
  // This counts the store's outages, and the pages that were damaged or that it refused.
  std::int64_t remote_errors = 0;

  // This is 0 for the weights that were loaded, and is then set by Engine::update_weights().
  std::int64_t weight_version = 0;
  // These are 1 between pause() and resume(), and between sleep() and wake(). Otherwise they are 0.
  std::int64_t paused = 0;
  std::int64_t asleep = 0;
};

// A Histogram counts durations in seconds. counts[i] is the number of durations that are at most
// kBounds[i] and exceed every earlier bound, so the counts are not cumulative. The last count is
// the number of durations that exceed all the bounds.
struct Histogram {
  static constexpr std::array kBounds{0.001, 0.0025, 0.005, 0.01,  0.025,  0.05,   0.1,
                                      0.25,  0.5,    1.0,   2.5,   5.0,    10.0,   25.0,
                                      50.0,  100.0,  250.0, 500.0, 1000.0, 2500.0, 5000.0};
  std::array<std::int64_t, kBounds.size() + 1> counts{};
  double sum = 0;
};

// Latencies covers all the sampling runs since the engine was created.
struct Latencies {
  // This measures the time until a run first gets a place in the batch.
  Histogram queue;
  // This measures the time from when a run first gets a place in the batch until its first token.
  Histogram prefill;
  // This measures the time from a run's first token to its last. It leaves out runs that were
  // cancelled or pruned.
  Histogram decode;
  // This measures the time between consecutive steps that produce tokens for a run.
  Histogram between_tokens;
};

// EngineInfo describes the loaded model and the resources that the engine has for it.
struct EngineInfo {
  std::string architecture;
  // The device is "cpu", or a GPU such as "cuda:0".
  std::string device;
  // Engines with equal arithmetic ids produce bit-identical results from the same checkpoint.
  std::string arithmetic_id;
  int threads = 0;
  int context_length = 0;
  // This is the number of rows in the output matrix, which may exceed the tokenizer's number of
  // ids.
  int vocab_size = 0;
  int hidden_size = 0;
  int layers = 0;
  std::size_t weight_bytes = 0;
  // On the CPU, this size includes the host cache.
  std::size_t kv_cache_bytes = 0;
  std::size_t host_cache_bytes = 0;
  std::size_t disk_cache_bytes = 0;
};

}  // namespace reasoning_core
