// The files in this folder make up the Python extension module reasoning_core._core, which the
// Python package wraps. This header declares the function that registers each file's bindings, and
// the helpers for releasing Python's global interpreter lock (the GIL).
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <chrono>
#include <exception>
#include <functional>
#include <optional>
#include <type_traits>
#include <vector>

#include "reasoning_core/engine.h"

namespace reasoning_core::python {

namespace py = pybind11;

void bind_governors(py::module_& module);
void bind_grammar(py::module_& module);
void bind_options(py::module_& module);
void bind_values(py::module_& module);
void bind_engine(py::module_& module);
void bind_handles(py::module_& module);
void bind_inspection(py::module_& module);
void bind_simulate(py::module_& module);
void bind_training(py::module_& module);

template <class Item>
py::bytearray to_bytearray(const std::vector<Item>& items) {
  return {reinterpret_cast<const char*>(items.data()), items.size() * sizeof(Item)};
}

// Takes the GIL back for this thread. Before Python 3.14, a daemon thread that asks for the GIL
// while the interpreter is exiting has its stack unwound, which aborts the process if the thread is
// in a destructor. This function blocks such a thread for ever instead, as Python 3.14 does.
inline void take_gil(PyThreadState* state) {
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    while (true) ::pause();
  }
}

// A WithoutGil releases the GIL when it is constructed, and takes it back when it is destroyed.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() { take_gil(state_); }

  // Runs `body` with the GIL held. If `body` throws, the GIL is released again before the exception
  // is rethrown.
  template <class Body>
  void with_gil(const Body& body) {
    take_gil(state_);
    std::exception_ptr raised;
    try {
      body();
    } catch (const std::exception&) {
      raised = std::current_exception();
    }
    state_ = PyEval_SaveThread();
    if (raised) std::rethrow_exception(raised);
  }

  // Returns a function for this thread to call often. It runs Python's signal handlers, and throws
  // what they raise, such as KeyboardInterrupt. It does so only every 50 ms, since taking the GIL
  // from a busy thread costs 5 ms.
  std::function<void()> signal_checker() {
    return [this] {
      if (std::chrono::steady_clock::now() < next_check_) return;
      with_gil([] {
        if (PyErr_CheckSignals() != 0) throw py::error_already_set();
      });
      next_check_ = std::chrono::steady_clock::now() + std::chrono::milliseconds(50);
    };
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
  std::chrono::steady_clock::time_point next_check_;
};

// A binding that is defined with ReleasesGil() runs its C++ function without the GIL.
using ReleasesGil = py::call_guard<WithoutGil>;

}  // namespace reasoning_core::python
