#include "tiers/tiers.h"

#include <algorithm>
#include <ranges>

#include "base/fail.h"
#include "base/numeric.h"

namespace reasoning_core {
namespace {

// When every tier is full, no block can come up until another goes down, nor the reverse. The KV of
// up to this many blocks is dropped to break that deadlock.
constexpr int kExchangePages = 4;
// When the pinned pages outgrow the device, up to this many more blocks than necessary go to the
// host, so that slots are free before they are needed.
constexpr int kOverflowLead = 8;
constexpr std::size_t kMostHints = 4096;

bool has_at_most_one_held_child(const Page* page) {
  int held = 0;
  return std::ranges::none_of(page->children,
                              [&](const Page* child) { return child->holds > 0 && ++held > 1; });
}

}  // namespace

Tiers::Tiers(RadixTree& tree, Storage& storage)
    : tree_(&tree),
      pool_(&tree.pool()),
      mover_(&storage.mover),
      disk_(tree, storage),
      remote_(tree, storage) {}

void Tiers::take_finished() {
  bool copy_failed = false;
  for (const auto& transfer : mover_->collect()) {
    if (transfer->block) transfer->block->transfer = nullptr;
    if (is_remote(transfer->route)) {
      remote_.finish(*transfer);
    } else if (transfer->record == kNoRecord) {
      finish_move(*transfer);
      copy_failed = copy_failed || !transfer->succeeded;
    } else {
      disk_.finish(*transfer);
    }
  }
  disk_.take_released_records();
  if (copy_failed) fail(ErrorCode::kInternal, "a copy between the device and the host failed");
}

void Tiers::begin() {
  ++round_;
  remote_.begin();
  take_finished();
  if (remote_.check_health()) take_finished();
  new_pages_ = promotions_ = remote_reads_ = 0;
  parts_ = {};
  to_fetch_.clear();
  keep_overflow_on_host();
  host_surplus_ = pool_->host.blocks(EvictionClass::kPinned).size() - overflow() -
                  mover_->pending(Route::kToDevice);
}

void Tiers::finish_move(const Transfer& transfer) {
  Block* block = transfer.block;
  const bool wanted_back =
      block && block->is_pinned() && transfer.route == Route::kToHost && !transfer.while_pinned;
  if (block && transfer.succeeded && !wanted_back) {
    pool_->place(block, transfer.to);
    pool_->free_slot(transfer.from);
    return;
  }
  pool_->free_slot(transfer.to);
  if (!block) pool_->free_slot(transfer.from);
}

int Tiers::overflow() const {
  const int device = pool_->device.capacity();
  if (tree_->pinned() <= device) return 0;
  return std::min(pool_->host.capacity(),
                  tree_->pinned() - device + std::min(kOverflowLead, device / 8));
}

bool Tiers::prepare(Cursor path, int new_pages) {
  // The walk starts at the path's end, so that if only some blocks can come up from the host, they
  // are the most recent ones.
  const auto first_wanted = static_cast<std::ptrdiff_t>(to_fetch_.size());
  int missing = 0;
  path_.clear();
  Page* page = path.page;
  for (; !page->is_root() && !page->path_ready && page->in_round.number != round_;
       page = page->parent) {
    page->in_round.number = round_;
    page->in_round.usable = check_or_request(&page->kv);
    missing += page->kv.slot == kNoSlot ? 1 : 0;
    path_.push_back(page);
  }
  // This pass makes each page's `usable` cover its ancestors too, so that the walk of a later path
  // can stop where it joins this one.
  bool ready = page->is_root() || page->path_ready || page->in_round.usable;
  for (Page* below : std::views::reverse(path_))
    ready = below->in_round.usable = ready && below->in_round.usable;
  std::reverse(to_fetch_.begin() + first_wanted, to_fetch_.end());
  if (ready) new_pages_ += std::min(missing, new_pages);
  return ready;
}

// A run that is decoding finds its checkpoint in the pool, or the records to fold into it, and so
// never waits for a look-up.
Page* Tiers::find_checkpoint(Page* page) {
  const Checkpoints& checkpoints = tree_->checkpoints();
  Page* const in_pool = checkpoints.nearest(page);
  if (in_pool == page || (in_pool == page->parent &&
                          checkpoints.positions_in(in_pool, in_pool->recent) == kPageTokens))
    return in_pool;
  bool asking = false;
  Page* const found = checkpoints.nearest(page, [&](Page* owner, Part& part) {
    const RemoteCopy copy = locate(owner, part);
    asking = asking || copy == RemoteCopy::kUnknown;
    return copy == RemoteCopy::kThere;
  });
  return asking ? nullptr : found;
}

// Few pages have parts anywhere, so the first block is looked for alone.
RemoteCopy Tiers::locate(Page* page, Part& part) {
  RemoteCopy whole = RemoteCopy::kThere;
  for (int index = 0; index < tree_->checkpoints().slots_of(page, part); ++index) {
    Block* block = Checkpoints::block_of(page, part, index);
    RemoteCopy copy = RemoteCopy::kThere;
    if (block->slot == kNoSlot) {
      if (!disk_.can_restore(block)) copy = remote_.locate(block);
    } else if (block->computed < kPageTokens &&
               !(block->transfer && block->transfer->route == Route::kFromRemote)) {
      copy = RemoteCopy::kAbsent;
    }
    if (copy == RemoteCopy::kAbsent || (copy == RemoteCopy::kUnknown && index == 0)) return copy;
    if (copy == RemoteCopy::kUnknown) whole = copy;
  }
  return whole;
}

// The anchor's own recent part is not worth a read from the disk, unless the run's only copy went
// there. One page of rows brings it back.
bool Tiers::prepare_anchor(Page* anchor, int new_slots) {
  bool ready = true;
  const auto prepare_part = [&](const Page* owner, Part& part) {
    if (std::exchange(part.in_round.number, round_) != round_) {
      part.in_round.usable = true;
      for (const auto& block : part.blocks) {
        if (owner == anchor && block->slot == kNoSlot && block->record == kNoRecord) continue;
        part.in_round.usable = check_or_request(block.get()) && part.in_round.usable;
      }
    }
    ready = ready && part.in_round.usable;
  };
  tree_->checkpoints().for_each_part(anchor, prepare_part);
  prepare_part(anchor, anchor->recent);
  if (ready)
    parts_ = {parts_.runs + 1, parts_.slots + new_slots, std::max(parts_.largest, new_slots)};
  return ready;
}

// A run that starts a page holds both its old and its new parts for one step. Siblings often do so
// together, and making room for them all would evict blocks that other runs need. So beyond the
// slots that are free or cheap to evict, only a few runs get room, and the rest wait a step.
int Tiers::slots_for_parts() const {
  const SlotRange& device = pool_->device;
  const int cheap = device.free() + device.blocks(EvictionClass::kCached).size() +
                    device.blocks(EvictionClass::kReplayable).size() - new_pages_;
  const int least = parts_.largest + tree_->part_sizes().further_spare_slots(parts_.runs);
  return std::min(parts_.slots, std::max(cheap, least));
}

bool Tiers::check_or_request(Block* block) {
  if (block->transfer) return is_readable_in_transfer(*block);
  if (pool_->on_host(block->slot) && host_surplus_ > 0) {
    --host_surplus_;
    ++promotions_;
  } else if (block->slot != kNoSlot) {
    return true;
  } else if (!disk_.can_restore(block)) {
    const RemoteCopy copy = remote_.locate(block);
    if (copy != RemoteCopy::kThere) return copy == RemoteCopy::kAbsent;
    ++remote_reads_;
  }
  to_fetch_.push_back(block);
  return false;
}

// Blocks that went to the host as overflow come back when the device has room. Steps go on using
// them on the host while they wait.
void Tiers::request_host_surplus() {
  Block* block = pool_->host.blocks(EvictionClass::kPinned).newest();
  for (; block && host_surplus_ > 0; block = block->by_use.older) {
    if (block->part || !block->page->path_ready || block->transfer) continue;
    --host_surplus_;
    ++promotions_;
    to_fetch_.push_back(block);
  }
}

void Tiers::move(int headroom, const Cursor* upcoming) {
  request_host_surplus();
  new_pages_ += slots_for_parts();
  const int spare = tree_->checkpoints().spare();
  const int unpinned = pool_->device.capacity() - (tree_->pinned() - spare - overflow());
  headroom += spare;
  const bool has_lower_tier = capacity() > pool_->device.capacity();
  const int keep_free = new_pages_ + (has_lower_tier ? std::clamp(unpinned, 0, headroom) : 0);
  const int restores =
      std::min(count_of(to_fetch_) - promotions_ - remote_reads_, mover_->room(Route::kFromDisk));
  // Slots for remote reads are urgent, since computing those pages would take the same slots.
  const int remote_reads = std::min(remote_reads_, mover_->room(Route::kFromRemote));
  const int promotions = std::min(promotions_, mover_->room(Route::kToDevice));
  // Each fetch frees a place in a lower tier, so KV is dropped for the sake of fetches only when
  // none is under way.
  const bool fetching = mover_->pending(Route::kFromDisk) + mover_->pending(Route::kToDevice) > 0;
  const int exchange = fetching ? 0 : std::min(restores + promotions, kExchangePages);

  make_room(pool_->device, new_pages_ + exchange + remote_reads,
            keep_free + restores + promotions + remote_reads);
  for (Block* block : to_fetch_) fetch(block, keep_free);
  // If no local transfer is under way, no more slots will come free. The fetches must then use the
  // headroom rather than wait for it.
  if (!busy_locally()) {
    for (Block* block : to_fetch_) fetch(block, new_pages_);
  }
  if (to_fetch_.empty()) {
    follow_hints(keep_free);
    if (upcoming && has_lower_tier && pool_->device.free() > keep_free)
      fetch_path(*upcoming, keep_free);
  }
  if (spare_slots_ > 0) {
    const int unheld = pool_->device.free() + pool_->device.blocks(EvictionClass::kCached).size();
    make_room(pool_->device, 0, std::min(keep_free + spare_slots_, unheld));
  }
  remote_.write_behind();
  disk_.write_behind();
  mover_->dispatch();
}

void Tiers::make_room(SlotRange& range, int urgent, int wanted) {
  const bool on_host = &range == &pool_->host;
  int coming = range.free() + mover_->pending(on_host ? Route::kToDevice : Route::kToHost);
  if (!on_host && coming < wanted && pool_->host.capacity() > 0) make_room_on_host(wanted - coming);
  for (Block* block = range.first_victim(); block && coming < wanted;) {
    Block* const next = range.victim_after(block);
    if (block->transfer) {
      // `coming` already counts the moves between the device and the host. A block in a disk
      // transfer can be evicted when that ends, so it counts too, except that an urgent need does
      // not wait for a block that is merely cached. Nothing waits for a remote transfer.
      if (block->transfer->record != kNoRecord && (block->is_held() || coming >= urgent)) ++coming;
    } else if (demote(block, coming < urgent)) {
      ++coming;
    } else {
      break;
    }
    block = next;
  }
  if (on_host) host_freeing_ = coming > range.free();
}

void Tiers::make_room_on_host(int count) {
  const int victims = pool_->device.capacity() - pool_->device.free() -
                      pool_->device.blocks(EvictionClass::kPinned).size();
  make_room(pool_->host, 0, std::min(count, victims));
}

bool Tiers::demote(Block* block, bool urgent) {
  if (!pool_->on_host(block->slot) && (pool_->host.free() > 0 || host_freeing_)) {
    if (pool_->host.free() == 0 || mover_->room(Route::kToHost) == 0) return false;
    start_move(block, pool_->host);
    return true;
  }
  if (block->part && block->computed < kPageTokens) {
    tree_->evict(block);
  } else if (!disk_.evict_if_saved(block)) {
    // A held page's block is saved before it is evicted. A cached block is saved only if its slot
    // is not urgent and it is full, since a partial block is seldom found again.
    const bool live = block->is_held();
    if (live || (!urgent && block->computed == kPageTokens)) {
      if (mover_->room(Route::kToDisk) == 0) return false;
      if (disk_.start_save(block)) return true;
      // The disk has no record to spare, but a transfer that ends may release one.
      if (live && (!urgent || mover_->pending_on_disk() > 0)) return false;
    }
    tree_->evict(block);
  }
  ++evictions_;
  return true;
}

// The overflow is taken from the oldest blocks in the device's pinned list.
void Tiers::keep_overflow_on_host() {
  int lacking = overflow() - pool_->host.blocks(EvictionClass::kPinned).size();
  if (lacking <= 0) return;
  selected_.clear();
  for (Block* block = pool_->device.blocks(EvictionClass::kPinned).oldest(); block && lacking > 0;
       block = block->by_use.newer) {
    if (block->transfer && block->transfer->route != Route::kToHost) continue;
    if (block->computed < kPageTokens && pool_->device.free() > tree_->part_sizes().spare_slots())
      continue;
    if (!block->transfer) selected_.push_back(block);
    --lacking;
  }
  make_room(pool_->host, count_of(selected_), count_of(selected_));
  for (Block* block : selected_) {
    if (pool_->host.free() == 0 || mover_->room(Route::kToHost) == 0) return;
    start_move(block, pool_->host);
  }
}

void Tiers::start_move(Block* block, SlotRange& to) {
  block->transfer = mover_->add({.route = &to == &pool_->host ? Route::kToHost : Route::kToDevice,
                                 .block = block,
                                 .from = block->slot,
                                 .to = to.allocate(),
                                 .while_pinned = block->is_pinned()});
}

bool Tiers::fetch(Block* block, int keep_free) {
  if (block->transfer || pool_->device.free() <= keep_free) return false;
  if (block->slot != kNoSlot) {
    if (mover_->room(Route::kToDevice) == 0) return false;
    start_move(block, pool_->device);
  } else if (disk_.can_restore(block)) {
    if (mover_->room(Route::kFromDisk) == 0) return false;
    disk_.start_restore(block);
  } else {
    const RemoteCopy copy = remote_.locate(block);
    // If no tier has the block any more, there is nothing to fetch.
    if (copy == RemoteCopy::kAbsent) return true;
    if (copy == RemoteCopy::kUnknown || mover_->room(Route::kFromRemote) == 0) return false;
    remote_.start_fetch(block);
  }
  return true;
}

bool Tiers::is_below(Block* block) {
  if (block->transfer) return block->transfer->route == Route::kToHost;
  if (block->slot != kNoSlot) return pool_->on_host(block->slot);
  return disk_.can_restore(block) || remote_.locate(block) != RemoteCopy::kAbsent;
}

int Tiers::fetch_path(Cursor path, int keep_free) {
  selected_.clear();
  tree_->checkpoints().for_each_part(path.page, [&](Page* owner, Part& part) {
    if (part.pins > 0 || locate(owner, part) == RemoteCopy::kAbsent) return;
    for (const auto& block : part.blocks) {
      if (is_below(block.get())) selected_.push_back(block.get());
    }
  });
  for (Page* page = path.page; !page->is_root() && page->pins == 0; page = page->parent) {
    if (is_below(&page->kv)) selected_.push_back(&page->kv);
  }
  return static_cast<int>(std::ranges::count_if(
      std::views::reverse(selected_), [&](Block* block) { return !fetch(block, keep_free); }));
}

void Tiers::prefetch(Cursor path) { add_hint(path, prefetches_, offloads_); }
void Tiers::offload(Cursor path) { add_hint(path, offloads_, prefetches_); }

void Tiers::add_hint(Cursor path, std::deque<Cursor>& hints, std::deque<Cursor>& opposites) {
  std::erase_if(opposites, [&](Cursor other) {
    if (other.page == path.page) tree_->release(other, Release::kDiscard);
    return other.page == path.page;
  });
  if (hints.size() < kMostHints) hints.push_back(tree_->fork(path));
}

// An unfinished hint is kept for as long as transfers are under way that may let it make progress.
void Tiers::follow_hints(int keep_free) {
  std::erase_if(offloads_, [&](Cursor path) {
    const bool over = offload_path(path) || !busy();
    if (over) tree_->release(path, Release::kDiscard);
    return over;
  });
  while (!prefetches_.empty()) {
    const Cursor path = prefetches_.front();
    const int to_pin = tree_->slots_to_pin(path, path.page);
    const bool fits = to_pin + tree_->pinned() + keep_free <= pool_->device.capacity();
    int left = fetch_path(path, keep_free);
    if (left > 0 && fits) {
      // The pin keeps make_room() from evicting the path's own blocks.
      Page* anchor = nullptr;
      tree_->pin(path);
      tree_->move_anchor(anchor, path.page, true);
      make_room(pool_->device, 0, keep_free + left);
      tree_->move_anchor(anchor, nullptr, true);
      tree_->unpin(path);
      left = fetch_path(path, keep_free);
    }
    if (left > 0 && fits && busy()) return;
    tree_->release(path, Release::kDiscard);
    prefetches_.pop_front();
  }
}

bool Tiers::offload_path(Cursor path) {
  selected_.clear();
  for (Page* page = path.page; !page->is_root() && page->pins + page->user_pins == 0 &&
                               (page == path.page || has_at_most_one_held_child(page));
       page = page->parent) {
    page->for_each_block([&](Block* block) {
      if (block->slot != kNoSlot && !block->is_pinned() &&
          (block->transfer || !pool_->on_host(block->slot)))
        selected_.push_back(block);
    });
  }
  for (Block* block : std::views::reverse(selected_)) pool_->update_lru(block, true);
  if (pool_->host.capacity() > 0) make_room_on_host(count_of(selected_));
  for (Block* block : selected_) {
    if (!block->transfer && !demote(block, false)) break;
  }
  return std::ranges::all_of(selected_, [](const Block* block) {
    return block->slot == kNoSlot || (block->transfer && block->transfer->route == Route::kToHost);
  });
}

void Tiers::note_use(Cursor path) {
  disk_.note_use(path);
  remote_.note_use(path);
  for (const Page* page = path.page; !page->is_root() && page->pins == 0; page = page->parent) {
    if (page->kv.slot != kNoSlot) ++(pool_->on_host(page->kv.slot) ? host_hits_ : device_hits_);
  }
}

void Tiers::report(Stats& stats) const {
  stats.pages_live = pool_->live();
  stats.pages_cached = pool_->cached();
  stats.pages_free = pool_->capacity() - pool_->live() - pool_->cached();
  stats.pages_evicted = evictions_;
  const auto bytes_in = [&](const SlotRange& range) {
    return (range.live() + range.cached()) * stats.page_bytes;
  };
  stats.device_bytes = bytes_in(pool_->device);
  stats.device_bytes_live = pool_->device.live() * stats.page_bytes;
  stats.device_hits = device_hits_;
  stats.host_bytes = bytes_in(pool_->host);
  stats.host_bytes_live = pool_->host.live() * stats.page_bytes;
  stats.host_hits = host_hits_;
  stats.transfers_pending = mover_->pending();
  disk_.report(stats);
  remote_.report(stats);
}

}  // namespace reasoning_core
