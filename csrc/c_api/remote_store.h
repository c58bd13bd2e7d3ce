#pragma once

#include <stdexcept>
#include <vector>

#include "c_api/boundary.h"

namespace reasoning_core::c_api {

// A CallbackStore implements the engine's RemoteStore interface with the C callbacks of an
// rc_remote_store. An error message that a callback returns is thrown as an exception.
class CallbackStore final : public RemoteStore {
 public:
  explicit CallbackStore(const rc_remote_store& store) : store_(store) {
    if (!store.exists || !store.get || !store.put || !store.remove)
      fail(ErrorCode::kArgument, "an rc_remote_store needs exists, get, put and remove");
  }

  void exists(std::span<RemoteItem> items) override { call(store_.exists, items); }
  void get(std::span<RemoteItem> items) override { call(store_.get, items); }
  void put(std::span<RemoteItem> items) override { call(store_.put, items); }
  void remove(std::span<RemoteItem> items) override { call(store_.remove, items); }

  void register_memory(std::span<std::byte> memory) override {
    if (store_.register_memory)
      check(store_.register_memory(store_.context, memory.data(), memory.size()));
  }
  void unregister_memory(std::span<std::byte> memory) noexcept override {
    if (store_.unregister_memory)
      store_.unregister_memory(store_.context, memory.data(), memory.size());
  }

 private:
  static void check(const char* failure) {
    if (failure) throw std::runtime_error(failure);
  }

  void call(rc_remote_call function, std::span<RemoteItem> items) const {
    std::vector<rc_remote_item> theirs;
    for (const RemoteItem& item : items) {
      theirs.push_back({item.key.c_str(), item.body.data(), item.body.size(), item.trailer.data(),
                        item.trailer.size(), 0});
    }
    check(function(store_.context, theirs.data(), theirs.size()));
    for (std::size_t i = 0; i < items.size(); ++i) items[i].done = theirs[i].done != 0;
  }

  rc_remote_store store_;
};

}  // namespace reasoning_core::c_api
