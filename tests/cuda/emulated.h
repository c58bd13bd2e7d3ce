// These helpers are for the CUDA tests that run only on the emulated GPU.
#pragma once

#include "cuda_target.h"
#include "emulator/emulator.h"

namespace reasoning_core::test {

// An OnMachine installs an emulated machine for the length of one test. Its destructor restores the
// default machine, and checks that no CUDA resource has leaked.
struct OnMachine {
  explicit OnMachine(const emulator::Machine& machine = {}) { emulator::install(machine); }
  OnMachine(const OnMachine&) = delete;
  OnMachine& operator=(const OnMachine&) = delete;
  ~OnMachine() {
    emulator::install({});
    CHECK(emulator::counters().resources == 0);
  }
};

}  // namespace reasoning_core::test
