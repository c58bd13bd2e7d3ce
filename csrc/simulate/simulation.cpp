#include "simulate/simulation.h"

#include <array>
#include <deque>
#include <limits>
#include <memory>

#include "backend/pool_size.h"
#include "base/fail.h"
#include "base/numeric.h"
#include "schedule/scheduler.h"

namespace reasoning_core::simulate {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();
constexpr int kBatchPages = 16;
constexpr int kStepsInMoment = 64;

class Reservation final : public Admission {
 public:
  explicit Reservation(int capacity) : capacity_(capacity) {}

  bool admits(const Ranked& running, const Sequence& next) override {
    const auto reserved = [](const Sequence& one) {
      return pages_for(one.first_length + one.most_tokens);
    };
    std::int64_t pages = reserved(next);
    for (const Sequence* sequence : running) pages += reserved(*sequence);
    return pages <= capacity_;
  }

 private:
  int capacity_;
};

// Carries out the mover's transfers, each lane one batch at a time.
class VirtualCarriers {
 public:
  VirtualCarriers(Mover& mover, const Machine& machine, double page_bytes) : mover_(&mover) {
    for (const Lane lane : {Lane::kUp, Lane::kDown, Lane::kDisk}) {
      const double rate =
          lane == Lane::kDisk ? machine.disk_bytes_per_second : machine.host_bytes_per_second;
      carriers_.push_back({lane, page_bytes / rate, {}, 0});
    }
  }

  void start_idle(double now) {
    for (Carrier& carrier : carriers_) {
      if (carrier.batch.empty()) take(carrier, now);
    }
  }

  void run_until(double time) {
    for (Carrier& carrier : carriers_) {
      while (!carrier.batch.empty() && carrier.ends <= time) {
        for (Transfer* transfer : carrier.batch) transfer->succeeded = true;
        pages_moved += count_of(carrier.batch);
        mover_->finish(carrier.batch);
        take(carrier, carrier.ends);
      }
    }
  }

  double next_end() const {
    double first = kNever;
    for (const Carrier& carrier : carriers_) {
      if (!carrier.batch.empty()) first = std::min(first, carrier.ends);
    }
    return first;
  }

  double pages_moved = 0;

 private:
  struct Carrier {
    Lane lane;
    double page_seconds;
    Mover::Batch batch;
    double ends;
  };

  void take(Carrier& carrier, double now) {
    carrier.batch = mover_->take(carrier.lane, kBatchPages);
    if (!carrier.batch.empty()) carrier.ends = now + count_of(carrier.batch) * carrier.page_seconds;
  }

  Mover* mover_;
  std::vector<Carrier> carriers_;
};

struct Job : Sequence {
  int request = 0;
  int tokens = 0;
  double last_token = 0;
};

class Simulation {
 public:
  Simulation(const ModelSpec& spec, const Settings& settings, const std::vector<Request>& requests)
      : settings_(settings),
        requests_(requests),
        cost_(spec, settings.machine),
        tree_(pages_in(settings.machine.kv_bytes),
              tiered() ? pages_in(settings.machine.host_bytes) : 0),
        storage_(static_cast<std::size_t>(cost_.page_bytes())),
        tiers_(tree_, with_disk(storage_)),
        admission_(new_admission()),
        scheduler_(tree_, tiers_, *admission_, {settings.max_batch, settings.prefill_chunk, false}),
        carriers_(storage_.mover, settings.machine, cost_.page_bytes()) {
    for (const Request& request : requests) {
      const int tokens = request.prompt_tokens + request.output_tokens;
      if (pages_for(tokens) <= tree_.pool().capacity()) continue;
      fail(ErrorCode::kCapacity, "a request has ", tokens, " tokens, but the KV memory holds ",
           tree_.pool().capacity() * kPageTokens);
    }
    report_.outcomes.resize(requests.size());
  }

  Report run(const std::function<void()>& meanwhile) {
    for (std::int64_t round = 0; jobs_.size() < requests_.size() || !scheduler_.idle(); ++round) {
      while (next_arrival() <= now_) arrive();
      scheduler_.schedule();
      carriers_.start_idle(now_);
      advance_to(end_of_round());
      for (const OutputRow& output : scheduler_.outputs())
        emit(static_cast<Job&>(*output.sequence));
      if (round % kStepsInMoment != 0) continue;
      report_.timeline.push_back({now_, memory_used(), tokens_});
      meanwhile();
    }
    report_.timeline.push_back({now_, 0, tokens_});
    Stats stats;
    scheduler_.report(stats);
    report_.suspensions = stats.suspensions;
    report_.tokens_recomputed = stats.tokens_recomputed;
    report_.bytes_moved = carriers_.pages_moved * cost_.page_bytes();
    if (report_.seconds_short_of_memory > 0)
      report_.memory_used_then /= report_.seconds_short_of_memory;
    return std::move(report_);
  }

