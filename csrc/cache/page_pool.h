#pragma once

#include <array>
#include <vector>

#include "cache/page.h"

namespace reasoning_core {

// Pages from the oldest to the newest, through one of their links.
class PageList {
 public:
  explicit PageList(PageLink Page::* link = &Page::by_use) : link_(link) {}

  Page* oldest() const { return oldest_; }
  Page* newest() const { return newest_; }
  int size() const { return size_; }
  void push(Page* page, bool as_oldest = false);
  void remove(Page* page);

 private:
  PageLink Page::* link_;
  Page* oldest_ = nullptr;
  Page* newest_ = nullptr;
  int size_ = 0;
};

// Why a page has its slot, in the order in which slots are taken away. Pinned ones never are.
enum class Claim : std::uint8_t { kCached, kIdle, kFavoured, kPinned };

// The slots of one kind of memory.
class SlotRange {
 public:
  SlotRange(Slot first, int capacity) : first_(first), capacity_(capacity) {}

  int capacity() const { return capacity_; }
  int free() const { return capacity_ - touched_ + static_cast<int>(returned_.size()); }
  int live() const;
  const PageList& pages(Claim claim) const { return pages_[static_cast<int>(claim)]; }
  // The unpinned pages in the order of eviction. Each gives null at the end.
  Page* first_victim() const { return victim_from(0); }
  Page* victim_after(const Page* page) const;

  // There must be a free one.
  Slot take();

 private:
  friend class PagePool;
  Page* victim_from(std::ptrdiff_t claim) const;

  Slot first_;
  int capacity_;
  int touched_ = 0;                // The slots beyond have never been used, and cost no memory.
  std::vector<Slot> returned_;     // So these are used first.
  std::array<PageList, 4> pages_;  // [Claim]
};

// The device's slots and then the host's. A backend can use a page in either.
class PagePool {
 public:
  PagePool(int device_pages, int host_pages)
      : device(0, device_pages), host(device_pages, host_pages) {}
  PagePool(const PagePool&) = delete;
  PagePool& operator=(const PagePool&) = delete;

  int capacity() const { return device.capacity() + host.capacity(); }
  int live() const { return device.live() + host.live(); }
  int cached() const {
    return device.pages(Claim::kCached).size() + host.pages(Claim::kCached).size();
  }
  bool on_host(Slot slot) const { return slot >= device.capacity(); }

  // Puts the page in a slot that was taken for it. Its old one is the caller's.
  void place(Page* page, Slot slot);
  void give_back(Slot slot) { range_of(slot).returned_.push_back(slot); }
  // The page keeps its tokens and loses its KV. A transfer of it keeps the slot until it ends.
  void take_slot(Page* page);
  // Files the page as just used. Call it when its holds, favours or pins reach or leave zero.
  void refile(Page* page, bool as_oldest = false);

  SlotRange device, host;
  PageList unsaved{&Page::unsaved};  // Full pages, until someone takes them to write them to disk.
  PageList unpublished{&Page::unpublished};  // The same, for a remote store.
  std::vector<int> released_records;         // They no longer hold the only copy of a live page.

 private:
  SlotRange& range_of(Slot slot) { return on_host(slot) ? host : device; }
};

}  // namespace reasoning_core
