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

// A lane is a group of routes that the same threads serve. Lanes work in parallel. kHostToDevice
// copies from the host to the device, and kDeviceToHost copies the other way. kDisk does both reads
// and writes, and reads go first. The last three lanes serve the remote store, and its greetings go
// on kLookUp.
enum class Lane : std::uint8_t { kHostToDevice, kDeviceToHost, kDisk, kLookUp, kFetch, kPublish };

// The Mover has a bounded queue of transfers for each route, between the engine and whatever
// carries the transfers out. That is normally the Mover's own threads, but a simulation or a test
// can call take() and finish() itself.
//
// A transfer goes through add(), dispatch(), take(), finish() and collect(), in that order.
class Mover {
 public:
  using Batch = std::vector<Transfer*>;
  // A handler carries out a batch of transfers of one route, and marks those that succeeded. If it
  // throws, the whole batch fails.
  using Handler = std::function<void(std::span<Transfer* const>)>;

  explicit Mover(int most_on_route) : most_on_route_(most_on_route) {}
  Mover(const Mover&) = delete;
  Mover& operator=(const Mover&) = delete;
  ~Mover() { stop(); }

  // Starts a thread that passes the lane's transfers to `handler`, up to `batch_size` at a time.
  void add_thread(Lane lane, int batch_size, Handler handler);
  // Joins the threads once they finish the batches that they have taken. The transfers that are
  // still queued are not carried out.
  void stop();
  // finish() calls this function last, on its own caller's thread. Set it before the first
  // transfer.
  std::function<void()> on_finish;

  // The functions from here to collect() are the engine's side, which only one thread may use at a
  // time. A transfer is pending from add() until collect() returns it.
  int pending(Route route) const { return pending_[static_cast<int>(route)]; }
  int pending() const;
  int pending_on_disk() const { return pending(Route::kFromDisk) + pending(Route::kToDisk); }
  int pending_remotely() const;
  // Counts the slots that belong to pending transfers and to no block: the target of a move between
  // the device and the host, and every slot of a transfer whose block has been dropped.
  int slots_held();
  // Returns how many more transfers the route can take. Callers check this before add().
  int room(Route route) const { return most_on_route_ - pending(route); }
  // Returns the Mover's own copy of the transfer, which lives until collect() hands it back.
  Transfer* add(const Transfer& transfer);
  // Queues all the transfers that were added since the last call. They are queued together so that
  // they make full batches.
  void dispatch();
  // Ends the route's transfers that were dispatched but not yet taken, without carrying them out.
  // collect() then returns them as not succeeded.
  void withdraw(Route route);
  // Returns the transfers that have ended since the last call.
  std::vector<std::unique_ptr<Transfer>> collect();

  // These two functions are the handlers' side, and any thread may call them. take() returns up to
  // `most` transfers of one route without waiting, and its caller has them until finish().
  Batch take(Lane lane, int most);
  void finish(std::span<Transfer* const> batch);

 private:
  using Queue = std::deque<std::unique_ptr<Transfer>>;

  Queue& queue_for(Lane lane);
  void serve(Lane lane, int batch_size, const Handler& handler);

  int most_on_route_;
  std::array<int, kRoutes> pending_{};
  std::vector<std::unique_ptr<Transfer>> added_;

  // The mutex guards queues_, taken_, finished_ and stopping_.
  std::mutex mutex_;
  std::condition_variable work_;
  std::array<Queue, kRoutes> queues_;
  std::vector<std::unique_ptr<Transfer>> taken_, finished_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace reasoning_core
