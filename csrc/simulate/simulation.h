// The real scheduler, radix tree and mover, on a virtual clock, with a cost model for the steps.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "simulate/cost_model.h"

namespace reasoning_core::simulate {

enum class Policy {
  kTiered,     // The engine's own.
  kReserve,    // Holds the prompt and `max_tokens` for each request. No lower tiers.
  kRecompute,  // Admits whatever fits now, and computes again what it evicts. No lower tiers.
};

enum class Routing {
  kLeastLoaded,
  kPrefix,  // To the worker that last had the longest part of its prompt, unless that is far
            // busier.
};

struct Request {
  double arrival;
  int prompt_tokens;
  int output_tokens;
  std::vector<int> blocks;  // Of kBlockTokens of the prompt each. Equal ids are equal text.
};
constexpr int kBlockTokens = 512;

struct Settings {
  Machine machine;
  Policy policy = Policy::kTiered;
  int max_tokens = 0;  // All that the scheduler is told of the lengths.
  int max_batch = 0;
  int prefill_chunk = 0;
  int namespaces = 1;  // The requests are dealt out to them in turn.
  int workers = 1;
  Routing routing = Routing::kLeastLoaded;
};

struct Outcome {
  double started = 0;  // These are times on the clock.
  double first_token = 0;
  double finished = 0;
  double longest_gap = 0;  // Between two of its tokens.
};

struct Moment {
  double time;
  double memory_used;  // The share of one worker's device pool that running requests hold.
  std::int64_t tokens;
};

struct Report {
  std::vector<Outcome> outcomes;  // [request]
  std::vector<Moment> timeline;
  // While requests waited though the batch had room: for how long, and the mean memory_used.
  double seconds_short_of_memory = 0;
  double memory_used_then = 0;
  double stalled_seconds = 0;  // Summed over running requests whose pages were on their way.
  std::int64_t tokens = 0;
  std::int64_t prompt_tokens_cached = 0;
  std::int64_t suspensions = 0;
  std::int64_t tokens_recomputed = 0;
  double bytes_moved = 0;
};

// `requests` are in the order of arrival, and not empty. `meanwhile` is called often, and may
// throw.
Report run(const ModelSpec& spec, const Settings& settings, const std::vector<Request>& requests,
           const std::function<void()>& meanwhile);

}  // namespace reasoning_core::simulate
