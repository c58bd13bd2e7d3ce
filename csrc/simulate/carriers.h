#pragma once

#include <limits>
#include <vector>

#include "simulate/cost_model.h"
#include "tiers/disk_index.h"
#include "tiers/mover.h"

namespace reasoning_core::simulate {

constexpr double kNever = std::numeric_limits<double>::infinity();

// The store that the workers share, which forgets what was least recently used, and the way to it.
class Fabric {
 public:
  Fabric(int pages, double page_seconds) : index_(pages), page_seconds_(page_seconds) {}

  bool has_store() const { return index_.capacity() > 0; }
  // When pages that set out now have got through, behind those of all workers before them.
  double carry(int pages, double now);
  void serve(Transfer& transfer);

 private:
  DiskIndex index_;
  double page_seconds_;
  double free_at_ = 0;
};

// Carries out a mover's transfers, each lane one batch at a time.
class Carriers {
 public:
  Carriers(Mover& mover, Fabric& fabric, const Machine& machine, double page_bytes);

  void start_idle(double now);
  // Ends the batches that are due, and starts the next.
  void run_until(double time);
  double next_end() const;

  double pages_moved = 0;

 private:
  struct Carrier {
    Lane lane;
    double latency;
    double page_seconds;
    Mover::Batch batch{};
    double ends = kNever;
  };

  void take(Carrier& carrier, double now);

  Mover* mover_;
  Fabric* fabric_;
  std::vector<Carrier> carriers_;
};

}  // namespace reasoning_core::simulate
