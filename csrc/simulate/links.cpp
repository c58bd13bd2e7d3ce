#include "simulate/links.h"

#include <algorithm>

#include "base/numeric.h"

namespace reasoning_core::simulate {
namespace {

constexpr int kBatchPages = 16;
constexpr int kBatchKeys = 1024;

}  // namespace

double Fabric::transmit(int pages, double now) {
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

Links::Links(Mover& mover, Fabric& fabric, const Machine& machine, double page_bytes)
    : mover_(&mover),
      fabric_(&fabric),
      links_{{Lane::kHostToDevice, 0, page_bytes / machine.host_bytes_per_second},
             {Lane::kDeviceToHost, 0, page_bytes / machine.host_bytes_per_second},
             {Lane::kDisk, 0, page_bytes / machine.disk_bytes_per_second}} {
  if (!fabric.has_store()) return;
  links_.push_back({Lane::kLookUp, machine.remote_seconds, 0});
  for (const Lane lane : {Lane::kFetch, Lane::kPublish})
    links_.push_back({lane, machine.remote_seconds, page_bytes / machine.remote_bytes_per_second});
}

void Links::start_idle(double now) {
  for (Link& link : links_) {
    if (link.batch.empty()) take(link, now);
  }
}

void Links::run_until(double time) {
  for (Link& link : links_) {
    while (link.ends <= time) {
      for (Transfer* transfer : link.batch) {
        transfer->succeeded = true;
        if (is_remote(transfer->route)) fabric_->serve(*transfer);
      }
      if (link.lane != Lane::kLookUp) pages_moved += count_of(link.batch);
      mover_->finish(link.batch);
      take(link, link.ends);
    }
  }
}

double Links::next_end() const { return std::ranges::min_element(links_, {}, &Link::ends)->ends; }

// Every block that is published counts as sent, although a RemoteLink skips those that the store
// has.
void Links::take(Link& link, double now) {
  link.batch = mover_->take(link.lane, link.lane == Lane::kLookUp ? kBatchKeys : kBatchPages);
  const int pages = count_of(link.batch);
  link.ends = pages == 0 ? kNever : now + link.latency + pages * link.page_seconds;
  if (pages > 0 && (link.lane == Lane::kFetch || link.lane == Lane::kPublish))
    link.ends = std::max(link.ends, fabric_->transmit(pages, now));
  for (Transfer* transfer : link.batch) transfer->seconds = (link.ends - now) / pages;
}

}  // namespace reasoning_core::simulate
