#include "tiers/mover.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/numeric.h"

namespace reasoning_core {

void Mover::add_thread(Lane lane, int batch_size, Handler handler) {
  threads_.emplace_back(
      [this, lane, batch_size, handler = std::move(handler)] { serve(lane, batch_size, handler); });
}

void Mover::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  work_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

int Mover::pending() const { return std::reduce(pending_.begin(), pending_.end()); }

int Mover::pending_remotely() const {
  return std::reduce(pending_.begin() + static_cast<int>(Route::kFromRemote), pending_.end());
}

int Mover::slots_held() {
  int slots = 0;
  const auto count = [&](const auto& transfers) {
    for (const auto& transfer : transfers) {
      const Slot of_block = transfer->block ? transfer->block->slot : kNoSlot;
      for (const Slot slot : {transfer->from, transfer->to})
        slots += slot != kNoSlot && slot != of_block ? 1 : 0;
    }
  };
  const std::scoped_lock lock(mutex_);
  for (const auto* transfers : {&added_, &taken_, &finished_}) count(*transfers);
  std::ranges::for_each(queues_, count);
  return slots;
}

Transfer* Mover::add(const Transfer& transfer) {
  Transfer* added = added_.emplace_back(std::make_unique<Transfer>(transfer)).get();
  ++pending_[static_cast<int>(transfer.route)];
  return added;
}

void Mover::dispatch() {
  if (added_.empty()) return;
  {
    const std::scoped_lock lock(mutex_);
    for (auto& transfer : added_) {
      Queue& queue = queues_[static_cast<int>(transfer->route)];
      queue.push_back(std::move(transfer));
    }
  }
  added_.clear();
  work_.notify_all();
}

void Mover::withdraw(Route route) {
  const std::scoped_lock lock(mutex_);
  Queue& queue = queues_[static_cast<int>(route)];
  std::ranges::move(queue, std::back_inserter(finished_));
  queue.clear();
}

std::vector<std::unique_ptr<Transfer>> Mover::collect() {
  const std::scoped_lock lock(mutex_);
  for (const auto& transfer : finished_) --pending_[static_cast<int>(transfer->route)];
  return std::exchange(finished_, {});
}

Mover::Queue& Mover::queue_for(Lane lane) {
  // Each lane serves the first route of its pair, and the second while the first has no transfers.
  static constexpr std::array<std::array<Route, 2>, 6> kServed{{
      {Route::kToDevice, Route::kToDevice},
      {Route::kToHost, Route::kToHost},
      {Route::kFromDisk, Route::kToDisk},
      {Route::kLookUp, Route::kGreet},
      {Route::kFromRemote, Route::kFromRemote},
      {Route::kToRemote, Route::kToRemote},
  }};
  const auto [first, second] = kServed[static_cast<int>(lane)];
  Queue& queue = queues_[static_cast<int>(first)];
  return queue.empty() ? queues_[static_cast<int>(second)] : queue;
}

Mover::Batch Mover::take(Lane lane, int most) {
  const std::scoped_lock lock(mutex_);
  Batch batch;
  for (Queue& queue = queue_for(lane); !queue.empty() && count_of(batch) < most;
       queue.pop_front()) {
    batch.push_back(taken_.emplace_back(std::move(queue.front())).get());
  }
  return batch;
}

void Mover::finish(std::span<Transfer* const> batch) {
  {
    const std::scoped_lock lock(mutex_);
    for (const Transfer* transfer : batch) {
      const auto owner = std::ranges::find(taken_, transfer, &std::unique_ptr<Transfer>::get);
      finished_.push_back(std::move(*owner));
      taken_.erase(owner);
    }
  }
  if (on_finish) on_finish();
}

void Mover::serve(Lane lane, int batch_size, const Handler& handler) {
  while (true) {
    {
      std::unique_lock lock(mutex_);
      work_.wait(lock, [&] { return stopping_ || !queue_for(lane).empty(); });
      if (stopping_) return;
    }
    const Batch batch = take(lane, batch_size);
    if (batch.empty()) continue;
    try {
      handler(batch);
    } catch (const std::exception&) {
      // The cause may be a fault of the GPU, which the next step reports. These blocks become cache
      // misses.
      for (Transfer* transfer : batch) transfer->succeeded = false;
    }
    finish(batch);
  }
}

}  // namespace reasoning_core
