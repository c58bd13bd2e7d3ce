#include "emulator/streams.h"

#include <algorithm>
#include <vector>

#include "emulator/memory.h"
#include "emulator/state.h"

namespace reasoning_core::emulator {
namespace {

std::vector<CUstream_st*> streams;

void run_until(const Mark& mark) {
  while (!mark.reached) {
    const Work work = std::move(mark.stream->queue.front());
    mark.stream->queue.pop_front();
    if (work.after) run_until(*work.after);
    if (work.run) work.run();
  }
}

bool idle() {
  return std::ranges::all_of(streams, [](CUstream_st* stream) { return stream->queue.empty(); });
}

}  // namespace

std::shared_ptr<Mark> add_mark(CUstream_st& stream) {
  const auto mark = std::make_shared<Mark>(Mark{&stream, {}});
  stream.queue.push_back({[mark] { mark->reached = std::chrono::steady_clock::now(); }, {}});
  return mark;
}

void wait_for(const Mark& mark) {
  if (mark.reached) return;
  const DeviceAccess access;
  std::ranges::shuffle(streams, state.random);
  for (CUstream_st* other : streams) {
    if (other != mark.stream && state.random() % 2 == 0) run_until(*add_mark(*other));
  }
  run_until(mark);
}

void wait_for_all_streams() {
  if (idle()) return;
  const DeviceAccess access;
  std::ranges::shuffle(streams, state.random);
  for (CUstream_st* stream : streams) run_until(*add_mark(*stream));
}

}  // namespace reasoning_core::emulator

namespace emulator = reasoning_core::emulator;

CUstream_st::CUstream_st() { emulator::streams.push_back(this); }

CUstream_st::~CUstream_st() {
  if (!queue.empty()) emulator::wait_for(*emulator::add_mark(*this));
  std::erase(emulator::streams, this);
}
