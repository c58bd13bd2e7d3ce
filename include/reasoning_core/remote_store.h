#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "reasoning_core/export.h"

namespace reasoning_core {

// A value is the bytes of `body` and then those of `trailer`.
struct RemoteItem {
  std::string key;  // Printable ASCII, of at most 128 bytes.
  std::span<std::byte> body{};
  std::span<std::byte> trailer{};
  bool done = false;
};

// A store of keys and values that engines share pages through. It may lose or damage any value.
//
// The engine calls it from several threads of its own at once. A call throws if the store cannot be
// reached. It must return or throw within some seconds, must leave the items' memory alone from
// then on, and must not call the engine.
class RC_PUBLIC RemoteStore {
 public:
  virtual ~RemoteStore() = default;

  // Done for each key that has a value.
  virtual void exists(std::span<RemoteItem> items) = 0;
  // Done for each value that is there, and has exactly the size of its item.
  virtual void get(std::span<RemoteItem> items) = 0;
  // Done for each key that now has a value, which may be an earlier one. Not done if it is full.
  virtual void put(std::span<RemoteItem> items) = 0;
  virtual void remove(std::span<RemoteItem> items) = 0;

  // For RDMA. All items lie in memory that was registered before the first call, and that stays
  // registered until after the last.
  virtual void register_memory(std::span<std::byte> /*memory*/) {}
  virtual void unregister_memory(std::span<std::byte> /*memory*/) noexcept {}
};

}  // namespace reasoning_core
