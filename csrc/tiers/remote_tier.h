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

// The radix tree's full pages in a store that other engines share. It counts as no capacity: the
// store may lose any page, and nothing waits for it longer than the timeout without progress.
class RemoteTier {
 public:
  RemoteTier(RadixTree& tree, Storage& storage);

  // A round starts with these: begin(), finish() for each transfer that ended, and check_health().
  void begin();
  void finish(Transfer& transfer);
  // True if it gave up transfers, which are then to be collected.
  bool check_health();
  // After how many seconds a round is due even if nothing happens.
  std::optional<double> patience() const;

  // For a page without a slot. kUnknown means that the store is being asked.
  RemoteCopy locate(Block* block);
  // Into a free slot of the device.
  void start_fetch(Block* block);
  // Offers again those of the path's pages that the store may have lost.
  void note_use(Cursor path);
  void write_behind();
  // The tokens of a computed path that the store has, once all its pages have been offered after
  // the time `since`. Until then it gives nothing, and sees to it that they are.
  std::optional<int> published(Cursor path, double since);

  double now() const { return health_ ? health_->now() : 0; }
  void note_prefill(int rows, double seconds);
  void report(Stats& stats) const;

 private:
  // The transfers of one route that have not been given up.
  struct Awaited {
    std::deque<Transfer*> transfers;  // Oldest first, which is about how they end.
    double last_progress = 0;
  };

  Transfer* start(const Transfer& transfer);
  void finish_fetch(const Transfer& transfer);
  void finish_publishing(const Transfer& transfer);
  bool give_up(Route route);
  void offer(Block* block);

  RadixTree* tree_;
  Mover* mover_;
  RemoteHealth* health_;  // Null without a store.
  PageKeys keys_;
  std::map<Route, Awaited> awaited_;
  std::set<Digest> asked_;
  std::map<Digest, bool> answers_;  // Of this round. A page that misses its answer asks again.
  std::int64_t hits_ = 0, errors_ = 0, pages_written_ = 0;
};

}  // namespace reasoning_core
