// This file converts the engine's results to dicts, from which Python builds its dataclasses.
#include "bindings/values.h"

#include <array>
#include <utility>

#include "decode/routed_experts.h"

namespace reasoning_core::python {

using py::literals::operator""_a;

py::tuple to_tuple(const Markup& markup) {
  std::string shown;
  for (std::size_t at = 0; at < markup.text.size(); ++at) {
    const bool starts_character = (markup.text[at] & 0xc0) != 0x80;
    if (starts_character) shown += static_cast<char>(markup.shown[at]);
  }
  return py::make_tuple(markup.text, py::bytes(shown), markup.ends_turn);
}

// Returns the layers, the choices and the bytes of the prompt's and then the tokens' experts, or
// None if there are none.
static py::object experts_of(Output& output) {
  RoutedExperts& all = output.prompt_routed_experts;
  append(all, output.routed_experts);
  if (all.ids.empty()) return py::none();
  return py::make_tuple(all.layers, all.choices, to_bytearray(all.ids));
}

py::dict to_dict(Output output) {
  constexpr std::array kFinishReasons{"eos", "stop", "length", "cancelled", "pruned", "capacity"};
  constexpr std::array kThinkingEnds{"natural", "budget", "loop", "converged", "requested", "load"};
  constexpr std::array kGovernors{"budget",     "loop",  "confidence", "answer_probe",
                                  "value_head", "quota", "load"};
  const auto name = [](const auto& names, const auto& value) -> py::object {
    return value ? py::object(py::str(names.at(static_cast<std::size_t>(*value)))) : py::none();
  };
  const Usage& usage = output.usage;
  return py::dict(
      "text"_a = output.text, "reasoning"_a = output.reasoning,
      "text_with_reasoning"_a = output.text_with_reasoning, "raw_text"_a = output.raw_text,
      "markup"_a = to_tuple(output.markup), "token_ids"_a = output.tokens,
      "logprobs"_a = output.logprobs, "top_logprobs"_a = Ranks{std::move(output.top_logprobs)},
      "prompt_logprobs"_a = Ranks{std::move(output.prompt_logprobs)},
      "weight_versions"_a = output.weight_versions, "routed_experts"_a = experts_of(output),
      "entropies"_a = output.entropies, "confidences"_a = output.confidences,
      "forced_indices"_a = output.forced_indices, "governor"_a = name(kGovernors, output.governor),
      "seed"_a = output.seed, "finish_reason"_a = name(kFinishReasons, output.finish_reason),
      "thinking_end"_a = name(kThinkingEnds, output.thinking_end),
      "usage"_a = py::dict(
          "prompt_tokens"_a = usage.prompt_tokens, "cached_tokens"_a = usage.cached_tokens,
          "completion_tokens"_a = usage.completion_tokens,
          "reasoning_tokens"_a = usage.reasoning_tokens, "probe_tokens"_a = usage.probe_tokens));
}

py::dict to_dict(const Stats& stats) {
  return py::dict(
      "pages_live"_a = stats.pages_live, "pages_cached"_a = stats.pages_cached,
      "pages_free"_a = stats.pages_free, "page_tokens"_a = stats.page_tokens,
      "page_bytes"_a = stats.page_bytes, "pages_copied"_a = stats.pages_copied,
      "pages_evicted"_a = stats.pages_evicted, "tokens_computed"_a = stats.tokens_computed,
      "tokens_recomputed"_a = stats.tokens_recomputed, "tokens_replayed"_a = stats.tokens_replayed,
      "tokens_cached"_a = stats.tokens_cached, "tokens_generated"_a = stats.tokens_generated,
      "steps"_a = stats.steps, "suspensions"_a = stats.suspensions,
      "runs_running"_a = stats.runs_running, "runs_waiting"_a = stats.runs_waiting,
      "draft_tokens_proposed"_a = stats.draft_tokens_proposed,
      "draft_tokens_accepted"_a = stats.draft_tokens_accepted,
      "draft_pages_live"_a = stats.draft_pages_live, "device_bytes"_a = stats.device_bytes,
      "device_bytes_live"_a = stats.device_bytes_live, "host_bytes_live"_a = stats.host_bytes_live,
      "device_hits"_a = stats.device_hits, "host_bytes"_a = stats.host_bytes,
      "host_hits"_a = stats.host_hits, "disk_bytes"_a = stats.disk_bytes,
      "disk_hits"_a = stats.disk_hits, "disk_bytes_written"_a = stats.disk_bytes_written,
      "disk_errors"_a = stats.disk_errors, "transfers_pending"_a = stats.transfers_pending,
      "remote_available"_a = stats.remote_available, "remote_hits"_a = stats.remote_hits,
      "remote_bytes_written"_a = stats.remote_bytes_written,
      "remote_errors"_a = stats.remote_errors, "weight_version"_a = stats.weight_version,
      "paused"_a = stats.paused, "asleep"_a = stats.asleep);
}

py::dict to_dict(const Latencies& latencies) {
  const auto fields = [](const Histogram& histogram) {
    return py::dict("bounds"_a = Histogram::kBounds, "counts"_a = histogram.counts,
                    "sum"_a = histogram.sum);
  };
  return py::dict("queue"_a = fields(latencies.queue), "prefill"_a = fields(latencies.prefill),
                  "decode"_a = fields(latencies.decode),
                  "between_tokens"_a = fields(latencies.between_tokens));
}

py::dict to_dict(const EngineInfo& info) {
  return py::dict("architecture"_a = info.architecture, "device"_a = info.device,
                  "arithmetic_id"_a = info.arithmetic_id, "threads"_a = info.threads,
                  "context_length"_a = info.context_length, "vocab_size"_a = info.vocab_size,
                  "hidden_size"_a = info.hidden_size, "layers"_a = info.layers,
                  "weight_bytes"_a = info.weight_bytes, "kv_cache_bytes"_a = info.kv_cache_bytes,
                  "host_cache_bytes"_a = info.host_cache_bytes,
                  "disk_cache_bytes"_a = info.disk_cache_bytes);
}

void bind_values(py::module_& module) {
  py::class_<Ranks>(module, "Ranks")
      .def("__len__", [](const Ranks& self) { return self.positions.size(); })
      .def("at", [](const Ranks& self, std::size_t position) {
        py::dict entries;
        for (const auto [token, logprob] : self.positions.at(position))
          entries[py::int_(token)] = logprob;
        return entries;
      });
}

}  // namespace reasoning_core::python
