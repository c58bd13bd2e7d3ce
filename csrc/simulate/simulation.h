// The capacity simulator, which `reasoning-core simulate` runs. It drives the real scheduler, radix
// tree and mover on a virtual clock, and takes each step's time from a CostModel. A worker is one
// simulated engine. All times are in seconds.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "simulate/cost_model.h"

namespace reasoning_core::simulate {

// A policy says how a worker admits requests and manages its KV memory.
enum class Policy {
  // This is the engine's own policy.
  kTiered,
  // Memory is reserved for each request's prompt and `max_tokens`. There are no lower tiers.
  kReserve,
  // Any request that fits now is admitted, and evicted KV is computed again. There are no lower
  // tiers.
  kRecompute,
};

// A routing says which worker gets each request.
enum class Routing {
  kLeastLoaded,
  // A request goes to the worker that last had the longest prefix of its prompt, unless that worker
  // is far busier than the least loaded one.
  kPrefix,
};

struct Request {
  double arrival;
  int prompt_tokens;
  int output_tokens;
  // Each id stands for kTokensPerHashId tokens of the prompt, and equal ids mean equal text. Any
  // remainder of the prompt is unique to the request.
  std::vector<int> hash_ids;
};
constexpr int kTokensPerHashId = 512;

struct Settings {
  Machine machine;
  Policy policy = Policy::kTiered;
  // This limit is all that the scheduler is told about the lengths of the outputs.
  int max_tokens = 0;
  int max_batch = 0;
  int prefill_chunk = 0;
  // The requests are assigned to this many namespaces in turn.
  int namespaces = 1;
  int workers = 1;
  Routing routing = Routing::kLeastLoaded;
};

// The timings of one request. The first three fields are times on the virtual clock.
struct Outcome {
  double started = 0;
  double first_token = 0;
  double finished = 0;
  // This is the longest wait between two consecutive tokens.
  double longest_gap = 0;
};

struct TimelinePoint {
  double time;
  // Running requests pin this share of one worker's device pool.
  double memory_used;
  // All the workers together have generated this many tokens so far.
  std::int64_t tokens;
};

struct Report {
  std::vector<Outcome> outcomes;  // [request]
  std::vector<TimelinePoint> timeline;
  // For this long, summed over the workers, requests waited although the batch had room.
  double seconds_short_of_memory = 0;
  // This is the mean of `memory_used` over that time.
  double memory_used_then = 0;
  // This is the time that running requests waited for their blocks, summed over the requests.
  double stalled_seconds = 0;
  std::int64_t tokens = 0;
  std::int64_t prompt_tokens_cached = 0;
  std::int64_t suspensions = 0;
  std::int64_t tokens_recomputed = 0;
  double bytes_moved = 0;
};

// Simulates all the requests to their ends. `requests` must be in the order of arrival, and not
// empty. `meanwhile` is called often, and may throw to interrupt the simulation.
Report run(const ModelSpec& spec, const Settings& settings, const std::vector<Request>& requests,
           const std::function<void()>& meanwhile);

}  // namespace reasoning_core::simulate
