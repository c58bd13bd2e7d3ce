// Pages as a remote store's values. With the disk's format version, keys and checksums:
//
//   rc:kv1:<key in hex>                a page's bytes, and then their checksum (8)
//   rc:kv1:model:<fingerprint in hex>  the arithmetic id of the last engine to join, padded with
//                                      zeros to 248 bytes, and then its checksum (8)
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

// Carries out the mover's remote transfers. The backend must outlast it.
class RemoteLink {
 public:
  RemoteLink(std::shared_ptr<RemoteStore> store, Backend& backend, const Digest& model, Warn warn);
  RemoteLink(const RemoteLink&) = delete;
  RemoteLink& operator=(const RemoteLink&) = delete;
  ~RemoteLink();

  // Throws if the store does not answer. It warns of an engine that cannot share with this one.
  void greet();
  // They must be stopped before the link goes.
  void add_threads(Mover& mover);

 private:
  using Batch = std::span<Transfer* const>;

  void look_up(Batch batch);
  void fetch(Batch batch, const PageAccess& access, std::uint64_t* checksums);
  void publish(Batch batch, const PageAccess& access, std::uint64_t* checksums);
  std::vector<RemoteItem> values_of(Batch batch, std::span<std::byte* const> pages,
                                    std::uint64_t* checksums) const;
  void register_memory();
  void unregister_memory();

  std::shared_ptr<RemoteStore> store_;
  Backend* backend_;
  BackendInfo info_;
  Digest model_;
  Warn warn_;
  Mapping scratch_;  // The greeting, and then a checksum for each staging slot.
  std::vector<std::span<std::byte>> registered_;
  std::atomic_flag warned_of_stranger_;
};

}  // namespace reasoning_core
