#include "simulate/simulation.h"

#include <algorithm>
#include <deque>
#include <unordered_map>

#include "base/fail.h"
#include "base/hash.h"
#include "base/numeric.h"
#include "simulate/worker.h"

namespace reasoning_core::simulate {
namespace {

constexpr int kRoundsBetweenPoints = 64;
// A worker that has a request's prefix gets the request, unless its load exceeds the least loaded
// worker's by more than this.
constexpr int kMostExtraLoad = 4;

class Router {
 public:
  explicit Router(Routing routing) : routing_(routing) {}

  int choose(const std::deque<Worker>& workers, const Request& request) {
    const int count = count_of(workers);
    // The search starts at a different worker each time, so that ties are broken in turn.
    int chosen = turn_ = (turn_ + 1) % count;
    for (int offset = 1; offset < count; ++offset) {
      const int other = (turn_ + offset) % count;
      if (workers[other].load() < workers[chosen].load()) chosen = other;
    }
    if (routing_ == Routing::kLeastLoaded) return chosen;
    const int most_load = workers[chosen].load() + kMostExtraLoad;
    std::vector<std::uint64_t> prefixes;
    prefixes.reserve(request.hash_ids.size());
    for (const int hash_id : request.hash_ids)
      prefixes.push_back(hash_step(prefixes.empty() ? 0 : prefixes.back(), hash_id));
    // A match of only the first hash id is ignored. That is a system prompt, which every worker
    // soon has.
    for (std::size_t i = prefixes.size(); i > 1; --i) {
      const auto known = last_worker_.find(prefixes[i - 1]);
      if (known == last_worker_.end()) continue;
      if (workers[known->second].load() <= most_load) chosen = known->second;
      break;
    }
    for (const std::uint64_t prefix : prefixes) last_worker_[prefix] = chosen;
    return chosen;
  }

 private:
  Routing routing_;
  int turn_ = -1;
  std::unordered_map<std::uint64_t, int> last_worker_;
};

void check_fit(const std::vector<Request>& requests, const Worker& worker) {
  for (const Request& request : requests) {
    const int tokens = request.prompt_tokens + request.output_tokens;
    if (tokens <= worker.most_tokens()) continue;
    fail(ErrorCode::kCapacity, "a request has ", tokens, " tokens, but the KV memory holds ",
         worker.most_tokens());
  }
}

}  // namespace

Report run(const ModelSpec& spec, const Settings& settings, const std::vector<Request>& requests,
           const std::function<void()>& meanwhile) {
  const Machine& machine = settings.machine;
  const CostModel cost(spec, machine);
  const double store_bytes = settings.policy == Policy::kTiered ? machine.remote_bytes : 0;
  Fabric fabric(cost.pages_in(store_bytes * settings.workers),
                machine.fabric_bytes_per_second > 0
                    ? cost.page_bytes() / machine.fabric_bytes_per_second
                    : 0);
  Report report;
  report.outcomes.resize(requests.size());
  std::deque<Worker> workers;
  while (count_of(workers) < settings.workers)
    workers.emplace_back(cost, settings, requests, fabric, report);
  check_fit(requests, workers.front());

  Router router(settings.routing);
  std::vector<double> events(workers.size(), kNever);  // [worker]
  int arrived = 0;
  for (std::int64_t rounds = 0;;) {
    auto next = std::ranges::min_element(events) - events.begin();
    const double time = events[next];
    if (arrived < count_of(requests) && requests[arrived].arrival <= time) {
      next = router.choose(workers, requests[arrived]);
      workers[next].assign(arrived++);
    } else if (time == kNever) {
      break;
    } else if (workers[next].run_next_event() && rounds++ % kRoundsBetweenPoints == 0) {
      report.timeline.push_back({time, workers[next].memory_used(), report.tokens});
      meanwhile();
    }
    events[next] = workers[next].next_event();
  }

  // The simulation ends with the last request, so background writes after that are not counted in
  // the timeline.
  const double end = std::ranges::max(report.outcomes, {}, &Outcome::finished).finished;
  std::erase_if(report.timeline, [&](const TimelinePoint& point) { return point.time >= end; });
  report.timeline.push_back({end, 0, report.tokens});
  for (Worker& worker : workers) worker.add_totals();
  if (report.seconds_short_of_memory > 0) report.memory_used_then /= report.seconds_short_of_memory;
  return report;
}

}  // namespace reasoning_core::simulate
