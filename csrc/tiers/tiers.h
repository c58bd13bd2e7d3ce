#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "cache/radix_tree.h"
#include "tiers/disk_tier.h"
#include "tiers/remote_tier.h"

namespace reasoning_core {

// Decides which blocks move between the tiers (the device, the host, the disk and a remote store),
// and which are evicted. The Scheduler calls it, and the Mover does the copying in the background.
//
// It works in rounds, between steps. A round is begin(), then prepare() for each running run's
// path, and then move(). So a transfer never starts on a block that a step is writing, or into a
// slot that a step is reading.
//
// Pinned blocks normally stay on the device. When they do not all fit, some stay on the host, where
// attention reads them. Those blocks are called the overflow.
class Tiers {
 public:
  Tiers(RadixTree& tree, Storage& storage);

  // Returns how many blocks the device, the host and the disk can keep together.
  std::int64_t capacity() const {
    return std::int64_t{tree_->pool().capacity()} + disk_.capacity();
  }
  // Returns whether any transfer is pending. Another round is needed when one ends.
  bool busy() const { return mover_->pending() > 0; }
  // Returns whether a host or disk transfer is pending. Unlike a remote one, such a transfer is
  // sure to end soon.
  bool busy_locally() const { return mover_->pending() > mover_->pending_remotely(); }
  RemoteTier& remote() { return remote_; }

  // Applies the transfers that have ended, and starts none. Call it only while no step runs.
  void take_finished();
  // Starts a round, and applies the transfers that have ended. Only the anchors' pins may change
  // from this call until move().
  void begin();
  // Returns true if the coming step can use or compute every page of a pinned path, and then asks
  // move() for slots for up to `new_pages` of them. Returns false if the path has to wait, and asks
  // move() to fetch its blocks from the lower tiers.
  bool prepare(Cursor path, int new_pages);
  // The next two functions serve a model with parts, after prepare() has accepted the path. This
  // one returns the nearest page, from `page` upwards, whose checkpoint some tier has. It returns
  // null while the remote store is being asked.
  Page* find_checkpoint(Page* page);
  // This does for the parts of a pinned anchor what prepare() does for a path. If they are ready,
  // it asks move() for `new_slots` more slots.
  bool prepare_anchor(Page* anchor, int new_slots);
  // Ends the round. It frees the slots that prepare() asked for and up to `headroom` more, and
  // starts transfers. `upcoming` is null, or a held path that will run soon and is worth
  // prefetching.
  void move(int headroom, const Cursor* upcoming);

  // Makes later calls of move() keep this many more slots free, as far as evicting cached blocks
  // can provide them. The engine uses these slots for drafts.
  void keep_spare(int slots) { spare_slots_ = slots; }

  // These two functions are hints to bring a held path to the device, or to send it to a lower
  // tier. Later rounds act on them. Each cancels the opposite hint for a path that ends on the same
  // page.
  void prefetch(Cursor path);
  void offload(Cursor path);

  // Counts the cache hits of a path that is about to be pinned, and keeps its copies on disk and in
  // the remote store fresh.
  void note_use(Cursor path);
  void report(Stats& stats) const;

 private:
  // Returns how many pinned blocks belong on the host, because the device is too small for them.
  int overflow() const;
  // Returns how many of the slots that prepare_anchor() asked for are worth an eviction.
  int slots_for_parts() const;
  // Applies the result of a copy between the device and the host.
  void finish_move(const Transfer& transfer);
  // Returns whether the coming step can use the block, or compute it. If not, the block is in a
  // transfer, is being looked up in the remote store, or has been added to to_fetch_.
  bool check_or_request(Block* block);
  // Returns whether some tier has every block of a full part.
  RemoteCopy locate(Page* page, Part& part);
  // Returns whether the block has to come up from a lower tier, or soon will have to.
  bool is_below(Block* block);
  void request_host_surplus();
  void add_hint(Cursor path, std::deque<Cursor>& hints, std::deque<Cursor>& opposites);
  // Frees slots of the range until `wanted` are free or soon will be. For the first `urgent` of
  // them, it may drop KV that it would otherwise save to disk first.
  void make_room(SlotRange& range, int urgent, int wanted);
  // Frees host slots for `count` blocks from the device, or for all the unpinned ones if they are
  // fewer.
  void make_room_on_host(int count);
  // Frees the block's slot, at once by eviction or later through a transfer to a lower tier.
  // Returns false if the block has to stay for now.
  bool demote(Block* block, bool urgent);
  void keep_overflow_on_host();
  void start_move(Block* block, SlotRange& to);
  // Starts to bring a block from a lower tier to the device, if that leaves `keep_free` slots free.
  // Returns false if the transfer cannot start now.
  bool fetch(Block* block, int keep_free);
  // Fetches the blocks of the path's unpinned pages, and returns how many of them could not start.
  int fetch_path(Cursor path, int keep_free);
  void follow_hints(int keep_free);
  // Demotes the blocks of the path that no other branch shares. Returns true once they have all
  // left the device, or are on their way to the host.
  bool offload_path(Cursor path);

  RadixTree* tree_;
  PagePool* pool_;
  Mover* mover_;
  DiskTier disk_;
  RemoteTier remote_;

  std::uint64_t round_ = 0;
  // The host has this many pinned blocks beyond overflow() that are not yet due to move to the
  // device.
  int host_surplus_ = 0;
  // The coming step may need this many slots for pages that it starts to compute.
  int new_pages_ = 0;
  // These describe this round's successful calls of prepare_anchor(): their number, the sum of the
  // slots that they asked for, and the largest single request.
  struct PartRequests {
    int runs = 0, slots = 0, largest = 0;
  } parts_;
  int spare_slots_ = 0;
  // This many of the blocks in to_fetch_ are on the host.
  int promotions_ = 0;
  // This many of the blocks in to_fetch_ are in the remote store. The remainder are on disk.
  int remote_reads_ = 0;
  // This is true if transfers that are under way will free slots on the host.
  bool host_freeing_ = false;
  // These two lists are temporaries of single functions, and are members only to save allocations.
  std::vector<Page*> path_;
  std::vector<Block*> selected_;
  // Running runs need these blocks on the device, and this round's move() fetches them.
  std::vector<Block*> to_fetch_;
  // These hints wait to be acted on. Each cursor has its own hold.
  std::deque<Cursor> prefetches_, offloads_;
  std::int64_t device_hits_ = 0, host_hits_ = 0, evictions_ = 0;
};

}  // namespace reasoning_core
