// This header emulates CUDA streams as queues of work. No work runs until the host waits for
// something.
#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <optional>

struct CUstream_st;

namespace reasoning_core::emulator {

// A Mark is one recording of a CUDA event in a stream. `reached` is set when the stream gets to it.
struct Mark {
  CUstream_st* stream;
  std::optional<std::chrono::steady_clock::time_point> reached;
};

// Work is one entry in a stream's queue. If `after` is set, the stream first waits for that mark.
struct Work {
  std::function<void()> run;
  std::shared_ptr<Mark> after;
};

std::shared_ptr<Mark> add_mark(CUstream_st& stream);
// Runs the mark's stream until it reaches the mark. Before that, each other stream is either run to
// its end or left alone, at random.
void wait_for(const Mark& mark);
void wait_for_all_streams();

}  // namespace reasoning_core::emulator

struct CUstream_st {
  CUstream_st();
  CUstream_st(const CUstream_st&) = delete;
  CUstream_st& operator=(const CUstream_st&) = delete;
  ~CUstream_st();

  int gpu = 0;
  std::deque<reasoning_core::emulator::Work> queue;
};
