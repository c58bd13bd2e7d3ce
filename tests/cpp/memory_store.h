#pragma once

#include <algorithm>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "support.h"

namespace reasoning_core::test {

// A MemoryStore is a remote store for tests, which keeps its values in a map and can be made to
// hang or fail. Like Mooncake, it ignores a put for a key that already has a value, and accepts
// only items that lie in registered memory.
class MemoryStore final : public RemoteStore {
 public:
  using Values = std::map<std::string, std::vector<std::byte>>;
  enum class Call : std::uint8_t { kExists, kGet, kPut, kRemove };

  void exists(std::span<RemoteItem> items) override {
    const auto lock = enter(Call::kExists, items);
    for (RemoteItem& item : items) item.done = claims_all || values_.contains(item.key);
  }

  void get(std::span<RemoteItem> items) override {
    const auto lock = enter(Call::kGet, items);
    for (RemoteItem& item : items) {
      const auto found = values_.find(item.key);
      item.done =
          found != values_.end() && found->second.size() == item.body.size() + item.trailer.size();
      if (!item.done) continue;
      const std::span value(found->second);
      std::ranges::copy(value.first(item.body.size()), item.body.begin());
      std::ranges::copy(value.subspan(item.body.size()), item.trailer.begin());
    }
  }

  void put(std::span<RemoteItem> items) override {
    const auto lock = enter(Call::kPut, items);
    for (RemoteItem& item : items) {
      item.done = values_.size() < capacity || values_.contains(item.key);
      if (!item.done) continue;
      std::vector<std::byte> value(item.body.begin(), item.body.end());
      value.insert(value.end(), item.trailer.begin(), item.trailer.end());
      values_.emplace(item.key, std::move(value));
    }
  }

  void remove(std::span<RemoteItem> items) override {
    const auto lock = enter(Call::kRemove, items);
    for (RemoteItem& item : items) item.done = values_.erase(item.key) > 0;
  }

  void register_memory(std::span<std::byte> memory) override {
    change([&](Values&) { registered_[memory.data()] = memory.size(); });
  }
  void unregister_memory(std::span<std::byte> memory) noexcept override {
    change([&](Values&) { registered_.erase(memory.data()); });
  }

  // Calls `how` on the stored values with the mutex held, and wakes the calls that are frozen.
  // Tests also change the public fields below from within `how`.
  void change(const std::function<void(Values&)>& how) {
    const std::scoped_lock lock(mutex_);
    how(values_);
    changed_.notify_all();
  }

  // A call blocks for as long as `freezes` returns true for it, and then throws if `fails` does.
  std::function<bool(Call)> freezes = [](Call) { return false; };
  std::function<bool(Call)> fails = [](Call) { return false; };
  // If this is true, exists() reports every key as present.
  bool claims_all = false;
  std::size_t capacity = SIZE_MAX;

 private:
  // Starts a call, and returns the held lock. A get overwrites its items' bodies with rubbish both
  // before and after it blocks, so that a test fails if the engine uses that memory meanwhile.
  std::unique_lock<std::mutex> enter(Call call, std::span<RemoteItem> items) {
    std::unique_lock lock(mutex_);
    const auto spoil = [&] {
      for (const RemoteItem& item : items) {
        if (call == Call::kGet) std::ranges::fill(item.body, std::byte{7});
      }
    };
    for (const RemoteItem& item : items)
      CHECK((is_registered(item.body) && is_registered(item.trailer)));
    spoil();
    changed_.wait(lock, [&] { return !freezes(call); });
    spoil();
    if (fails(call)) throw std::runtime_error("it is unplugged");
    return lock;
  }

  bool is_registered(std::span<std::byte> memory) const {
    return memory.empty() || std::ranges::any_of(registered_, [&](const auto& range) {
             return range.first <= memory.data() &&
                    memory.data() + memory.size() <= range.first + range.second;
           });
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  Values values_;
  std::map<std::byte*, std::size_t> registered_;
};

}  // namespace reasoning_core::test
