#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "cache/radix_tree.h"
#include "tiers/disk_tier.h"
#include "tiers/remote_tier.h"

namespace reasoning_core {

// Decides which pages move between the device, the host, the disk and a remote store.
//
// It works in rounds, between steps: begin(), prepare() for each running path, then move(). So a
// transfer never starts on a page that a step is writing, or into a slot that one is reading.
class Tiers {
 public:
  Tiers(RadixTree& tree, Storage& storage);

  // The most pages that can be kept anywhere.
  std::int64_t capacity() const {
    return std::int64_t{tree_->pool().capacity()} + disk_.capacity();
  }
  // Whether a transfer is under way, whose end calls for another round.
  bool busy() const { return mover_->pending() > 0; }
  // The same, for those that are sure to end soon.
  bool busy_locally() const { return mover_->pending() > mover_->pending_remotely(); }
  RemoteTier& remote() { return remote_; }

  // Takes in the transfers that have ended. The pins must not change from here to move().
  void begin();
  // For a pinned path that may start `new_pages` in this step. False if it has to wait.
  bool prepare(Cursor path, int new_pages);
  // Frees the slots that were asked for and `headroom` more, and starts transfers. `upcoming` is a
  // held path that will run soon, or null.
  void move(int headroom, const Cursor* upcoming);

  // From now on move() also keeps this many slots free, as far as that costs only cached pages.
  void keep_spare(int slots) { spare_ = slots; }

  // Hints, for a held path, which the next rounds act on.
  void prefetch(Cursor path);
  void offload(Cursor path);

  // For a path that is about to be pinned.
  void note_use(Cursor path);
  void report(Stats& stats) const;

 private:
  int overflow() const;
  void take_finished();
  void finish_move(const Transfer& transfer);
  bool survey(Block* block);
  void want_surplus_back();
  void add_hint(Cursor path, std::deque<Cursor>& hints, std::deque<Cursor>& opposites);
  void make_room(SlotRange& range, int urgent, int wanted);
  void make_room_below(int count);
  bool push_down(Block* block, bool urgent);
  void keep_overflow_on_host();
  void start_move(Block* block, SlotRange& to);
  bool fetch(Block* block, int keep_free);
  int fetch_path(Cursor path, int keep_free);
  void follow_hints(int keep_free);
  bool offload_path(Cursor path);

  RadixTree* tree_;
  PagePool* pool_;
  Mover* mover_;
  DiskTier disk_;
  RemoteTier remote_;

  std::uint64_t round_ = 0;
  int host_surplus_ = 0;  // Pinned pages on the host beyond overflow(), not yet asked for.
  int new_pages_ = 0;
  int spare_ = 0;
  int promotions_ = 0;  // These two: of wanted_.
  int remote_reads_ = 0;
  bool host_freeing_ = false;  // Slots there will come free.
  std::vector<Page*> path_;
  std::vector<Block*> blocks_;
  std::vector<Block*> wanted_;
  std::deque<Cursor> prefetches_, offloads_;  // Held.
  std::int64_t device_hits_ = 0, host_hits_ = 0, evictions_ = 0;
};

}  // namespace reasoning_core
