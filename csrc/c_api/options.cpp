#include "c_api/options.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "c_api/boundary.h"
#include "c_api/remote_store.h"
#include "decode/checks.h"

namespace reasoning_core::c_api {
namespace {

constexpr std::size_t kLargestStruct = 4096;
constexpr double kNoBound = std::numeric_limits<double>::quiet_NaN();

// Tagged describes a C struct whose first field is its size. `kFirstSize` is the size that the
// struct had in the first release that had it, which is the smallest size a caller may pass. No
// struct may end in padding, because a field added there would not change the struct's size.
template <class Struct>
struct Tagged;

#define RC_TAGGED(Struct, last_field)                                        \
  template <>                                                                \
  struct Tagged<Struct> {                                                    \
    static constexpr const char* kName = #Struct;                            \
    static constexpr std::size_t kFirstSize =                                \
        offsetof(Struct, last_field) + sizeof(decltype(Struct::last_field)); \
    static_assert(kFirstSize % alignof(Struct) == 0);                        \
  }
// NOLINTBEGIN(bugprone-sizeof-expression)
RC_TAGGED(rc_engine_options, remote_store);
RC_TAGGED(rc_remote_store, unregister_memory);
RC_TAGGED(rc_thinking, wait);
RC_TAGGED(rc_loop_governor, action);
RC_TAGGED(rc_confidence_governor, step);
RC_TAGGED(rc_answer_probe, cue);
RC_TAGGED(rc_value_head, step);
RC_TAGGED(rc_run_options, value_head);
// NOLINTEND(bugprone-sizeof-expression)

template <class Struct>
void check_size(std::size_t size) {
  using Tag = Tagged<Struct>;
  if (size >= Tag::kFirstSize && size <= kLargestStruct) return;
  fail(ErrorCode::kArgument, "an ", Tag::kName, " has ", sizeof(Struct), " bytes, got a size of ",
       size, ". Set it up with ", Tag::kName, "_init and its sizeof.");
}

template <class Struct>
void initialise(Struct* theirs, std::size_t size, const Struct& defaults) {
  check_size<Struct>(size);
  copy_out(&defaults, sizeof defaults, theirs, size);
  theirs->size = size;
}

// Returns the defaults in `ours`, overwritten by the caller's struct. Fields that the caller's
// release lacks keep their defaults. Fields that only the caller's release has must be zero.
template <class Struct>
Struct read(const Struct* theirs, Struct ours) {
  if (!theirs) return ours;
  check_size<Struct>(theirs->size);
  const std::span bytes(reinterpret_cast<const char*>(theirs), theirs->size);
  const std::size_t known = std::min(bytes.size(), sizeof ours);
  if (!std::ranges::all_of(bytes.subspan(known), std::logical_not())) {
    fail(ErrorCode::kArgument, "this ", Tagged<Struct>::kName, " sets a field that version ",
         rc_version(), " of the library does not have");
  }
  std::memcpy(&ours, theirs, known);
  return ours;
}

template <class Enum>
Enum choice(const char* name, std::int64_t value, Enum last) {
  check_range<std::int64_t>(name, value, 0, static_cast<std::int64_t>(last));
  return static_cast<Enum>(value);
}

template <class Count>
std::optional<Count> count_unless_unset(const char* name, std::int64_t value) {
  if (value == RC_UNSET) return std::nullopt;
  if (value < 0 || !std::in_range<Count>(value))
    fail(ErrorCode::kArgument, name, " must be RC_UNSET or from 0 to ",
         std::numeric_limits<Count>::max(), ", got ", value);
  return static_cast<Count>(value);
}

GovernorAction action_of(std::int64_t value) {
  return choice("action", value, GovernorAction::kPrune);
}

std::vector<Token> tokens_of(rc_tokens given, const char* name) {
  const auto ids = list_of(given.ids, given.count, name);
  return {ids.begin(), ids.end()};
}

rc_engine_options engine_defaults() {
  const EngineOptions usual;
  return {.size = 0,
          .device = "auto",
          .disk_cache = nullptr,
          .draft = nullptr,
          .kv_cache_bytes = RC_UNSET,
          .host_cache_bytes = RC_UNSET,
          .disk_cache_bytes = static_cast<std::int64_t>(usual.disk_cache_bytes),
          .threads = RC_UNSET,
          .host_numa_node = RC_UNSET,
          .prefill_chunk = RC_UNSET,
          .max_batch = usual.max_batch,
          .max_queue = usual.max_queue,
          .weights = static_cast<std::int32_t>(usual.weights),
          .kv_dtype = static_cast<std::int32_t>(usual.kv_dtype),
          .draft_weights = static_cast<std::int32_t>(usual.draft_weights),
          .speculation = static_cast<std::int32_t>(usual.speculation),
          .load_floor = RC_UNSET,
          .log = nullptr,
          .log_context = nullptr,
          .remote_store = nullptr,
          .adapter = nullptr,
          .operands = static_cast<std::int64_t>(usual.operands)};
}

rc_remote_store remote_defaults() {
  rc_remote_store store{};
  store.timeout_seconds = EngineOptions().remote_timeout_seconds;
  return store;
}

rc_run_options run_defaults(const Engine& engine) {
  const RunOptions defaults = engine.default_options();
  rc_run_options options{};
  options.seed = defaults.seed;
  options.max_tokens = RC_UNSET;
#define RC_COPY(type, name, ...) options.name = defaults.sampling.name;
  RC_SAMPLING_NUMBERS(RC_COPY)
#undef RC_COPY
  return options;
}

rc_thinking thinking_defaults() {
  rc_thinking thinking{};
  thinking.budget = RC_UNSET;
  thinking.answer_tokens = RC_UNSET;
  return thinking;
}

rc_loop_governor loop_defaults() {
  const LoopGovernor usual;
  return {.size = 0,
          .ngram = usual.ngram,
          .window = usual.window,
          .threshold = usual.threshold,
          .action = RC_ACTION_LAND};
}

rc_confidence_governor confidence_defaults() {
  static const ConfidenceGovernor kUsual;
  return {.size = 0,
          .window = kUsual.window,
          .action = RC_ACTION_LAND,
          .entropy_below = kNoBound,
          .entropy_trend_below = kNoBound,
          .confidence_above = kNoBound,
          .confidence_below = kNoBound,
          .confidence_trend_below = kNoBound,
          .step = kUsual.step.c_str()};
}

rc_answer_probe probe_defaults() {
  const AnswerProbe usual;
  return {.size = 0,
          .every = RC_UNSET,
          .agree = usual.agree,
          .max_tokens = usual.max_tokens,
          .action = RC_ACTION_LAND,
          .cue = {},
          .certainty = usual.certainty};
}

rc_value_head head_defaults() {
  static const ValueHead kUsual;
  return {.size = 0,
          .weights = nullptr,
          .weight_count = 0,
          .bias = kUsual.bias,
          .threshold = kUsual.threshold,
          .layer = kUsual.layer,
          .action = RC_ACTION_LAND,
          .step = kUsual.step.c_str()};
}

Thinking converted(const rc_thinking& given) {
  Thinking thinking;
  thinking.budget = count_unless_unset<int>("the thinking budget", given.budget);
  thinking.minimum = count_unless_unset<int>("the thinking minimum", given.minimum).value_or(0);
  thinking.answer_tokens = count_unless_unset<int>("answer_tokens", given.answer_tokens);
  if (given.open.ids) thinking.open = tokens_of(given.open, "open");
  if (given.close.ids) thinking.close = tokens_of(given.close, "close");
  thinking.lead_in = tokens_of(given.lead_in, "lead_in");
  thinking.wait = tokens_of(given.wait, "wait");
  if (given.wrap_up.ids) thinking.wrap_up = tokens_of(given.wrap_up, "wrap_up");
  return thinking;
}

Governor converted(const rc_loop_governor& given) {
  return LoopGovernor{.ngram = given.ngram,
                      .window = given.window,
                      .threshold = given.threshold,
                      .action = action_of(given.action)};
}

Governor converted(const rc_confidence_governor& given) {
  const auto bound = [](double value) {
    return std::isnan(value) ? std::nullopt : std::optional(value);
  };
  return ConfidenceGovernor{.window = given.window,
                            .entropy_below = bound(given.entropy_below),
                            .entropy_trend_below = bound(given.entropy_trend_below),
                            .confidence_above = bound(given.confidence_above),
                            .confidence_below = bound(given.confidence_below),
                            .confidence_trend_below = bound(given.confidence_trend_below),
                            .step = required(given.step, "step"),
                            .action = action_of(given.action)};
}

Governor converted(const rc_answer_probe& given) {
  return AnswerProbe{.cue = tokens_of(given.cue, "cue"),
                     .every = count_unless_unset<int>("every", given.every),
                     .agree = given.agree,
                     .max_tokens = given.max_tokens,
                     .action = action_of(given.action),
                     .certainty = given.certainty};
}

Governor converted(const rc_value_head& given) {
  const auto weights = list_of(given.weights, given.weight_count, "weights");
  return ValueHead{.weights = {weights.begin(), weights.end()},
                   .bias = given.bias,
                   .layer = given.layer,
                   .threshold = given.threshold,
                   .step = required(given.step, "step"),
                   .action = action_of(given.action)};
}

SamplingOptions sampling_of(const rc_run_options& given) {
  SamplingOptions sampling;
#define RC_COPY(type, name, ...) sampling.name = given.name;
  RC_SAMPLING_NUMBERS(RC_COPY)
#undef RC_COPY
  for (const auto [token, bias] : list_of(given.logit_bias, given.logit_bias_count, "logit_bias"))
    sampling.logit_bias.emplace_back(token, bias);
  return sampling;
}

}  // namespace

void copy_out(const void* ours, std::size_t our_size, void* theirs, std::size_t size) {
  check_range<std::size_t>("the struct's size", size, sizeof(std::int64_t), kLargestStruct);
  std::memset(required(theirs, "the struct"), 0, size);
  std::memcpy(theirs, ours, std::min(our_size, size));
}

Loading from_c(const rc_engine_options* given) {
  const rc_engine_options from = read(given, engine_defaults());
  Loading loading;
  EngineOptions& options = loading.options;
  if (from.device) options.device = from.device;
  if (from.disk_cache) options.disk_cache = from.disk_cache;
  if (from.draft) options.draft = from.draft;
  if (from.adapter) options.adapter = from.adapter;
  options.kv_cache_bytes = count_unless_unset<std::size_t>("kv_cache_bytes", from.kv_cache_bytes);
  options.host_cache_bytes =
      count_unless_unset<std::size_t>("host_cache_bytes", from.host_cache_bytes);
  options.disk_cache_bytes =
      count_unless_unset<std::size_t>("disk_cache_bytes", from.disk_cache_bytes)
          .value_or(options.disk_cache_bytes);
  options.threads = count_unless_unset<int>("threads", from.threads);
  options.host_numa_node = count_unless_unset<int>("host_numa_node", from.host_numa_node);
  options.prefill_chunk = count_unless_unset<int>("prefill_chunk", from.prefill_chunk);
  options.max_batch = from.max_batch;
  options.max_queue = from.max_queue;
  options.weights = choice("weights", from.weights, Precision::kInt4);
  options.kv_dtype = choice("kv_dtype", from.kv_dtype, Precision::kInt8);
  options.draft_weights = choice("draft_weights", from.draft_weights, Precision::kInt4);
  options.operands = choice("operands", from.operands, OperandPrecision::kBfloat16);
  options.speculation = choice("speculation", from.speculation, Speculation::kDraft);
  if (from.load_floor != RC_UNSET) options.load_policy = LoadPolicy{.floor = from.load_floor};
  if (from.remote_store) {
    const rc_remote_store store = read(from.remote_store, remote_defaults());
    options.remote_store = std::make_shared<CallbackStore>(store);
    options.remote_timeout_seconds = store.timeout_seconds;
  }
  if (!from.log) return loading;
  loading.log = [log = from.log, context = from.log_context](std::int32_t level,
                                                             const std::string& message) {
    log(context, level, message.c_str());
  };
  options.on_warning = std::bind_front(loading.log, RC_LOG_WARNING);
  return loading;
}

Sampling from_c(const rc_run_options* given, const Engine& engine) {
  const rc_run_options from = read(given, run_defaults(engine));
  RunOptions options;
  options.sampling = sampling_of(from);
  options.max_tokens = count_unless_unset<int>("max_tokens", from.max_tokens);
  options.min_tokens = from.min_tokens;
  options.ignore_eos = from.ignore_eos != 0;
  options.seed = from.seed;
  for (const char* stop : list_of(from.stop, from.stop_count, "stop"))
    options.stop.emplace_back(required(stop, "a stop string"));
  options.stop_scope = choice("stop_scope", from.stop_scope, StopScope::kAll);
  options.stop_token_ids = tokens_of(from.stop_token_ids, "stop_token_ids");
  options.top_logprobs = from.top_logprobs;
  options.logprobs_mode = choice("logprobs_mode", from.logprobs_mode, LogprobsMode::kProcessed);
  options.priority = from.priority;
  options.signals = from.signals != 0;
  options.thinking = converted(read(from.thinking, thinking_defaults()));
  const auto add = [&](const auto* governor, const auto& defaults) {
    if (governor) options.governors.push_back(converted(read(governor, defaults)));
  };
  add(from.loop, loop_defaults());
  add(from.confidence, confidence_defaults());
  add(from.answer_probe, probe_defaults());
  add(from.value_head, head_defaults());
  return {.options = std::move(options), .index = from.index};
}

}  // namespace reasoning_core::c_api

