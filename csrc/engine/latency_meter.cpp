#include "engine/latency_meter.h"

#include <algorithm>
#include <utility>

namespace reasoning_core {
namespace {

void observe(Histogram& histogram, double seconds) {
  const auto* bound = std::ranges::lower_bound(Histogram::kBounds, seconds);
  ++histogram.counts[bound - Histogram::kBounds.begin()];
  histogram.sum += seconds;
}

}  // namespace

void LatencyMeter::note_start(SamplingRun& run, double now) {
  observe(latencies_.queue, now - std::exchange(run.times.last_event, now));
}

void LatencyMeter::note_step(SamplingRun& run, double now) {
  SamplingRun::Times& times = run.times;
  const std::size_t before = std::exchange(times.tokens, run.trace->tokens.size());
  if (times.tokens == 0) return;
  if (before == 0) times.first_token = now;
  if (times.tokens > before) {
    observe(before == 0 ? latencies_.prefill : latencies_.between_tokens,
            now - std::exchange(times.last_event, now));
  }
  if (run.ended) observe(latencies_.decode, now - times.first_token);
}

}  // namespace reasoning_core
