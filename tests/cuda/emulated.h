#pragma once

#include "cuda_target.h"
#include "emulator/emulator.h"

namespace reasoning_core::test {

// A machine for one test. The default one is back afterwards, and nothing may have leaked.
struct OnMachine {
  explicit OnMachine(const emulator::Machine& machine = {}) { emulator::install(machine); }
  OnMachine(const OnMachine&) = delete;
  OnMachine& operator=(const OnMachine&) = delete;
  ~OnMachine() {
    emulator::install({});
    CHECK(emulator::counters().resources == 0);
  }
};

// Empty if it throws nothing.
template <class Body>
std::string message_of(const Body& body) {
  try {
    body();
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

}  // namespace reasoning_core::test
