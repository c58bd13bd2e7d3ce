#include "c_api/results.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace reasoning_core::c_api {
namespace {

// Each C enum lists the values of the matching C++ enum in order, after a first value for "none".
static_assert(RC_FINISH_CAPACITY == 1 + static_cast<int>(FinishReason::kCapacity));
static_assert(RC_THINKING_END_LOAD == 1 + static_cast<int>(ThinkingEnd::kLoad));
static_assert(RC_GOVERNOR_LOAD == 1 + static_cast<int>(GovernorKind::kLoad));

template <class Enum>
std::int32_t code_of(std::optional<Enum> value) {
  return value ? 1 + static_cast<std::int32_t>(*value) : 0;
}

template <class Item>
const Item* data_or_null(const std::vector<Item>& items) {
  return items.empty() ? nullptr : items.data();
}

rc_text view_of(const std::string& text) { return {text.c_str(), text.size()}; }

// Fills the fields that rc_delta and rc_output share. `top` receives the flattened top
// log-probabilities. A damaged saved tree may have lists of unequal lengths, so all are cut to the
// shortest.
template <class View, class Source>
void fill_shared(View& view, const Source& source, std::vector<rc_token_value>& top) {
  view.text = view_of(source.text);
  view.reasoning = view_of(source.reasoning);
  view.tokens = {source.tokens.data(), source.tokens.size()};
  view.logprobs = data_or_null(source.logprobs);
  view.top_count = source.top_logprobs.empty() ? 0 : std::numeric_limits<std::size_t>::max();
  for (const auto& ranked : source.top_logprobs)
    view.top_count = std::min(view.top_count, ranked.size());
  for (const auto& ranked : source.top_logprobs) {
    for (std::size_t rank = 0; rank < view.top_count; ++rank)
      top.push_back({ranked[rank].token, ranked[rank].logprob});
  }
  view.top_logprobs = data_or_null(top);
}

}  // namespace

OwnedDelta::OwnedDelta(Delta delta) : rc_delta{}, delta_(std::move(delta)) {
  fill_shared(*this, delta_, top_);
  last = delta_.last ? 1 : 0;
}

OwnedOutput::OwnedOutput(Output output) : rc_output{}, output_(std::move(output)) {
  fill_shared(*this, output_, top_);
  raw_text = view_of(output_.raw_text);
  entropies = data_or_null(output_.entropies);
  confidences = data_or_null(output_.confidences);
  forced_indices = data_or_null(output_.forced_indices);
  forced_count = output_.forced_indices.size();
  finish_reason = code_of(output_.finish_reason);
  thinking_end = code_of(output_.thinking_end);
  governor = code_of(output_.governor);
  prompt_tokens = output_.usage.prompt_tokens;
  cached_tokens = output_.usage.cached_tokens;
  completion_tokens = output_.usage.completion_tokens;
  reasoning_tokens = output_.usage.reasoning_tokens;
  probe_tokens = output_.usage.probe_tokens;
  seed = output_.seed.value_or(0);
  weight_versions = data_or_null(output_.weight_versions);
}

rc_info to_c(const EngineInfo& info, KeptTexts& texts) {
  const auto bytes = [](std::size_t count) { return static_cast<std::int64_t>(count); };
  return {.architecture = texts.keep(info.architecture),
          .device = texts.keep(info.device),
          .arithmetic_id = texts.keep(info.arithmetic_id),
          .threads = info.threads,
          .context_length = info.context_length,
          .vocab_size = info.vocab_size,
          .hidden_size = info.hidden_size,
          .layers = info.layers,
          .weight_bytes = bytes(info.weight_bytes),
          .kv_cache_bytes = bytes(info.kv_cache_bytes),
          .host_cache_bytes = bytes(info.host_cache_bytes),
          .disk_cache_bytes = bytes(info.disk_cache_bytes)};
}

rc_stats to_c(const Stats& stats) {
  static_assert(sizeof(rc_stats) == sizeof(Stats), "a new count goes at the end of rc_stats");
  return {.pages_live = stats.pages_live,
          .pages_cached = stats.pages_cached,
          .pages_free = stats.pages_free,
          .page_tokens = stats.page_tokens,
          .page_bytes = stats.page_bytes,
          .pages_copied = stats.pages_copied,
          .pages_evicted = stats.pages_evicted,
          .tokens_computed = stats.tokens_computed,
          .tokens_recomputed = stats.tokens_recomputed,
          .tokens_cached = stats.tokens_cached,
          .tokens_generated = stats.tokens_generated,
          .steps = stats.steps,
          .suspensions = stats.suspensions,
          .runs_running = stats.runs_running,
          .runs_waiting = stats.runs_waiting,
          .draft_tokens_proposed = stats.draft_tokens_proposed,
          .draft_tokens_accepted = stats.draft_tokens_accepted,
          .draft_pages_live = stats.draft_pages_live,
          .device_bytes = stats.device_bytes,
          .device_bytes_live = stats.device_bytes_live,
          .device_hits = stats.device_hits,
          .host_bytes = stats.host_bytes,
          .host_bytes_live = stats.host_bytes_live,
          .host_hits = stats.host_hits,
          .disk_bytes = stats.disk_bytes,
          .disk_hits = stats.disk_hits,
          .disk_bytes_written = stats.disk_bytes_written,
          .disk_errors = stats.disk_errors,
          .transfers_pending = stats.transfers_pending,
          .remote_available = stats.remote_available,
          .remote_hits = stats.remote_hits,
          .remote_bytes_written = stats.remote_bytes_written,
          .remote_errors = stats.remote_errors,
          .tokens_replayed = stats.tokens_replayed,
          .weight_version = stats.weight_version,
          .paused = stats.paused,
          .asleep = stats.asleep};
}

}  // namespace reasoning_core::c_api

void rc_output_free(const rc_output* output) {
  delete static_cast<const reasoning_core::c_api::OwnedOutput*>(output);
}
