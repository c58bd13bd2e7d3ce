// This file implements the C API's functions for runs, and for the events that say when to read
// them.
#include <chrono>

#include "c_api/boundary.h"
#include "decode/checks.h"

using namespace reasoning_core;
using namespace reasoning_core::c_api;

namespace {

const Run& run_of(const rc_run* handle) { return required(handle, "run")->run; }

std::size_t tokens_read(rc_run& handle) {
  const std::scoped_lock lock(handle.mutex);
  return handle.position.tokens;
}

}  // namespace

void rc_run_free(rc_run* run) { delete run; }

rc_status rc_run_wait(rc_run* run, int32_t until, int64_t milliseconds) {
  bool passed = false;
  const rc_status status = guarded([&] {
    check_range<int>("until", until, RC_UNTIL_END, RC_UNTIL_READABLE);
    const Run& waited = run_of(run);
    passed = waited.wait(std::chrono::milliseconds(milliseconds < 0 ? INT64_MAX : milliseconds),
                         until == RC_UNTIL_END ? Run::kUntilEnd : tokens_read(*run));
  });
  return status == RC_OK && !passed ? RC_TIMED_OUT : status;
}

rc_status rc_run_read(rc_run* run, const rc_delta** delta) {
  return give(delta, [&] {
    const std::scoped_lock lock(required(run, "run")->mutex);
    run->delta = std::make_unique<OwnedDelta>(run->run.read(run->position));
    // A notification is posted only once. If this read returned tokens, the last one has been
    // posted, so we ask for another. If it returned none, the last request is still pending.
    if (run->watcher && run->delta->tokens.count > 0 && run->delta->last == 0)
      run->run.notify(run->watcher, run->key, run->position.tokens);
    return run->delta.get();
  });
}

rc_status rc_run_output(const rc_run* run, const rc_output** output) {
  return give(output, [&] { return new OwnedOutput(run_of(run).output()); });
}

rc_status rc_run_snapshot(const rc_run* run, rc_node** node) {
  return give(node, [&] { return new rc_node{run_of(run).snapshot()}; });
}

rc_status rc_run_land(const rc_run* run) {
  return guarded([&] { run_of(run).land(); });
}

rc_status rc_run_cancel(const rc_run* run) {
  return guarded([&] { run_of(run).cancel(); });
}

rc_status rc_run_node(const rc_run* run, rc_node** node) {
  return give(node, [&] { return new rc_node{run_of(run).node()}; });
}

rc_status rc_run_values(rc_run* run, const float** values, size_t* count) {
  return give(values, [&] {
    *required(count, "count") = 0;
    std::vector<float> computed = run_of(run).values();
    const std::scoped_lock lock(run->mutex);
    if (!run->values) run->values = std::move(computed);
    *count = run->values->size();
    return run->values->data();
  });
}

rc_status rc_run_published_tokens(const rc_run* run, int32_t* tokens) {
  return guarded([&] {
    int32_t* result = required(tokens, "tokens");
    *result = run_of(run).published_tokens();
  });
}

rc_status rc_events_create(rc_events** events) {
  return give(events, [] { return new rc_events{std::make_shared<Notifier>()}; });
}

void rc_events_free(rc_events* events) { delete events; }

int rc_events_fd(const rc_events* events) { return events ? events->notifier->fd() : -1; }

rc_status rc_events_watch(rc_events* events, rc_run* run, uint64_t key) {
  return guarded([&] {
    const std::scoped_lock lock(required(run, "run")->mutex);
    if (run->watcher) fail(ErrorCode::kArgument, "this run is already being watched");
    run->run.notify(required(events, "events")->notifier, key, run->position.tokens);
    run->watcher = events->notifier;
    run->key = key;
  });
}

rc_status rc_events_take(rc_events* events, uint64_t* keys, size_t capacity, size_t* count) {
  return guarded([&] {
    *required(count, "count") = 0;
    const auto places = list_of(keys, capacity, "keys");
    for (const std::uint64_t key : required(events, "events")->notifier->take(capacity))
      places[(*count)++] = key;
  });
}
