#include "tiers/remote_link.h"

#include <algorithm>
#include <utility>

#include "base/clock.h"
#include "base/fail.h"
#include "base/numeric.h"
#include "tiers/disk_folder.h"

namespace reasoning_core {
namespace {

constexpr int kLookUpBatch = 1024;

struct Greeting {
  std::array<char, 248> arithmetic_id;
  std::uint64_t checksum;
};

std::string name_of(const Digest& key, const char* kind = "") {
  std::string name = concat("rc:kv", kDiskFormat, ":", kind);
  for (const std::uint8_t byte : key) {
    for (const int digit : {byte >> 4, byte & 15}) name += "0123456789abcdef"[digit];
  }
  return name;
}

std::vector<RemoteItem> keys_of(std::span<Transfer* const> batch) {
  std::vector<RemoteItem> items;
  for (const Transfer* transfer : batch) items.push_back({name_of(transfer->entry.key)});
  return items;
}

template <class Value>
std::span<std::byte> bytes_of(Value& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

// Wraps a handler so that it notes on each transfer the time that it cost, and any error that the
// store threw. The time is divided among the `threads` that serve the lane in parallel.
Mover::Handler with_timing_and_errors(int threads, Mover::Handler handler) {
  return [threads, handler = std::move(handler)](std::span<Transfer* const> batch) {
    const double start = seconds_now();
    try {
      handler(batch);
    } catch (const std::exception& error) {
      for (Transfer* transfer : batch) {
        transfer->succeeded = false;
        transfer->failure = error.what();
      }
    }
    const double took = seconds_now() - start;
    for (Transfer* transfer : batch) transfer->seconds = took / count_of(batch) / threads;
  };
}

}  // namespace

RemoteLink::RemoteLink(std::shared_ptr<RemoteStore> store, Backend& backend, const Digest& model,
                       Warn warn)
    : store_(std::move(store)),
      backend_(&backend),
      info_(backend.info()),
      model_(model),
      warn_(std::move(warn)),
      metadata_(sizeof(Greeting) +
                sizeof(std::uint64_t) * kRemoteThreads * staging_pages(info_.page_bytes)) {
  register_memory();
}

RemoteLink::~RemoteLink() { unregister_memory(); }

void RemoteLink::register_memory() {
  const bool on_gpu = backend_->host_address(0) == nullptr;
  const int slots =
      info_.host_pages + (on_gpu ? staging_slots(info_.page_bytes, true, true) : info_.pool_pages);
  const std::span pages(backend_->host_address(on_gpu ? info_.pool_pages : 0),
                        slots * info_.page_bytes);
  try {
    for (const auto memory : {pages, std::span(metadata_.data(), metadata_.size())}) {
      store_->register_memory(memory);
      registered_.push_back(memory);
    }
  } catch (const std::exception& error) {
    unregister_memory();
    fail(ErrorCode::kStorage, "the remote cache cannot register memory: ", error.what());
  }
}

void RemoteLink::unregister_memory() {
  for (const auto memory : std::exchange(registered_, {})) store_->unregister_memory(memory);
}

// This engine's id replaces any other, so that the warnings end when a whole fleet has been
// upgraded.
void RemoteLink::greet() {
  Greeting& greeting = *metadata_.data<Greeting>();
  RemoteItem item{name_of(model_, "model:"), bytes_of(greeting.arithmetic_id),
                  bytes_of(greeting.checksum)};
  store_->get({&item, 1});
  if (item.done && greeting.checksum == page_checksum(model_, item.body)) {
    const auto& id = greeting.arithmetic_id;
    const auto is_printable = [](char one) { return one >= ' ' && one <= '~'; };
    const std::string theirs(id.begin(), std::ranges::find_if_not(id, is_printable));
    if (theirs == info_.arithmetic_id) return;
    if (!warned_of_mismatch_.test_and_set()) {
      warn_(concat("another engine uses the remote cache for this model with the arithmetic id ",
                   theirs, ", and this one has ", info_.arithmetic_id,
                   ". Their bits differ, so they share no pages."));
    }
  }
  greeting = {};
  info_.arithmetic_id.copy(greeting.arithmetic_id.data(), greeting.arithmetic_id.size());
  greeting.checksum = page_checksum(model_, item.body);
  store_->remove({&item, 1});
  store_->put({&item, 1});
}

void RemoteLink::add_threads(Mover& mover) {
  mover.add_thread(Lane::kLookUp, kLookUpBatch,
                   with_timing_and_errors(1, [this](Batch batch) { look_up(batch); }));
  const int batch_size = staging_pages(info_.page_bytes);
  for (int thread = 0; thread < kRemoteThreads; ++thread) {
    const bool fetches = thread % 2 == 0;
    const auto handler = fetches ? &RemoteLink::fetch : &RemoteLink::publish;
    const int first = thread * batch_size;
    const PageAccess access(*backend_, info_.pool_pages + info_.host_pages + batch_size + first);
    auto* checksums = reinterpret_cast<std::uint64_t*>(metadata_.data<Greeting>() + 1) + first;
    mover.add_thread(
        fetches ? Lane::kFetch : Lane::kPublish, batch_size,
        with_timing_and_errors(kRemoteThreads / 2, [this, handler, access, checksums](Batch batch) {
          (this->*handler)(batch, access, checksums);
        }));
  }
}

void RemoteLink::look_up(Batch batch) {
  if (batch.front()->route == Route::kGreet) {
    greet();
    batch.front()->succeeded = true;
    return;
  }
  std::vector<RemoteItem> items = keys_of(batch);
  store_->exists(items);
  for (std::size_t i = 0; i < batch.size(); ++i) batch[i]->succeeded = items[i].done;
}

std::vector<RemoteItem> RemoteLink::values_of(Batch batch, std::span<std::byte* const> pages,
                                              std::uint64_t* checksums) const {
  std::vector<RemoteItem> items = keys_of(batch);
  for (std::size_t i = 0; i < items.size(); ++i) {
    items[i].body = {pages[i], info_.page_bytes};
    items[i].trailer = bytes_of(checksums[i]);
  }
  return items;
}

// A value that cannot be read is removed, since a store may ignore a later put to a key that
// exists.
void RemoteLink::fetch(Batch batch, const PageAccess& access, std::uint64_t* checksums) {
  std::vector<RemoteItem> useless;
  access.with_pages(batch, [&](std::span<std::byte* const> pages) {
    std::vector<RemoteItem> items = values_of(batch, pages, checksums);
    store_->get(items);
    for (std::size_t i = 0; i < items.size(); ++i) {
      Transfer& transfer = *batch[i];
      transfer.succeeded =
          items[i].done && checksums[i] == page_checksum(transfer.entry.key, items[i].body);
      transfer.damaged = items[i].done && !transfer.succeeded;
      if (!transfer.succeeded) useless.push_back({items[i].key});
    }
  });
  if (!useless.empty()) store_->remove(useless);
}

void RemoteLink::publish(Batch batch, const PageAccess& access, std::uint64_t* checksums) {
  look_up(batch);
  std::vector<Transfer*> lacking;
  std::ranges::remove_copy_if(batch, std::back_inserter(lacking), &Transfer::succeeded);
  if (lacking.empty()) return;
  access.with_pages(lacking, [&](std::span<std::byte* const> pages) {
    std::vector<RemoteItem> items = values_of(lacking, pages, checksums);
    for (std::size_t i = 0; i < items.size(); ++i)
      checksums[i] = page_checksum(lacking[i]->entry.key, items[i].body);
    store_->put(items);
    for (std::size_t i = 0; i < items.size(); ++i)
      lacking[i]->succeeded = lacking[i]->sent = items[i].done;
  });
}

}  // namespace reasoning_core
