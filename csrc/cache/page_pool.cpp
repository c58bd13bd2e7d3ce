#include "cache/page_pool.h"

namespace reasoning_core {

void PageList::push(Page* page) {
  page->list = this;
  page->older = newest_;
  page->newer = nullptr;
  (newest_ ? newest_->newer : oldest_) = page;
  newest_ = page;
  ++size_;
}

void PageList::remove(Page* page) {
  (page->older ? page->older->newer : oldest_) = page->newer;
  (page->newer ? page->newer->older : newest_) = page->older;
  page->list = nullptr;
  --size_;
}

void PagePool::give_slot(Page* page) {
  if (returned_.empty()) {
    page->slot = untouched_++;
  } else {
    page->slot = returned_.back();
    returned_.pop_back();
  }
  refile(page);
}

void PagePool::take_slot(Page* page) {
  if (page->slot == kNoSlot) return;
  returned_.push_back(page->slot);
  page->slot = kNoSlot;
  page->computed = 0;
  page->path_ready = false;
  refile(page);
}

void PagePool::refile(Page* page) {
  if (page->list) page->list->remove(page);
  if (page->slot == kNoSlot || page->pins > 0) return;
  (page->holds > 0 ? idle_ : cached_).push(page);
}

}  // namespace reasoning_core
