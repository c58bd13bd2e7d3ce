#pragma once

#include <random>
#include <string>

#include "emulator/emulator.h"

namespace reasoning_core::emulator {

// State holds the emulator's global state. One mutex in runtime.cpp guards it, and all the
// emulator's other data too.
struct State {
  Machine machine;
  Counters counters;
  std::mt19937_64 random{machine.seed};
  // This describes the first fault that was reported, and is empty if there has been none.
  std::string fault;

  void report(const std::string& what) {
    if (fault.empty()) fault = what;
  }
};

extern State state;

}  // namespace reasoning_core::emulator
