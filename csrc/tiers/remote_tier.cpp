#include "tiers/remote_tier.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"

namespace reasoning_core {
namespace {

// This many writes keep the network busy through a step. Each occupies a slot that cannot be reused
// until it ends, so the number is limited.
constexpr int kBackgroundPublications = 128;
constexpr double kSecondsBetweenChecks = 0.02;

}  // namespace

RemoteTier::RemoteTier(RadixTree& tree, Storage& storage)
    : tree_(&tree),
      mover_(&storage.mover),
      health_(storage.remote_health.get()),
      keys_(tree, storage.identity) {}

void RemoteTier::begin() {
  answers_.clear();
  if (health_) health_->tick();
}

Transfer* RemoteTier::start(const Transfer& transfer) {
  Awaited& awaited = awaited_[transfer.route];
  if (awaited.transfers.empty()) awaited.last_progress = now();
  return awaited.transfers.emplace_back(mover_->add(transfer));
}

void RemoteTier::finish(Transfer& transfer) {
  Awaited& awaited = awaited_[transfer.route];
  const auto place = std::ranges::find(awaited.transfers, &transfer);
  const bool was_awaited = place != awaited.transfers.end();
  if (was_awaited) {
    awaited.transfers.erase(place);
    awaited.last_progress = now();
  }
  if (transfer.failure && (transfer.route == Route::kGreet || (was_awaited && health_->is_up()))) {
    errors_ += health_->is_up() ? 1 : 0;
    health_->note_failure(*transfer.failure);
  }
  const bool answered = was_awaited && !transfer.failure;
  if (transfer.route == Route::kGreet) {
    if (transfer.succeeded) health_->note_recovery();
  } else if (transfer.route == Route::kLookUp) {
    if (was_awaited) asked_.erase(transfer.entry.key);
    if (answered) answers_[transfer.entry.key] = transfer.succeeded;
    if (answered) health_->note_read(false, transfer.seconds);
  } else if (transfer.route == Route::kFromRemote) {
    finish_fetch(transfer);
    if (answered) health_->note_read(transfer.succeeded, transfer.seconds);
  } else if (answered || transfer.succeeded) {
    finish_publishing(transfer);
  } else if (transfer.block) {
    offer(transfer.block);
  }
  const Slot slot = std::max(transfer.from, transfer.to);
  if (!transfer.block && slot != kNoSlot) tree_->pool().free_slot(slot);
}

void RemoteTier::finish_fetch(const Transfer& transfer) {
  errors_ += transfer.damaged ? 1 : 0;
  if (transfer.damaged) health_->note_damage();
  Block* block = transfer.block;
  if (!block) return;
  if (!transfer.succeeded) {
    const bool stays = block->page->holds > 0;
    tree_->evict(block);
    if (stays) block->remote = RemoteCopy::kAbsent;
    return;
  }
  ++hits_;
  tree_->mark_computed(block, kPageTokens);
  tree_->pool().unpublished.remove(block);
  block->offered = now();
}

void RemoteTier::finish_publishing(const Transfer& transfer) {
  pages_written_ += transfer.sent ? 1 : 0;
  errors_ += transfer.succeeded ? 0 : 1;
  health_->note_write(transfer.succeeded);
  if (!transfer.block) return;
  transfer.block->remote = transfer.succeeded ? RemoteCopy::kThere : RemoteCopy::kAbsent;
  transfer.block->offered = now();
}

bool RemoteTier::check_health() {
  if (!health_) return false;
  const double time = now();
  const bool overdue = std::ranges::any_of(awaited_, [&](const auto& entry) {
    const Awaited& awaited = entry.second;
    return !awaited.transfers.empty() && time - awaited.last_progress > health_->timeout();
  });
  if (overdue && health_->is_up()) {
    ++errors_;
    health_->note_failure(concat("no answer came in ", health_->timeout(), " s"));
  }
  if (health_->is_worth_reading()) return false;
  asked_.clear();
  bool gave_up = give_up(Route::kLookUp);
  gave_up |= give_up(Route::kFromRemote);
  if (health_->is_up()) return gave_up;
  if (mover_->pending(Route::kGreet) == 0 && time >= health_->next_greeting())
    mover_->add({.route = Route::kGreet});
  return give_up(Route::kToRemote) || gave_up;
}

// A read that has begun keeps its slot until it ends, and its page is computed in another slot.
bool RemoteTier::give_up(Route route) {
  const auto transfers = std::exchange(awaited_[route].transfers, {});
  if (transfers.empty()) return false;
  for (const Transfer* transfer : transfers) {
    if (route == Route::kFromRemote && transfer->block) tree_->evict(transfer->block);
  }
  mover_->withdraw(route);
  return true;
}

std::optional<double> RemoteTier::seconds_until_due() const {
  if (!health_) return std::nullopt;
  if (mover_->pending_remotely() > 0) return kSecondsBetweenChecks;
  if (health_->is_up()) return std::nullopt;
  return health_->next_greeting() - now();
}

RemoteCopy RemoteTier::locate(Block* block) {
  if (!health_ || block->page->count < kPageTokens) return RemoteCopy::kAbsent;
  // The block stays marked as absent, so that a store which comes and goes does not delay one
  // prompt many times.
  if (!health_->is_worth_reading()) block->remote = RemoteCopy::kAbsent;
  if (block->remote != RemoteCopy::kUnknown) return block->remote;
  const Digest key = keys_.of(block);
  if (const auto answer = answers_.find(key); answer != answers_.end()) {
    block->remote = answer->second ? RemoteCopy::kThere : RemoteCopy::kAbsent;
  } else if (mover_->room(Route::kLookUp) > 0 && asked_.insert(key).second) {
    start({.route = Route::kLookUp, .entry = {key}});
  }
  return block->remote;
}

// The block's `computed` stays 0 until the read ends, so no sibling waits to copy from it.
void RemoteTier::start_fetch(Block* block) {
  PagePool& pool = tree_->pool();
  pool.place(block, pool.device.allocate());
  block->transfer = start(
      {.route = Route::kFromRemote, .block = block, .to = block->slot, .entry = {keys_.of(block)}});
}

void RemoteTier::offer(Block* block) {
  if (!block->unpublished.list) tree_->pool().unpublished.push(block);
}

void RemoteTier::note_use(Cursor path) {
  if (!health_) return;
  const double since = health_->trusted_since();
  for (Page* page = path.page; !page->is_root(); page = page->parent) {
    if (page->kv.unpublished.list || page->kv.offered >= since) return;
    page->for_each_block([this](Block* block) {
      if (is_worth_storing(*block)) offer(block);
    });
  }
}

void RemoteTier::write_behind() {
  if (!health_ || !health_->is_up()) return;
  BlockList& unpublished = tree_->pool().unpublished;
  Block* block = unpublished.oldest();
  while (block && mover_->pending(Route::kToRemote) < kBackgroundPublications &&
         mover_->room(Route::kToRemote) > 0) {
    Block* const next = block->unpublished.newer;
    if (!block->transfer) {
      unpublished.remove(block);
      block->transfer = start({.route = Route::kToRemote,
                               .block = block,
                               .from = block->slot,
                               .entry = {keys_.of(block)}});
    }
    block = next;
  }
}

std::optional<int> RemoteTier::published(Cursor path, double since) {
  if (!health_) return 0;
  int tokens = 0;
  bool waits = false;
  const auto has_published = [&](Block* block) {
    if (block->offered >= since) return block->remote == RemoteCopy::kThere;
    waits = true;
    if (!block->transfer || block->transfer->route != Route::kToRemote) offer(block);
    return false;
  };
  const int whole = path.length / kPageTokens * kPageTokens;
  for (Page* page = RadixTree::shortened(path, whole).page; !page->is_root(); page = page->parent)
    tokens += has_published(&page->kv) ? kPageTokens : 0;
  // Without the checkpoint at the path's end, another engine would have to replay the tokens.
  bool has_checkpoint = true;
  tree_->checkpoints().for_each_part(path.page, [&](Page* /*owner*/, const Part& part) {
    for (const auto& block : part.blocks)
      has_checkpoint =
          block->computed == kPageTokens && has_published(block.get()) && has_checkpoint;
  });
  if (!has_checkpoint) tokens = 0;
  return waits && health_->is_up() ? std::nullopt : std::optional(tokens);
}

void RemoteTier::note_prefill(int rows, double seconds) {
  if (health_) health_->note_prefill(rows, seconds);
}

void RemoteTier::report(Stats& stats) const {
  stats.remote_available = health_ && health_->is_worth_reading() ? 1 : 0;
  stats.remote_hits = hits_;
  stats.remote_bytes_written = pages_written_ * stats.page_bytes;
  stats.remote_errors = errors_;
}

}  // namespace reasoning_core
