// The options of an engine and of its runs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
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

// kAuto keeps the usual precision, which each option below names.
enum class Precision { kAuto, kInt8, kInt4 };

// This is the type that a GPU's matrix products multiply. kAuto takes float16, which is eight times
// as precise, except in a family whose activations overflow it.
enum class OperandPrecision { kAuto, kFloat16, kBfloat16 };

// This says where guesses at the next tokens come from. kAuto uses whichever drafter pays.
enum class Speculation { kAuto, kOff, kSuffix, kDraft };

// Only `device`, `weights`, `kv_dtype`, `operands`, `load_policy` and `adapter` can change a bit of
// the output.
struct EngineOptions {
  // This is "cpu", "cuda" or such as "cuda:1". A list such as "cuda:0,1" splits the model across
  // those GPUs. "auto" takes the first GPU if that can be used, and otherwise the CPU.
  std::string device = "auto";
  // The weights keep the checkpoint's own precision, or are quantised while they load. kInt4 takes
  // at most 5 bits a weight on average, since it keeps the most sensitive matrices at more.
  Precision weights = Precision::kAuto;
  // Keys and values are kept in float16, or in int8 with a scale for each head and position.
  // kInt4 is refused here.
  Precision kv_dtype = Precision::kAuto;
  // By default, the engine takes the cores that the process may use, within its cgroup's quota.
  std::optional<int> threads{};
  // By default, the pool takes a share of the memory that is free once the model is loaded. On a
  // GPU that is nine tenths. On the CPU it is half, which is touched only when it is used.
  std::optional<std::size_t> kv_cache_bytes{};
  // This is host memory for the pages that leave a GPU. By default it is as large as the GPU's
  // pool, within a quarter of the free memory. On the CPU it is simply more pool, and by default
  // none.
  std::optional<std::size_t> host_cache_bytes{};
  std::optional<int> host_numa_node{};
  // If this names a folder, pages that leave memory go there, and later engines find them again.
  std::filesystem::path disk_cache{};
  std::size_t disk_cache_bytes = std::size_t{16} << 30;
  // If there is a store, full pages are published to it, and are looked for there before they are
  // computed.
  std::shared_ptr<RemoteStore> remote_store{};
  // A store that makes no progress for this long is left alone until it answers again.
  double remote_timeout_seconds = 2;
  // One step computes at most this many prompt tokens beside its decoding rows. The default is 128
  // on the CPU and 1,024 on a GPU.
  std::optional<int> prefill_chunk{};
  // At most this many runs advance together. The others wait their turn.
  int max_batch = 256;
  // At most this many runs wait to start. A call that would add more throws kBusy.
  int max_queue = 100'000;
  Speculation speculation = Speculation::kAuto;
  // This may name the folder of a smaller model with the same vocabulary, or of an EAGLE-3 head.
  std::filesystem::path draft{};
  Precision draft_weights = Precision::kInt8;
  std::optional<LoadPolicy> load_policy{};
  // The loading thread calls this often. An exception from it abandons the load.
  std::function<void()> while_loading{};
  // Any thread may call this with a warning, as when the disk fills. It must not call the engine.
  // If it is unset, warnings go to stderr.
  std::function<void(const std::string&)> on_warning{};
  // The loading thread calls this with the share of the model's weights that has been loaded, which
  // rises to 1.
  std::function<void(double)> on_progress{};
  // This may name the folder of a LoRA adapter, which is merged into the weights while they load.
  std::filesystem::path adapter{};
  // The CPU ignores this.
  OperandPrecision operands = OperandPrecision::kAuto;
};

// This is the one table of the numeric sampling options. Each line gives an option's type, name,
// default, lowest value and highest value. The fields of SamplingOptions, the range checks, the
// defaults from generation_config.json, and the conversions for C, Python and the GPU all come from
// it. The limits of a million keep every adjusted logit finite.
//
// A temperature of 0 takes the likeliest token. The filters are off at their defaults. The
// repetition penalty counts the whole path, and the other two count what follows the tree's prompt.
#define RC_SAMPLING_NUMBERS(OPTION)                         \
  OPTION(float, temperature, 1, 0, 1e6F)                    \
  OPTION(int, top_k, 0, 0, std::numeric_limits<int>::max()) \
  OPTION(float, top_p, 1, 0, 1)                             \
  OPTION(float, min_p, 0, 0, 1)                             \
  OPTION(float, repetition_penalty, 1, 1e-6F, 1e6F)         \
  OPTION(float, presence_penalty, 0, -1e6F, 1e6F)           \
  OPTION(float, frequency_penalty, 0, -1e6F, 1e6F)

