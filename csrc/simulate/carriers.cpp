#include "simulate/carriers.h"

#include <algorithm>

#include "base/numeric.h"

namespace reasoning_core::simulate {
namespace {

constexpr int kBatchPages = 16;
constexpr int kBatchKeys = 1024;

}  // namespace

double Fabric::carry(int pages, double now) {
  return free_at_ = std::max(free_at_, now) + pages * page_seconds_;
}

void Fabric::serve(Transfer& transfer) {
  const int found = index_.find(transfer.entry.key);
  const bool writes = transfer.route == Route::kToRemote;
  transfer.succeeded = found != kNoRecord || writes || transfer.route == Route::kGreet;
  if (found != kNoRecord) {
    index_.touch(found);
  } else if (writes) {
    const int record = index_.reserve();
    index_.fill(record, {.key = transfer.entry.key, .positions = kPageTokens});
    index_.release(record);
  }
}

Carriers::Carriers(Mover& mover, Fabric& fabric, const Machine& machine, double page_bytes)
    : mover_(&mover),
      fabric_(&fabric),
      carriers_{{Lane::kUp, 0, page_bytes / machine.host_bytes_per_second},
                {Lane::kDown, 0, page_bytes / machine.host_bytes_per_second},
                {Lane::kDisk, 0, page_bytes / machine.disk_bytes_per_second}} {
  if (!fabric.has_store()) return;
  carriers_.push_back({Lane::kAsk, machine.remote_seconds, 0});
  for (const Lane lane : {Lane::kFetch, Lane::kPublish})
    carriers_.push_back(
        {lane, machine.remote_seconds, page_bytes / machine.remote_bytes_per_second});
}

void Carriers::start_idle(double now) {
  for (Carrier& carrier : carriers_) {
    if (carrier.batch.empty()) take(carrier, now);
  }
}

void Carriers::run_until(double time) {
  for (Carrier& carrier : carriers_) {
    while (carrier.ends <= time) {
      for (Transfer* transfer : carrier.batch) {
        transfer->succeeded = true;
        if (is_remote(transfer->route)) fabric_->serve(*transfer);
      }
      if (carrier.lane != Lane::kAsk) pages_moved += count_of(carrier.batch);
      mover_->finish(carrier.batch);
      take(carrier, carrier.ends);
    }
  }
}

double Carriers::next_end() const {
  return std::ranges::min_element(carriers_, {}, &Carrier::ends)->ends;
}

// Every page that is published counts as sent, though a real link skips those that the store has.
void Carriers::take(Carrier& carrier, double now) {
  carrier.batch = mover_->take(carrier.lane, carrier.lane == Lane::kAsk ? kBatchKeys : kBatchPages);
  const int pages = count_of(carrier.batch);
  carrier.ends = pages == 0 ? kNever : now + carrier.latency + pages * carrier.page_seconds;
  if (pages > 0 && (carrier.lane == Lane::kFetch || carrier.lane == Lane::kPublish))
    carrier.ends = std::max(carrier.ends, fabric_->carry(pages, now));
  for (Transfer* transfer : carrier.batch) transfer->seconds = (carrier.ends - now) / pages;
}

}  // namespace reasoning_core::simulate
