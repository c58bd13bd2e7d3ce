#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "reasoning_core/export.h"

namespace reasoning_core {

// A RemoteItem is one key of a call to a RemoteStore, with the memory for its value. The stored
// value is the bytes of `body` followed by those of `trailer`.
struct RemoteItem {
  // A key is printable ASCII, and has at most 128 bytes.
  std::string key;
  std::span<std::byte> body{};
  std::span<std::byte> trailer{};
  // The store sets this to report the item's outcome, as each method of RemoteStore describes.
  bool done = false;
};

// A RemoteStore is the interface to a key-value store through which engines share pages of KV
// cache. Callers pass an implementation in EngineOptions::remote_store. The store may lose or
// damage any value.
//
// The engine calls the methods from several of its own threads at once. A method throws if the
// store cannot be reached. It must return or throw within a few seconds, must not touch the items'
// memory afterwards, and must not call the engine.
class RC_PUBLIC RemoteStore {
 public:
  virtual ~RemoteStore() = default;

  // Sets `done` on each item whose key has a value.
  virtual void exists(std::span<RemoteItem> items) = 0;
  // Reads each value into its item's memory. Sets `done` on each item whose value exists and has
  // exactly the size of `body` and `trailer` together.
  virtual void get(std::span<RemoteItem> items) = 0;
  // Stores each item's value. Sets `done` on each item whose key has a value afterwards, even if
  // that value was stored earlier. An item that is refused because the store is full is not `done`.
  virtual void put(std::span<RemoteItem> items) = 0;
  // Deletes the values of the items' keys.
  virtual void remove(std::span<RemoteItem> items) = 0;

  // A store that uses RDMA can override register_memory() and unregister_memory(). All items lie in
  // memory that the engine registers before its first call to the methods above, and unregisters
  // after its last.
  virtual void register_memory(std::span<std::byte> /*memory*/) {}
  virtual void unregister_memory(std::span<std::byte> /*memory*/) noexcept {}
};

}  // namespace reasoning_core
