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

// The storage is everything that lies below the pool, and the threads that move blocks to and from
// it. Tiers decides what moves.
struct Storage {
  // A new storage has no disk and no threads.
  explicit Storage(std::size_t page_bytes);
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage() { close(); }

  // The backend must last until close().
  void connect_host(Backend& backend);
  // `model` is the fingerprint of the weights and the settings.
  void connect_disk(Backend& backend, std::unique_ptr<DiskStore> opened, const Digest& model);
  // This waits for the store's first answer. Without one, the store is tried again later.
  void connect_remote(Backend& backend, std::shared_ptr<RemoteStore> store, const Digest& model,
                      RemoteHealth health, const Warn& warn);
  // Says whether any tier finds blocks by their keys, and so needs the model's fingerprint.
  bool uses_keys() const { return disk || remote; }
  // From now on, keys name the blocks of this model.
  void set_model(const BackendInfo& info, const Digest& model);
  // Stops the threads, and lets go of the folder and the store.
  void close();

  // Every block's key starts from this digest of the format, the arithmetic and the model.
  Digest identity{};
  DiskIndex index;
  std::unique_ptr<DiskStore> disk;
  std::unique_ptr<RemoteHealth> remote_health;
  std::unique_ptr<RemoteLink> remote;
  Mover mover;
};

// Opens a storage with the backend's host pool, and no disk.
std::unique_ptr<Storage> open_storage(Backend& backend);
// Opens a storage with the disk cache and the remote store that the options ask for.
std::unique_ptr<Storage> open_storage(Backend& backend, const ModelSpec& spec,
                                      const Weights& weights, const EngineOptions& options);

}  // namespace reasoning_core
