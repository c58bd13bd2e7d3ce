#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <set>

#include "cache/radix_tree.h"
#include "reasoning_core/results.h"
#include "tiers/page_keys.h"
#include "tiers/storage.h"

namespace reasoning_core {

// The remote store's part of Tiers. It publishes full blocks to a store that other engines share,
// and fetches blocks from there, by giving transfers to the Mover. The store adds no capacity,
// because it may lose any block. Nothing waits for it for longer than the timeout without progress.
// Without a store, every block is absent and nothing is published.
class RemoteTier {
 public:
  RemoteTier(RadixTree& tree, Storage& storage);

  // Tiers starts each round with begin(), then calls finish() for each remote transfer that has
  // ended, and then calls check_health().
  void begin();
  void finish(Transfer& transfer);
  // Gives up the transfers that a slow or failed store is holding up, and greets a failed store
  // when that is due. Returns true if it gave up any, and the caller must then collect from the
  // Mover again.
  bool check_health();
  // Returns the seconds after which a round is due even if nothing happens, to notice a timeout or
  // to send a greeting. Returns nothing if no such round is needed.
  std::optional<double> seconds_until_due() const;

  // Returns whether the store has a block that has no slot. kUnknown means that the store is being
  // asked, and that the caller should try again in a later round.
  RemoteCopy locate(Block* block);
  // Starts to read the block into a slot of the device, which must have a free one.
  void start_fetch(Block* block);
  // Queues for publication again those of the path's blocks that the store may have lost.
  void note_use(Cursor path);
  // Publishes the queued full blocks in the background.
  void write_behind();
  // Returns how many tokens of a computed path the store has, once all the path's full blocks have
  // been offered to it at or after the time `since`. Until then, it queues the remaining blocks and
  // returns nothing. If the store is down, it returns the count so far.
  std::optional<int> published(Cursor path, double since);

  double now() const { return health_ ? health_->now() : 0; }
  void note_prefill(int rows, double seconds);
  void report(Stats& stats) const;

 private:
  // The pending transfers of one route that have not been given up.
  struct Awaited {
    // The oldest comes first. Transfers end in about that order, so searches are short.
    std::deque<Transfer*> transfers;
    // This is the time at which a transfer last ended, or at which the route stopped being idle.
    double last_progress = 0;
  };

  Transfer* start(const Transfer& transfer);
  void finish_fetch(const Transfer& transfer);
  void finish_publishing(const Transfer& transfer);
  bool give_up(Route route);
  // Queues the block for write_behind(), unless it is queued already.
  void offer(Block* block);

  RadixTree* tree_;
  Mover* mover_;
  // This is null if there is no remote store.
  RemoteHealth* health_;
  PageKeys keys_;
  std::map<Route, Awaited> awaited_;
  // Look-ups of these keys are under way.
  std::set<Digest> asked_;
  // These look-ups ended in this round. An answer that locate() does not use in the round is
  // dropped, and the key is looked up again when it is needed.
  std::map<Digest, bool> answers_;
  std::int64_t hits_ = 0, errors_ = 0, pages_written_ = 0;
};

}  // namespace reasoning_core
