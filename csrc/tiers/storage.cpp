#include "tiers/storage.h"

#include <algorithm>
#include <future>

#include "base/clock.h"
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

// Call this only while no slot is in use. The step runs on a thread of its own, since it makes its
// GPU the thread's current one.
double seconds_to_compute_page(Backend& backend) {
  const Step step = one_page_step(backend.info().parts);
  const double start = seconds_now();
  std::async(std::launch::async, [&] {
    backend.launch(step);
    backend.wait();
  }).get();
  return seconds_now() - start;
}

}  // namespace

Storage::Storage(std::size_t page_bytes)
    : mover(static_cast<int>(std::clamp<std::size_t>(kRouteBytes / page_bytes, 8, kMostOnRoute))) {}

void Storage::connect_host(Backend& backend) {
  if (backend.info().host_pages == 0) return;
  for (const Lane lane : {Lane::kHostToDevice, Lane::kDeviceToHost}) {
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
  set_model(info, model);
  // While one thread checks sums, another keeps the disk busy. Without a ring it takes more.
  const int threads = disk->has_uring() ? 2 : 4;
  const int batch = std::min<int>(staging_pages(info.page_bytes) / threads, Ring::kEntries);
  for (int thread = 0; thread < threads; ++thread) {
    const PageAccess access(backend, info.pool_pages + info.host_pages + thread * batch);
    mover.add_thread(Lane::kDisk, batch, [this, access, ring = disk->new_ring()](auto transfers) {
      access.with_pages(transfers, [&](auto pages) { disk->carry(ring.get(), transfers, pages); });
    });
  }
}

void Storage::connect_remote(Backend& backend, std::shared_ptr<RemoteStore> store,
                             const Digest& model, RemoteHealth health, const Warn& warn) {
  set_model(backend.info(), model);
  remote_health = std::make_unique<RemoteHealth>(std::move(health));
  remote = std::make_unique<RemoteLink>(std::move(store), backend, model, warn);
  try {
    remote->greet();
  } catch (const std::exception& error) {
    remote_health->note_failure(error.what());
  }
  remote->add_threads(mover);
}

void Storage::set_model(const BackendInfo& info, const Digest& model) {
  identity = Sha256().add(kDiskFormat).add_list(info.arithmetic_id).add_list(model).finish();
}

void Storage::close() {
  mover.stop();
  disk.reset();
  remote.reset();
}

std::unique_ptr<Storage> open_storage(Backend& backend) {
  auto storage = std::make_unique<Storage>(backend.info().page_bytes);
  storage->connect_host(backend);
  return storage;
}

std::unique_ptr<Storage> open_storage(Backend& backend, const ModelSpec& spec,
                                      const Weights& weights, const EngineOptions& options) {
  auto storage = open_storage(backend);
  if (options.disk_cache.empty() && !options.remote_store) return storage;
  const Warn warn = or_stderr(options.on_warning);
  std::unique_ptr<DiskStore> disk;
  if (!options.disk_cache.empty()) {
    disk = std::make_unique<DiskStore>(options.disk_cache, options.disk_cache_bytes,
                                       backend.info().page_bytes, std::make_shared<FileSystem>(),
                                       warn);
  }
  ThreadPool pool(options.threads.value_or(read_machine_limits().threads()));
  const Digest model = fingerprint(spec, weights, pool, options.while_loading);
  if (disk) storage->connect_disk(backend, std::move(disk), model);
  if (options.remote_store) {
    storage->connect_remote(
        backend, options.remote_store, model,
        {options.remote_timeout_seconds, seconds_to_compute_page(backend), seconds_now, warn},
        warn);
  }
  return storage;
}

}  // namespace reasoning_core
