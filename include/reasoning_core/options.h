#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "reasoning_core/constraint.h"
#include "reasoning_core/governors.h"
#include "reasoning_core/remote_store.h"
#include "reasoning_core/token.h"

namespace reasoning_core {

enum class Precision { kAuto, kInt8 };

// Where guesses at the next tokens come from. kAuto uses whichever drafter pays at each step.
enum class Speculation { kAuto, kOff, kSuffix, kDraft };

// Only the device, `weights`, `kv_dtype` and `load_policy` change any bit of the output.
struct EngineOptions {
  // "cpu", "cuda" or such as "cuda:1". "auto" is the first GPU if it can be used, or else the CPU.
  std::string device = "auto";
  Precision weights = Precision::kAuto;   // The checkpoint's own, or quantised while loading.
  Precision kv_dtype = Precision::kAuto;  // float16, or int8 with a scale a head and position.
  // Unset: the cores that the process may use, within its cgroup's quota.
  std::optional<int> threads{};
  // Unset: of the memory that is free once the model is loaded, half on the CPU, where it is
  // touched only when used, and nine tenths on a GPU.
  std::optional<std::size_t> kv_cache_bytes{};
  // Host memory for pages that leave a GPU. Unset: as much as the GPU's pool, within a quarter of
  // the free memory. On the CPU it is simply more pool, and unset is none.
  std::optional<std::size_t> host_cache_bytes{};
  std::optional<int> host_numa_node{};
  // A folder for pages that leave memory, which later engines find again. Empty: none.
  std::filesystem::path disk_cache{};
  std::size_t disk_cache_bytes = std::size_t{16} << 30;
  // Full pages are published there, and looked for there before they are computed. Null: none.
  std::shared_ptr<RemoteStore> remote_store{};
  // A store that makes no progress for so long is left alone until it answers again.
  double remote_timeout_seconds = 2;
  // The most prompt tokens that one step computes beside its decoding rows. Unset: 128 on the CPU
  // and 1,024 on a GPU.
  std::optional<int> prefill_chunk{};
  // The most runs that advance together. The others wait their turn.
  int max_batch = 256;
  // The most runs that wait to start. A call that would add more throws kBusy.
  int max_queue = 100'000;
  Speculation speculation = Speculation::kAuto;
  // The folder of a smaller model with the same vocabulary, or of an EAGLE-3 head. Empty: none.
  std::filesystem::path draft{};
  Precision draft_weights = Precision::kInt8;
  std::optional<LoadPolicy> load_policy{};
  // Called often on the loading thread. An exception from it abandons the load.
  std::function<void()> while_loading{};
  // Called from any thread, as when the disk fills. It must not call the engine. Unset: they go to
  // stderr.
  std::function<void(const std::string&)> on_warning{};
};

// Applied in this order: penalties, bias, temperature, top_k, top_p, min_p.
struct SamplingOptions {
  float temperature = 1;  // 0 takes the likeliest token.
  int top_k = 0;          // 0 is off.
  float top_p = 1;        // 1 is off.
  float min_p = 0;
  float repetition_penalty = 1;  // Over the whole path.
  float presence_penalty = 0;    // These two: over the path after the tree's prompt.
  float frequency_penalty = 0;
  std::vector<std::pair<Token, float>> logit_bias;
};

enum class StopScope { kAnswer, kAll };

// For a run that is one step of a longer path, as in a search.
struct PathStep {
  // The path may have `path_limit` tokens, and had `path_used` before this run. Thinking lands in
  // time to leave answer_tokens of that limit, or else a quarter of it, up to 1,024.
  int path_limit = 0;
  int path_used = 0;
  // One more stop string, which ends the run only once it has `min_tokens`. Empty: none.
  std::string end{};
  int min_tokens = 0;
};

struct RunOptions {
  SamplingOptions sampling;
  std::optional<int> max_tokens;  // Unset: the rest of the context.
  int min_tokens = 0;             // No end-of-sequence token or stop ends the run sooner.
  bool ignore_eos = false;
  std::uint64_t seed = 0;
  std::vector<std::string> stop;  // UTF-8; at most 64, of at most 256 bytes each.
  StopScope stop_scope = StopScope::kAnswer;
  std::vector<Token> stop_token_ids;
  // These two are for generate() alone. They leave in the text the stop that ended the run, and the
  // special tokens. An end-of-sequence token that ends the run needs both.
  bool keep_stop = false;
  bool keep_special_tokens = false;
  int top_logprobs = 0;  // At most 1,024.
  // For generate() alone: scores the prompt too, with this many of the likeliest at each position.
  std::optional<int> prompt_logprobs;
  // Higher goes first within its namespace. One level is worth 1,024 steps of waiting.
  int priority = 0;
  bool signals = false;  // Records entropies and confidences, as a ConfidenceGovernor also does.
  Thinking thinking;
  // The first to fire acts. At most 16, with one LoopGovernor and one AnswerProbe.
  std::vector<Governor> governors;
  // In its state before any token. A child goes on with an answer that its parent began under one,
  // and after given tokens it starts afresh. Not with min_tokens, ignore_eos or a lead_in.
  std::shared_ptr<const Constraint> constraint;
  std::optional<PathStep> step{};
};

}  // namespace reasoning_core
