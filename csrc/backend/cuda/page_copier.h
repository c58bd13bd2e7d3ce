#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/cuda/kv_pages.h"

namespace reasoning_core::cuda {

// Copies whole pages on the host from and to the shards' lanes of them. It has streams of its own,
// so that it works beside the steps and the other copier, and over all the GPUs' buses at once.
class StreamCopier final : public PageCopier {
 public:
  void add_shard(const KvPages& pages, int ordinal) {
    const CurrentGpu current(ordinal);
    shards_.push_back({&pages, ordinal, {}, Event(Event::Use::kOrdering)});
  }

  void copy(std::span<const PageCopy> copies) override {
    for (const Shard& shard : shards_) {
      choose_gpu(shard.ordinal);
      for (const PageCopy& copy : copies) start(shard, copy);
      shard.done.record(shard.stream);
    }
    for (const Shard& shard : shards_) shard.done.wait();
  }

 private:
  struct Shard {
    const KvPages* pages;
    int ordinal;
    Stream stream;
    Event done;
  };

  void start(const Shard& shard, const PageCopy& copy) const {
    const KvPages& pages = *shard.pages;
    if (const std::byte* from = pages.host_address(copy.from)) {
      shard.stream.upload(pages.device_address(copy.to), from + pages.own_offset(),
                          pages.own_bytes());
    } else if (pages.own_bytes() < pages.page_bytes() ||
               &shard == &shards_[copy.from % shards_.size()]) {
      // Where each shard has the whole page, they take turns to send it.
      shard.stream.download(pages.host_address(copy.to) + pages.own_offset(),
                            pages.device_address(copy.from), pages.own_bytes());
    }
  }

  std::vector<Shard> shards_;
};

}  // namespace reasoning_core::cuda
