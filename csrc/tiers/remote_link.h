// This header defines how blocks are stored in a remote store. The format version, the keys and the
// checksums are those of the disk cache. There are two kinds of value:
//
//   rc:kv1:<key in hex>                The value is a block's bytes, and then their checksum (8).
//   rc:kv1:model:<fingerprint in hex>  The value is the greeting: the arithmetic id of the last
//                                      engine to join, padded with zeros to 248 bytes, and then its
//                                      checksum (8).
#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/memory.h"
#include "base/warn.h"
#include "reasoning_core/remote_store.h"
#include "tiers/mover.h"
#include "tiers/page_access.h"

namespace reasoning_core {

// Carries out the Mover's remote transfers, by calling a RemoteStore on the Mover's threads.
// RemoteTier decides which transfers to make. The backend must outlive the link.
class RemoteLink {
 public:
  // `model` is the fingerprint of the model's weights and settings.
  RemoteLink(std::shared_ptr<RemoteStore> store, Backend& backend, const Digest& model, Warn warn);
  RemoteLink(const RemoteLink&) = delete;
  RemoteLink& operator=(const RemoteLink&) = delete;
  ~RemoteLink();

  // Reads the model's greeting from the store, and writes this engine's if it differs. Throws if
  // the store does not answer. It warns once if the greeting has another arithmetic id, since the
  // engine that wrote it cannot share blocks with this one.
  void greet();
  // Starts the threads of the Mover's remote lanes. The Mover must be stopped before the link is
  // destroyed.
  void add_threads(Mover& mover);
  // A store that uses RDMA pins the physical pages that it was given. So the pool must be
  // unregistered before its memory is released, and registered anew afterwards.
  void register_memory();
  void unregister_memory();

 private:
  using Batch = std::span<Transfer* const>;

  void look_up(Batch batch);
  void fetch(Batch batch, const PageAccess& access, std::uint64_t* checksums);
  void publish(Batch batch, const PageAccess& access, std::uint64_t* checksums);
  std::vector<RemoteItem> values_of(Batch batch, std::span<std::byte* const> pages,
                                    std::uint64_t* checksums) const;

  std::shared_ptr<RemoteStore> store_;
  Backend* backend_;
  BackendInfo info_;
  Digest model_;
  Warn warn_;
  // This memory holds the greeting, and then a checksum for each of the link's staging slots. It is
  // registered with the store, as the blocks' memory is.
  Mapping metadata_;
  std::vector<std::span<std::byte>> registered_;
  std::atomic_flag warned_of_mismatch_;
};

}  // namespace reasoning_core
