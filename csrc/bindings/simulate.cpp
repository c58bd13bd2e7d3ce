#include <map>

#include "base/fail.h"
#include "bindings/bindings.h"
#include "model/checkpoint.h"
#include "simulate/simulation.h"

namespace reasoning_core::python {
namespace {

using py::literals::operator""_a;

py::dict to_dict(const simulate::Report& report) {
  py::list outcomes;
  for (const auto& one : report.outcomes)
    outcomes.append(py::make_tuple(one.started, one.first_token, one.finished, one.longest_gap));
  py::list timeline;
  for (const auto& one : report.timeline)
    timeline.append(py::make_tuple(one.time, one.memory_used, one.tokens));
  return py::dict(
      "outcomes"_a = outcomes, "timeline"_a = timeline,
      "seconds_short_of_memory"_a = report.seconds_short_of_memory,
      "memory_used_then"_a = report.memory_used_then, "stalled_seconds"_a = report.stalled_seconds,
      "suspensions"_a = report.suspensions, "tokens_recomputed"_a = report.tokens_recomputed,
      "bytes_moved"_a = report.bytes_moved, "prompt_tokens_cached"_a = report.prompt_tokens_cached);
}

// A simulation may run on any thread, and Python handles signals only on the main one. So the
// simulation calls `stop` regularly, and ends with kState if that returns true.
py::dict run_simulation(const std::string& config, const std::map<std::string, double>& machine,
                        const std::string& policy, std::tuple<int, int, int, int> limits,
                        std::tuple<int, bool> cluster,
                        std::vector<std::tuple<double, int, int, std::vector<int>>> listed,
                        const py::function& stop) {
  using simulate::Policy;
  const std::map<std::string, Policy> policies{{"tiered", Policy::kTiered},
                                               {"reserve", Policy::kReserve},
                                               {"recompute", Policy::kRecompute}};
  const auto [max_tokens, max_batch, prefill_chunk, namespaces] = limits;
  const auto [workers, by_prefix] = cluster;
  const simulate::Settings settings{
      {machine.at("flops_per_second"), machine.at("bytes_per_second"), machine.at("step_seconds"),
       machine.at("kv_bytes"), machine.at("host_bytes"), machine.at("host_bytes_per_second"),
       machine.at("disk_bytes"), machine.at("disk_bytes_per_second"), machine.at("remote_bytes"),
       machine.at("remote_bytes_per_second"), machine.at("remote_seconds"),
       machine.at("fabric_bytes_per_second"), machine.at("gpus"),
       machine.at("peer_bytes_per_second"), machine.at("exchange_seconds")},
      policies.at(policy),
      max_tokens,
      max_batch,
      prefill_chunk,
      namespaces,
      workers,
      by_prefix ? simulate::Routing::kPrefix : simulate::Routing::kLeastLoaded};
  std::vector<simulate::Request> requests;
  requests.reserve(listed.size());
  for (auto& [arrival, prompt, output, blocks] : listed)
    requests.push_back({arrival, prompt, output, std::move(blocks)});
  return to_dict([&] {
    WithoutGil released;
    return simulate::run(read_model_spec(config), settings, requests, [&] {
      released.with_gil([&] {
        if (stop().cast<bool>()) fail(ErrorCode::kState, "the simulation was stopped");
      });
    });
  }());
}

}  // namespace

void bind_simulate(py::module_& module) { module.def("simulate", &run_simulation); }

}  // namespace reasoning_core::python
