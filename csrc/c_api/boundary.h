// This header defines the structs behind the C API's opaque handles, and the helpers with which
// each C function checks its arguments and turns C++ exceptions into a status.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "base/fail.h"
#include "c_api/results.h"
#include "reasoning_core/c_api.h"
#include "reasoning_core/engine.h"

// NOLINTBEGIN(readability-identifier-naming): the C header names them.
struct rc_engine {
  rc_engine(const char* folder, const reasoning_core::EngineOptions& options)
      : engine(folder, options) {}

  reasoning_core::Engine engine;
  // The strings of rc_info point here, so they last as long as the handle.
  mutable reasoning_core::c_api::KeptTexts texts;
};

struct rc_node {
  reasoning_core::Node node;
};

struct rc_events {
  std::shared_ptr<reasoning_core::Notifier> notifier;
};

struct rc_run {
  explicit rc_run(reasoning_core::Run started) : run(std::move(started)) {}

  const reasoning_core::Run run;
  // The mutex guards all the fields below it.
  std::mutex mutex;
  reasoning_core::ReadPosition position;
  // `delta` and `values` own the memory that rc_run_read() and rc_run_values() lend to the caller.
  std::unique_ptr<reasoning_core::c_api::OwnedDelta> delta;
  std::optional<std::vector<float>> values;
  // rc_events_watch() sets `watcher` and `key`, and rc_run_read() uses them to ask for the next
  // notification.
  std::shared_ptr<reasoning_core::Notifier> watcher;
  std::uint64_t key = 0;
};
// NOLINTEND(readability-identifier-naming)

namespace reasoning_core::c_api {

// Returns the status for the exception that is being handled, and saves its message for
// rc_last_error(). It may be called only within a catch block.
rc_status current_status() noexcept;

// Runs `body`, and returns RC_OK or the status of what it throws, so that no exception reaches C.
template <class Body>
rc_status guarded(const Body& body) noexcept {
  try {
    body();
    return RC_OK;
  } catch (...) {
    return current_status();
  }
}

template <class Value>
Value* required(Value* pointer, const char* name) {
  if (!pointer) fail(ErrorCode::kArgument, name, " is null");
  return pointer;
}

// The engine takes no list that is longer than this, so a larger count, such as (size_t)-1, is the
// caller's mistake.
constexpr std::size_t kMostItems = std::size_t{1} << 30;

template <class Item>
std::span<Item> list_of(Item* items, std::size_t count, const char* name) {
  if (count > kMostItems)
    fail(ErrorCode::kArgument, name, " can have at most ", kMostItems, " items, got ", count);
  return {count == 0 ? items : required(items, name), count};
}

// Sets `*place` to what `make` returns. If `make` throws, `*place` is null and the error's status
// is returned.
template <class Handle, class Make>
rc_status give(Handle** place, const Make& make) noexcept {
  return guarded([&] {
    *required(place, "the place for the result") = nullptr;
    *place = make();
  });
}

// Wraps each value in a new handle, for as many values as `places` has room for. If an allocation
// fails, no place is written and no handle leaks.
template <class Handle, class Value>
void give_each(std::span<Handle*> places, std::vector<Value> values) {
  std::vector<std::unique_ptr<Handle>> handles;
  handles.reserve(places.size());
  for (std::size_t i = 0; i < std::min(places.size(), values.size()); ++i)
    handles.emplace_back(new Handle{std::move(values[i])});
  for (std::size_t i = 0; i < handles.size(); ++i) places[i] = handles[i].release();
}

inline std::optional<std::int64_t> unless_unset(std::int64_t value) {
  return value == RC_UNSET ? std::nullopt : std::optional(value);
}

}  // namespace reasoning_core::c_api
