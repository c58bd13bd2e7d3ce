#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "cache/transfer.h"

namespace reasoning_core {

// Each works beside the others. Reads and writes share the disk's, and reads go first. The last
// three are a remote store's.
enum class Lane : std::uint8_t { kUp, kDown, kDisk, kAsk, kFetch, kPublish };

// Bounded queues of transfers, between the engine and whoever carries them out: threads, or a
// simulation or a test that calls take() and finish() itself.
class Mover {
 public:
  using Batch = std::vector<Transfer*>;
  // Carries out transfers of one route, and marks those that succeeded.
  using Carrier = std::function<void(std::span<Transfer* const>)>;

  explicit Mover(int most_on_route) : most_on_route_(most_on_route) {}
  Mover(const Mover&) = delete;
  Mover& operator=(const Mover&) = delete;
  ~Mover() { stop(); }

  void add_thread(Lane lane, int batch_size, Carrier carrier);
  // Waits for the batches that have been taken. The rest stay undone.
  void stop();
  // Called after each finish(), on its thread. Set it before the first transfer.
  std::function<void()> on_finish;

  // The engine's side, for one thread at a time. Pending ones are those not yet collected.
  int pending(Route route) const { return pending_[static_cast<int>(route)]; }
  int pending() const;
  int pending_on_disk() const { return pending(Route::kFromDisk) + pending(Route::kToDisk); }
  int pending_remotely() const;
  int room(Route route) const { return most_on_route_ - pending(route); }
  Transfer* add(const Transfer& transfer);
  // Hands over those added, together so that they make full batches.
  void dispatch();
  // Ends, undone, those of the route that were handed over and that no carrier has taken.
  void withdraw(Route route);
  std::vector<std::unique_ptr<Transfer>> collect();

  // The carriers' side. A batch is the carrier's until it is finished.
  Batch take(Lane lane, int most);
  void finish(std::span<Transfer* const> batch);

 private:
  using Queue = std::deque<std::unique_ptr<Transfer>>;

  Queue& queue_for(Lane lane);
  void serve(Lane lane, int batch_size, const Carrier& carrier);

  int most_on_route_;
  std::array<int, kRoutes> pending_{};
  std::vector<std::unique_ptr<Transfer>> added_;

  std::mutex mutex_;
  std::condition_variable work_;
  std::array<Queue, kRoutes> queues_;
  std::vector<std::unique_ptr<Transfer>> taken_, finished_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace reasoning_core
