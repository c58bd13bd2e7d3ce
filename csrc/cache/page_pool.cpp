#include "cache/page_pool.h"

#include <utility>

#include "cache/transfer.h"

namespace reasoning_core {
namespace {

Claim claim_of(const Page* page) {
  if (page->pins > 0) return Claim::kPinned;
  if (page->favours > 0) return Claim::kFavoured;
  return page->holds > 0 ? Claim::kIdle : Claim::kCached;
}

}  // namespace

void PageList::push(Page* page, bool as_oldest) {
  const PageLink link =
      page->*link_ = {this, as_oldest ? nullptr : newest_, as_oldest ? oldest_ : nullptr};
  (link.older ? (link.older->*link_).newer : oldest_) = page;
  (link.newer ? (link.newer->*link_).older : newest_) = page;
  ++size_;
}

void PageList::remove(Page* page) {
  const PageLink link = std::exchange(page->*link_, {});
  (link.older ? (link.older->*link_).newer : oldest_) = link.newer;
  (link.newer ? (link.newer->*link_).older : newest_) = link.older;
  --size_;
}

int SlotRange::live() const {
  return pages(Claim::kIdle).size() + pages(Claim::kFavoured).size() + pages(Claim::kPinned).size();
}

Page* SlotRange::victim_from(std::ptrdiff_t claim) const {
  for (; claim < static_cast<int>(Claim::kPinned); ++claim) {
    if (pages_[claim].oldest()) return pages_[claim].oldest();
  }
  return nullptr;
}

Page* SlotRange::victim_after(const Page* page) const {
  const PageLink& link = page->by_use;
  return link.newer ? link.newer : victim_from(link.list - pages_.data() + 1);
}

Slot SlotRange::take() {
  if (returned_.empty()) return first_ + touched_++;
  const Slot slot = returned_.back();
  returned_.pop_back();
  return slot;
}

void PagePool::place(Page* page, Slot slot) {
  page->slot = slot;
  refile(page);
}

void PagePool::take_slot(Page* page) {
  if (page->transfer) {
    std::exchange(page->transfer, nullptr)->page = nullptr;
  } else if (page->slot != kNoSlot) {
    give_back(page->slot);
  }
  if (page->unsaved.list) unsaved.remove(page);
  if (page->unpublished.list) unpublished.remove(page);
  page->offered = kNeverOffered;
  page->remote = RemoteCopy::kUnknown;
  page->computed = 0;
  page->failed_saves = 0;
  page->path_ready = page->not_on_disk = false;
  place(page, kNoSlot);
}

void PagePool::refile(Page* page, bool as_oldest) {
  if (page->record != kNoRecord && (page->holds == 0 || page->slot != kNoSlot)) {
    released_records.push_back(std::exchange(page->record, kNoRecord));
  }
  if (page->by_use.list) page->by_use.list->remove(page);
  if (page->slot == kNoSlot) return;
  range_of(page->slot).pages_[static_cast<int>(claim_of(page))].push(page, as_oldest);
}

}  // namespace reasoning_core
