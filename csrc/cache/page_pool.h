#pragma once

#include <vector>

#include "cache/page.h"

namespace reasoning_core {

// Pages from least to most recently used.
class PageList {
 public:
  Page* oldest() const { return oldest_; }
  int size() const { return size_; }
  void push(Page* page);
  void remove(Page* page);

 private:
  Page* oldest_ = nullptr;
  Page* newest_ = nullptr;
  int size_ = 0;
};

// Which slots are free, and whose slot goes next when none is.
class PagePool {
 public:
  explicit PagePool(int capacity) : capacity_(capacity) {}
  PagePool(const PagePool&) = delete;
  PagePool& operator=(const PagePool&) = delete;

  int capacity() const { return capacity_; }
  int free() const { return capacity_ - untouched_ + static_cast<int>(returned_.size()); }
  int cached() const { return cached_.size(); }
  int live() const { return capacity_ - free() - cached(); }

  // There must be a free slot.
  void give_slot(Page* page);
  // The page keeps its tokens and loses its KV.
  void take_slot(Page* page);
  // Files the page as just used. Call it when its holds or pins reach or leave zero.
  void refile(Page* page);

  Page* oldest_cached() const { return cached_.oldest(); }
  // Cached pages go before those of idle nodes. Null if all are pinned.
  Page* next_victim() const { return cached_.oldest() ? cached_.oldest() : idle_.oldest(); }

 private:
  int capacity_;
  Slot untouched_ = 0;          // Slots from here on have never been used, and cost no memory.
  std::vector<Slot> returned_;  // So these are used first.
  PageList cached_;
  PageList idle_;
};

}  // namespace reasoning_core
