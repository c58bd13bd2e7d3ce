#pragma once

#include <random>
#include <string>

#include "emulator/emulator.h"

namespace reasoning_core::emulator {

// One lock in runtime.cpp guards it, and everything else here.
struct State {
  Machine machine;
  Counters counters;
  std::mt19937_64 random{machine.seed};
  std::string fault;  // The first one.

  void report(const std::string& what) {
    if (fault.empty()) fault = what;
  }
};

extern State state;

}  // namespace reasoning_core::emulator
