// Work that waits in streams. Nothing runs until the host waits for something.
#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <optional>

struct CUstream_st;

namespace reasoning_core::emulator {

// One recording of an event.
struct Mark {
  CUstream_st* stream;
  std::optional<std::chrono::steady_clock::time_point> reached;
};

struct Work {
  std::function<void()> run;
  std::shared_ptr<Mark> after;
};

std::shared_ptr<Mark> add_mark(CUstream_st& stream);
// Each other stream goes first or not at all, by the toss of a coin.
void wait_for(const Mark& mark);
void wait_for_all_streams();

}  // namespace reasoning_core::emulator

struct CUstream_st {
  CUstream_st();
  CUstream_st(const CUstream_st&) = delete;
  CUstream_st& operator=(const CUstream_st&) = delete;
  ~CUstream_st();

  std::deque<reasoning_core::emulator::Work> queue;
};
