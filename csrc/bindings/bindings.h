#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <chrono>
#include <exception>
#include <functional>
#include <optional>
#include <type_traits>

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

// Before Python 3.14, a daemon thread that asks for the GIL while the interpreter is exiting is
// unwound, which aborts the process if it is in a destructor. This parks the thread
// instead, as 3.14 does.
inline void take_gil(PyThreadState* state) {
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    while (true) ::pause();
  }
}

// Lets go of the GIL for a scope.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() { take_gil(state_); }

  // What `body` throws is thrown with the GIL let go again.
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

using ReleasesGil = py::call_guard<WithoutGil>;

}  // namespace reasoning_core::python
