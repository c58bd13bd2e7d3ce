#pragma once

#include <memory>

#include "backend/backend.h"
#include "model/spec.h"
#include "model/weights.h"
#include "tiers/disk_index.h"
#include "tiers/disk_store.h"
#include "tiers/mover.h"
#include "tiers/remote_health.h"
#include "tiers/remote_link.h"

namespace reasoning_core {

// What lies below the pool, and the means to get there.
struct Storage {
  // With no disk and no threads.
  explicit Storage(std::size_t page_bytes);
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage() { close(); }

  // The backend must last until close().
  void connect_host(Backend& backend);
  // `model` is the fingerprint of the weights and the settings.
  void connect_disk(Backend& backend, std::unique_ptr<DiskStore> opened, const Digest& model);
  // It waits for the store's first answer. Without one, the store is tried again later.
  void connect_remote(Backend& backend, std::shared_ptr<RemoteStore> store, const Digest& model,
                      RemoteHealth health, const Warn& warn);
  // Stops the threads, and lets go of the folder and the store.
  void close();

  Digest identity{};  // Where every chain of keys starts.
  DiskIndex index;
  std::unique_ptr<DiskStore> disk;
  std::unique_ptr<RemoteHealth> remote_health;
  std::unique_ptr<RemoteLink> remote;
  Mover mover;
};

// With the backend's host pool, and no disk.
std::unique_ptr<Storage> open_storage(Backend& backend);
// As the options ask.
std::unique_ptr<Storage> open_storage(Backend& backend, const ModelSpec& spec,
                                      const Weights& weights, const EngineOptions& options);

}  // namespace reasoning_core