// The penalties apply first, then the bias and the temperature, and then the filters in the
// table's order.
struct SamplingOptions {
#define RC_FIELD(type, name, usual, lowest, highest) type name = usual;
  RC_SAMPLING_NUMBERS(RC_FIELD)
#undef RC_FIELD
  std::vector<std::pair<Token, float>> logit_bias;
};

// This says whether stop strings are looked for in the answer alone, or in the thinking too.
enum class StopScope { kAnswer, kAll };

// This says which distribution a run's log-probabilities describe. kRaw is the model's own.
// kProcessed is the one that the token was drawn from, after the penalties, the bias, any mask, the
// temperature and the filters. There, a token that was greedy or forced has a log-probability of 0.
enum class LogprobsMode { kRaw, kProcessed };

// This describes a run that is one step of a longer path, as in a search.
struct PathStep {
  // The path may have `path_limit` tokens, and had `path_used` before this run. Thinking lands in
  // time to leave Thinking::answer_tokens of that limit, or else a quarter of it, up to 1,024.
  int path_limit = 0;
  int path_used = 0;
  // Unless it is empty, `end` is one more stop string. It ends the run only after `min_tokens`.
  std::string end{};
  int min_tokens = 0;
};

struct RunOptions {
  SamplingOptions sampling;
  // By default, a run may fill the rest of the context.
  std::optional<int> max_tokens;
  // Neither an end-of-sequence token nor a stop ends the run before it has this many tokens.
  int min_tokens = 0;
  bool ignore_eos = false;
  std::uint64_t seed = 0;
  // There may be at most 64 stop strings, of at most 256 bytes of UTF-8 each.
  std::vector<std::string> stop;
  StopScope stop_scope = StopScope::kAnswer;
  std::vector<Token> stop_token_ids;
  // Only generate() takes the next two options. The first leaves in the text the stop that ended
  // the run, and the second leaves the special tokens. An end-of-sequence token needs both to stay.
  bool keep_stop = false;
  bool keep_special_tokens = false;
  // The output has this many of the likeliest tokens at each position, up to 1,024.
  int top_logprobs = 0;
  // If this is set, generate() scores the prompt too, with this many of the likeliest tokens.
  std::optional<int> prompt_logprobs;
  // A higher priority goes first within its namespace. One level is worth 1,024 steps of waiting.
  int priority = 0;
  // This records each token's entropy and confidence, as a ConfidenceGovernor also does.
  bool signals = false;
  Thinking thinking;
  // The first governor to fire acts. There may be 16, with one LoopGovernor and one AnswerProbe.
  std::vector<Governor> governors;
  // The constraint must be in its state before any token. A child goes on with an answer that its
  // parent began under a constraint, but starts afresh after given tokens. A constraint cannot go
  // with min_tokens, ignore_eos or a lead_in.
  std::shared_ptr<const Constraint> constraint;
  // Some models, such as gpt-oss, put a header before each part of a reply. The engine then feeds
  // the answer's header, and the constraint applies to what follows. With this option, the
  // constraint applies to the headers too, as one for tool calls must.
  bool constrains_headers = false;
  std::optional<PathStep> step{};
  // This applies to `logprobs` and `top_logprobs`. A prompt's and the signals are always raw.
  LogprobsMode logprobs_mode = LogprobsMode::kRaw;
  // This records the experts that each position chose. In generate(), it covers the prompt too,
  // which is then computed even if it is cached.
  bool routed_experts = false;
};

// This is one of a model's tensors, in the memory of the host or of a GPU.
struct NamedTensor {
  // This is the tensor's name in transformers, such as "model.embed_tokens.weight".
  std::string name;
  // This points to a DLTensor of DLPack. Its data must not change during the call that reads it.
  const void* dl_tensor = nullptr;
};

struct UpdateOptions {
  // Tokens that the new weights draw record this number. By default it rises by 1.
  std::optional<int> version{};
  // The calling thread calls this often while it checks the tensors. An exception from it abandons
  // the update, which has then changed nothing.
  std::function<void()> while_checking{};
};

}  // namespace reasoning_core
