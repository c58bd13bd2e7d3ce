// Checks the radix tree's invariants. The tests do so after each thing that they do to it.
#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/numeric.h"
#include "cache/radix_tree.h"

namespace reasoning_core {
namespace {

void require_invariant(bool holds, const char* invariant) {
  if (!holds) fail(ErrorCode::kInternal, "the cache broke an invariant: ", invariant);
}

void check_block(const Block* block) {
  const bool resident = block->slot != kNoSlot;
  require_invariant(block->computed <= (resident ? block->page->count : 0),
                    "KV needs a token and a slot");
  require_invariant((block->by_use.list != nullptr) == resident, "a block with a slot is listed");
  require_invariant(resident || !block->transfer, "a block that is moving has a slot");
  require_invariant(block->record == kNoRecord || (!resident && block->is_held()),
                    "only held blocks hold records");
  require_invariant(block->is_held() || !block->is_pinned(), "a pin needs a hold");
}

void check_children(const Page* page) {
  const std::vector<Page*> children(page->children.begin(), page->children.end());
  require_invariant(page->holds >= std::ranges::count_if(children, &Page::holds),
                    "a child holds its parent");
  require_invariant(children.empty() || page->is_root() || page->count == kPageTokens,
                    "parents are full");
  for (std::size_t i = 1; i < children.size(); ++i) {
    const int common = common_prefix(children[i - 1]->own_tokens(), children[i]->own_tokens());
    require_invariant(common < std::min(children[i - 1]->count, children[i]->count) &&
                          children[i - 1]->tokens[common] < children[i]->tokens[common],
                      "children are sorted, and none is a prefix of another");
  }
}

}  // namespace

void RadixTree::check_integrity(int borrowed_slots) const {
  std::set<Slot> slots;
  int pinned = 0;
  int cached = 0;
  for (Page* page : all_pages()) {
    require_invariant(!is_useless(page), "a useless page is erased");
    require_invariant(page->pins <= page->holds, "each pin has its own hold");
    check_children(page);
    page->for_each_block([&](const Block* block) {
      check_block(block);
      if (block->slot == kNoSlot) return;
      require_invariant(slots.insert(block->slot).second, "a slot has one block");
      cached += (block->part ? block->is_pinned() : block->is_held()) ? 0 : 1;
    });
    pinned += page->pins > 0 ? 1 : 0;
    for (const Part* part : {&page->recent, &page->state})
      pinned += part->pins > 0 ? checkpoints_.slots_of(page, *part) : 0;
  }
  require_invariant(pinned + checkpoints_.spare() == this->pinned() && cached == pool_.cached(),
                    "the counts are right");
  for (const auto& [name, tenant] : tenants_) pinned -= tenant.pinned;
  require_invariant(pinned == 0, "the tenants' pins add up");
  const int unlisted = pool_.capacity() - count_of(slots) - pool_.device.free() - pool_.host.free();
  require_invariant(unlisted == borrowed_slots, "no slot is lost");
}

}  // namespace reasoning_core