using namespace reasoning_core::c_api;

rc_status rc_engine_options_init(rc_engine_options* options, size_t size) {
  return guarded([&] { initialise(options, size, engine_defaults()); });
}

rc_status rc_remote_store_init(rc_remote_store* store, size_t size) {
  return guarded([&] { initialise(store, size, remote_defaults()); });
}

rc_status rc_thinking_init(rc_thinking* thinking, size_t size) {
  return guarded([&] { initialise(thinking, size, thinking_defaults()); });
}

rc_status rc_loop_governor_init(rc_loop_governor* governor, size_t size) {
  return guarded([&] { initialise(governor, size, loop_defaults()); });
}

rc_status rc_confidence_governor_init(rc_confidence_governor* governor, size_t size) {
  return guarded([&] { initialise(governor, size, confidence_defaults()); });
}

rc_status rc_answer_probe_init(rc_answer_probe* probe, size_t size) {
  return guarded([&] { initialise(probe, size, probe_defaults()); });
}

rc_status rc_value_head_init(rc_value_head* head, size_t size) {
  return guarded([&] { initialise(head, size, head_defaults()); });
}

rc_status rc_run_options_init(const rc_engine* engine, rc_run_options* options, size_t size) {
  return guarded(
      [&] { initialise(options, size, run_defaults(required(engine, "engine")->engine)); });
}