 private:
  bool tiered() const { return settings_.policy == Policy::kTiered; }
  int pages_in(double bytes) const {
    return static_cast<int>(std::min<double>(bytes / cost_.page_bytes(), kMaxPages));
  }
  double memory_used() const {
    return 1.0 * tree_.pool().device.pages(Claim::kPinned).size() / tree_.pool().device.capacity();
  }
  double next_arrival() const {
    return jobs_.size() < requests_.size() ? requests_[jobs_.size()].arrival : kNever;
  }

  Storage& with_disk(Storage& storage) const {
    if (tiered()) storage.index = DiskIndex(pages_in(settings_.machine.disk_bytes));
    return storage;
  }

  std::unique_ptr<Admission> new_admission() const {
    if (tiered()) return std::make_unique<Forecast>(tree_, tiers_.capacity());
    if (settings_.policy == Policy::kRecompute) return std::make_unique<Admission>();
    return std::make_unique<Reservation>(tree_.pool().capacity());
  }

  // A request's own text is its number, negated so that it is no block's.
  void arrive() {
    const Request& request = requests_[jobs_.size()];
    Job& job = jobs_.emplace_back();
    job.request = count_of(jobs_) - 1;
    job.cursor = tree_.open("");
    for (int position = 0; position < request.prompt_tokens; ++position) {
      const std::size_t block = position / kBlockTokens;
      tree_.advance(job.cursor,
                    block < request.blocks.size() ? request.blocks[block] : ~job.request);
    }
    job.next_output = request.prompt_tokens - 1;
    job.most_tokens = settings_.max_tokens;
    scheduler_.add(&job);
    unstarted_.push_back(&job);
  }

  double end_of_round() {
    const Step& step = scheduler_.step();
    if (!step.rows.empty()) {
      const int on_host = tree_.pinned() > tree_.pool().device.capacity()
                              ? tree_.pool().host.pages(Claim::kPinned).size()
                              : 0;
      return now_ + cost_.seconds(step, scheduler_.outputs().size(), on_host);
    }
    if (!scheduler_.idle() && !tiers_.busy()) return now_;
    return std::min(next_arrival(), carriers_.next_end());
  }

  void advance_to(double time) {
    for (; !unstarted_.empty() && unstarted_.front()->started; unstarted_.pop_front()) {
      report_.outcomes[unstarted_.front()->request].started = now_;
    }
    const double seconds = time - now_;
    Stats stats;
    scheduler_.report(stats);
    if (stats.runs_waiting > 0 && stats.runs_running < settings_.max_batch) {
      report_.seconds_short_of_memory += seconds;
      report_.memory_used_then += seconds * memory_used();
    }
    report_.stalled_seconds += seconds * scheduler_.stalled();
    carriers_.run_until(now_ = time);
  }

  void emit(Job& job) {
    Outcome& outcome = report_.outcomes[job.request];
    if (job.tokens == 0) outcome.first_token = job.last_token = now_;
    outcome.longest_gap = std::max(outcome.longest_gap, now_ - std::exchange(job.last_token, now_));
    ++tokens_;
    if (++job.tokens < requests_[job.request].output_tokens) {
      tree_.advance(job.cursor, ~job.request, true);
      return;
    }
    outcome.finished = now_;
    scheduler_.remove(&job);
    tree_.release(job.cursor, Release::kKeep);
  }

  Settings settings_;
  const std::vector<Request>& requests_;
  CostModel cost_;
  RadixTree tree_;
  Storage storage_;
  Tiers tiers_;
  std::unique_ptr<Admission> admission_;
  Scheduler scheduler_;
  VirtualCarriers carriers_;
  std::deque<Job> jobs_;
  std::deque<const Job*> unstarted_;
  double now_ = 0;
  std::int64_t tokens_ = 0;
  Report report_;
};

}  // namespace

Report run(const ModelSpec& spec, const Settings& settings, const std::vector<Request>& requests,
           const std::function<void()>& meanwhile) {
  return Simulation(spec, settings, requests).run(meanwhile);
}

}  // namespace reasoning_core::simulate
