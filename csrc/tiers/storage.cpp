#include "tiers/storage.h"

#include <algorithm>

#include "base/machine.h"
#include "model/fingerprint.h"

namespace reasoning_core {
namespace {

// The engine adds transfers only between steps, so a route must hold a step's worth.
constexpr std::size_t kRouteBytes = std::size_t{4} << 30;
constexpr std::size_t kMostOnRoute = 1024;
constexpr int kHostBatch = 16;

void copy_between_slots(PageCopier& copier, std::span<Transfer* const> batch) {
  std::vector<PageCopy> copies;
  for (const Transfer* transfer : batch)
    copies.push_back({transfer->from, transfer->to, kPageTokens});
  copier.copy(copies);
  for (Transfer* transfer : batch) transfer->succeeded = true;
}

// The disk reads and writes pages where they are. Only those in a GPU go through staging slots.
struct DiskCarrier {
  void operator()(std::span<Transfer* const> batch) const {
    const bool write = batch.front()->route == Route::kToDisk;
    std::vector<std::byte*> pages;
    std::vector<PageCopy> staged;
    for (const Transfer* transfer : batch) {
      const Slot slot = write ? transfer->from : transfer->to;
      if (pages.emplace_back(backend->host_address(slot))) continue;
      const Slot staging = first_staging + static_cast<Slot>(staged.size());
      staged.push_back({write ? slot : staging, write ? staging : slot, kPageTokens});
      pages.back() = backend->host_address(staging);
    }
    if (write && !staged.empty()) copier->copy(staged);
    disk->carry(ring.get(), batch, pages);
    if (!write && !staged.empty()) copier->copy(staged);
  }

  Backend* backend;
  DiskStore* disk;
  std::shared_ptr<Ring> ring;
  std::shared_ptr<PageCopier> copier;
  Slot first_staging;
};

}  // namespace

Storage::Storage(std::size_t page_bytes)
    : mover(static_cast<int>(std::clamp<std::size_t>(kRouteBytes / page_bytes, 8, kMostOnRoute))) {}

void Storage::connect_host(Backend& backend) {
  if (backend.info().host_pages == 0) return;
  for (const Lane lane : {Lane::kUp, Lane::kDown}) {
    const std::shared_ptr<PageCopier> copier = backend.new_copier();
    mover.add_thread(lane, kHostBatch,
                     [copier](auto batch) { copy_between_slots(*copier, batch); });
  }
}

void Storage::connect_disk(Backend& backend, std::unique_ptr<DiskStore> opened,
                           const Digest& model) {
  const BackendInfo info = backend.info();
  disk = std::move(opened);
  index = DiskIndex(disk->capacity(), disk->read_index());
  identity = Sha256().add(kDiskFormat).add_list(info.arithmetic_id).add_list(model).finish();
  // While one thread checks sums, another keeps the disk busy. Without a ring it takes more.
  const int threads = disk->has_uring() ? 2 : 4;
  const int batch = std::min<int>(staging_pages(info.page_bytes) / threads, Ring::kEntries);
  for (int thread = 0; thread < threads; ++thread) {
    const Slot first_staging = info.pool_pages + info.host_pages + thread * batch;
    mover.add_thread(
        Lane::kDisk, batch,
        DiskCarrier{&backend, disk.get(), disk->new_ring(), backend.new_copier(), first_staging});
  }
}

void Storage::close() {
  mover.stop();
  disk.reset();
}

std::unique_ptr<Storage> open_storage(Backend& backend) {
  auto storage = std::make_unique<Storage>(backend.info().page_bytes);
  storage->connect_host(backend);
  return storage;
}

std::unique_ptr<Storage> open_storage(Backend& backend, const ModelSpec& spec,
                                      const Weights& weights, const EngineOptions& options) {
  auto storage = open_storage(backend);
  if (options.disk_cache.empty()) return storage;
  auto disk = std::make_unique<DiskStore>(options.disk_cache, options.disk_cache_bytes,
                                          backend.info().page_bytes, std::make_shared<FileSystem>(),
                                          or_stderr(options.on_warning));
  ThreadPool pool(options.threads.value_or(read_machine_limits().threads()));
  storage->connect_disk(backend, std::move(disk),
                        fingerprint(spec, weights, pool, options.while_loading));
  return storage;
}

}  // namespace reasoning_core
