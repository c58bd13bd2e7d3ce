// The simulator's stand-ins for the Mover's threads and for the remote store. They move no bytes,
// and only work out when each transfer ends on the virtual clock. All times are in seconds.
#pragma once

#include <limits>
#include <vector>

#include "simulate/cost_model.h"
#include "tiers/disk_index.h"
#include "tiers/mover.h"

namespace reasoning_core::simulate {

constexpr double kNever = std::numeric_limits<double>::infinity();

// The remote store that all the workers share, and the network that leads to it. The store evicts
// the least recently used block.
class Fabric {
 public:
  // The store holds `pages` blocks, and the network takes `page_seconds` to carry each.
  Fabric(int pages, double page_seconds) : index_(pages), page_seconds_(page_seconds) {}

  bool has_store() const { return index_.capacity() > 0; }
  // Queues this many blocks on the network, behind those that any worker sent before. Returns the
  // time at which the last of them arrives.
  double transmit(int pages, double now);
  // Applies a remote transfer to the store, and sets the transfer's `succeeded`.
  void serve(Transfer& transfer);

 private:
  DiskIndex index_;
  double page_seconds_;
  double free_at_ = 0;
};

// Carries out the transfers of one worker's Mover. Each of the Mover's lanes has a link with a
// latency and a bandwidth, which carries one batch at a time.
class Links {
 public:
  Links(Mover& mover, Fabric& fabric, const Machine& machine, double page_bytes);

  // Gives a batch to each idle link whose lane has transfers waiting.
  void start_idle(double now);
  // Finishes the batches that end by `time`. Each link starts its next batch as the last one ends.
  void run_until(double time);
  // Returns the time at which the next batch ends, or kNever if every link is idle.
  double next_end() const;

  double pages_moved = 0;

 private:
  struct Link {
    Lane lane;
    double latency;
    double page_seconds;
    Mover::Batch batch{};
    double ends = kNever;
  };

  void take(Link& link, double now);

  Mover* mover_;
  Fabric* fabric_;
  std::vector<Link> links_;
};

}  // namespace reasoning_core::simulate
