#include "report.h"

#include <cstdio>
#include <nlohmann/json.hpp>
#include <numeric>

namespace reasoning_core::bench {
namespace {

using Json = nlohmann::ordered_json;

template <class Figure>
std::vector<double> each(const ModelResult& result, const Figure& figure) {
  std::vector<double> values(result.repeats.size());
  std::ranges::transform(result.repeats, values.begin(), figure);
  return values;
}

double memory_seconds(const Measurement& m) { return m.bytes / m.limits.bytes_per_second; }
double compute_seconds(const Measurement& m) { return m.flops / m.limits.flops_per_second; }

Json summarise(const ModelResult& result) {
  const auto middle = [&](const auto& figure) { return median(each(result, figure)); };
  const auto speeds = each(result, [](const Measurement& m) { return m.tokens / m.seconds; });
  Json shares;
  for (std::size_t op = 0; op < kOperationNames.size(); ++op) {
    shares[kOperationNames[op]] =
        middle([&](const Measurement& m) { return m.profile[op] / m.seconds; });
  }
  shares["host"] = middle([](const Measurement& m) {
    return 1 - std::accumulate(m.profile.begin(), m.profile.end(), 0.0) / m.seconds;
  });
  return {{"workload", result.workload},
          {"tokens_per_second", median(speeds)},
          {"slowest", std::ranges::min(speeds)},
          {"fastest", std::ranges::max(speeds)},
          {"bound_by", middle(memory_seconds) > middle(compute_seconds) ? "memory" : "compute"},
          {"share_of_limit", middle([](const Measurement& m) {
             return std::max(memory_seconds(m), compute_seconds(m)) / m.seconds;
           })},
          {"weights_share_of_bandwidth", middle([](const Measurement& m) {
             return m.weight_bytes / m.limits.bytes_per_second / m.seconds;
           })},
          {"share_of_experts_read", middle([](const Measurement& m) { return m.experts_read; })},
          {"time_by_operation", shares}};
}

void print_workloads(const Json& report) {
  std::printf("%s, %s, %d threads\nlimits: %.1f GB/s, %.0f GFLOP/s\n\n",
              report["architecture"].get<std::string>().c_str(),
              report["arithmetic_id"].get<std::string>().c_str(), report["threads"].get<int>(),
              report["bytes_per_second"].get<double>() / 1e9,
              report["flops_per_second"].get<double>() / 1e9);
  std::printf("%-24s %8s %15s %15s %10s %12s  |", "workload", "tokens/s", "range", "of its limit",
              "weights/bw", "experts read");
  for (const auto& [name, share] : report["workloads"][0]["time_by_operation"].items()) {
    std::printf(" %10s", name.c_str());
  }
  for (const Json& row : report["workloads"]) {
    std::printf("\n%-24s %8.1f %7.1f-%-7.1f %6.0f%% %-7s %9.0f%% %11.0f%%  |",
                row["workload"].get<std::string>().c_str(), row["tokens_per_second"].get<double>(),
                row["slowest"].get<double>(), row["fastest"].get<double>(),
                100 * row["share_of_limit"].get<double>(),
                row["bound_by"].get<std::string>().c_str(),
                100 * row["weights_share_of_bandwidth"].get<double>(),
                100 * row["share_of_experts_read"].get<double>());
    for (const Json& share : row["time_by_operation"])
      std::printf(" %9.1f%%", 100 * share.get<double>());
  }
  std::printf("\n\n");
}

}  // namespace

void print_report(const EngineInfo& info, const std::vector<ModelResult>& model,
                  const std::vector<HostResult>& host, bool as_json) {
  Json report = Json::object();
  if (!model.empty()) {
    const auto limit = [&](double Limits::* field) {
      return median(each(model.front(), [&](const Measurement& m) { return m.limits.*field; }));
    };
    report = {{"architecture", info.architecture},
              {"arithmetic_id", info.arithmetic_id},
              {"threads", info.threads},
              {"bytes_per_second", limit(&Limits::bytes_per_second)},
              {"flops_per_second", limit(&Limits::flops_per_second)}};
  }
  for (const ModelResult& result : model) report["workloads"].push_back(summarise(result));
  for (const HostResult& result : host)
    report["host"][result.name] = {{"value", result.value}, {"unit", result.unit}};
  if (as_json) {
    std::puts(report.dump(2).c_str());
    return;
  }
  if (!model.empty()) print_workloads(report);
  for (const HostResult& result : host) {
    std::printf("%-56s %9.1f %s\n", result.name.c_str(), result.value, result.unit);
  }
}

}  // namespace reasoning_core::bench
