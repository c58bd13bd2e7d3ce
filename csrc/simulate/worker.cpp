#include "simulate/worker.h"

#include "base/numeric.h"

namespace reasoning_core::simulate {
namespace {

// The admission control of Policy::kReserve.
class Reservation final : public Admission {
 public:
  Reservation(int capacity, PartSizes parts)
      : capacity_(capacity - parts.spare_slots()), parts_(parts) {}

  bool admits(const RankedRuns& running, const ScheduledRun& next) override {
    const auto reserved = [&](const ScheduledRun& one) {
      return parts_.slots_for(pages_for(one.first_length + one.most_tokens));
    };
    std::int64_t pages = reserved(next);
    for (const ScheduledRun* run : running) pages += reserved(*run);
    return pages <= capacity_;
  }

 private:
  int capacity_;
  PartSizes parts_;
};

}  // namespace

Worker::Worker(const CostModel& cost, const Settings& settings,
               const std::vector<Request>& requests, Fabric& fabric, Report& report)
    : cost_(&cost),
      settings_(&settings),
      requests_(&requests),
      report_(&report),
      tree_(cost.pool_pages(), tiered() ? cost.pages_in(settings.machine.host_bytes) : 0,
            cost.parts()),
      storage_(static_cast<std::size_t>(cost.page_bytes())),
      tiers_(tree_, with_lower_tiers(storage_, fabric)),
      admission_(new_admission()),
      scheduler_(tree_, tiers_, *admission_, {settings.max_batch, settings.prefill_chunk, false}),
      links_(storage_.mover, fabric, settings.machine, cost.page_bytes()) {}

Storage& Worker::with_lower_tiers(Storage& storage, const Fabric& fabric) {
  if (!tiered()) return storage;
  storage.index = DiskIndex(cost_->pages_in(settings_->machine.disk_bytes));
  if (!fabric.has_store()) return storage;
  storage.remote_health = std::make_unique<RemoteHealth>(
      EngineOptions().remote_timeout_seconds, cost_->seconds(one_page_step(), 0, 0),
      [this] { return now_; }, [](const std::string&) {});
  return storage;
}

std::unique_ptr<Admission> Worker::new_admission() const {
  if (tiered()) return std::make_unique<Forecast>(tree_, tiers_.capacity());
  if (settings_->policy == Policy::kRecompute) return std::make_unique<Admission>();
  return std::make_unique<Reservation>(tree_.pool().capacity(), cost_->parts());
}

double Worker::memory_used() const {
  return 1.0 * tree_.pool().device.blocks(EvictionClass::kPinned).size() /
         tree_.pool().device.capacity();
}

void Worker::assign(int request) {
  ++load_;
  inbox_.push_back(request);
  if (!stepping_) round_ends_ = std::min(round_ends_, (*requests_)[request].arrival);
}

bool Worker::run_next_event() {
  const double time = next_event();
  links_.run_until(time);
  if (stepping_ && time < round_ends_) return false;
  end_round(time);
  begin_round();
  return true;
}

// A token of shared text is its hash id. A token that is unique to a request is the complement of
// the request's number, which is negative and so differs from every hash id.
void Worker::arrive(int number) {
  const Request& request = (*requests_)[number];
  SimulatedRun& run = runs_.emplace_back();
  run.request = number;
  // A namespace that is below its share bypasses admission control, which would defeat the
  // reservations. So Policy::kReserve uses only one namespace.
  const int namespaces = settings_->policy == Policy::kReserve ? 1 : settings_->namespaces;
  run.cursor = tree_.open(std::to_string(number % namespaces));
  for (int position = 0; position < request.prompt_tokens; ++position) {
    const std::size_t chunk = position / kTokensPerHashId;
    tree_.advance(run.cursor, chunk < request.hash_ids.size() ? request.hash_ids[chunk] : ~number);
  }
  run.next_output = request.prompt_tokens - 1;
  run.prompt_length = request.prompt_tokens;
  run.most_tokens = settings_->max_tokens;
  scheduler_.add(&run);
}

void Worker::begin_round() {
  for (const int request : std::exchange(inbox_, {})) arrive(request);
  scheduler_.schedule();
  for (ScheduledRun* run : scheduler_.newly_started())
    report_->outcomes[static_cast<SimulatedRun*>(run)->request].started = now_;
  links_.start_idle(now_);
  const Step& step = scheduler_.step();
  stepping_ = !step.rows.empty();
  if (stepping_) {
    const int on_host = tree_.pinned() > tree_.pool().device.capacity()
                            ? tree_.pool().host.blocks(EvictionClass::kPinned).size()
                            : 0;
    const double seconds = cost_->seconds(step, scheduler_.outputs().size(), on_host);
    if (scheduler_.is_prefilling()) tiers_.remote().note_prefill(count_of(step.rows), seconds);
    round_ends_ = now_ + seconds;
  } else {
    const double patience = std::max(0.0, tiers_.remote().seconds_until_due().value_or(kNever));
    round_ends_ = scheduler_.idle() || tiers_.busy() ? now_ + patience : now_;
  }
}

void Worker::end_round(double time) {
  const double seconds = time - std::exchange(now_, time);
  Stats stats;
  scheduler_.report(stats);
  if (stats.runs_waiting > 0 && stats.runs_running < settings_->max_batch) {
    report_->seconds_short_of_memory += seconds;
    report_->memory_used_then += seconds * memory_used();
  }
  report_->stalled_seconds += seconds * scheduler_.stalled();
  for (const OutputRow& output : scheduler_.outputs())
    emit(static_cast<SimulatedRun&>(*output.run));
}

void Worker::emit(SimulatedRun& run) {
  Outcome& outcome = report_->outcomes[run.request];
  if (run.tokens == 0) {
    outcome.first_token = run.last_token = now_;
    report_->prompt_tokens_cached += std::max(0, run.cursor.length - run.rows_written);
  }
  outcome.longest_gap = std::max(outcome.longest_gap, now_ - std::exchange(run.last_token, now_));
  ++report_->tokens;
  if (++run.tokens < (*requests_)[run.request].output_tokens) {
    tree_.advance(run.cursor, ~run.request, true);
    return;
  }
  outcome.finished = now_;
  --load_;
  scheduler_.remove(&run);
  tree_.release(run.cursor, Release::kKeep);
}

void Worker::add_totals() {
  Stats stats;
  scheduler_.report(stats);
  report_->suspensions += stats.suspensions;
  report_->tokens_recomputed += stats.tokens_recomputed + stats.tokens_replayed;
  report_->bytes_moved += links_.pages_moved * cost_->page_bytes();
}

}  // namespace reasoning_core::simulate
