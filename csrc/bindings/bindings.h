#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <exception>
#include <optional>
#include <type_traits>

#include "reasoning_core/engine.h"

namespace reasoning_core::python {

namespace py = pybind11;

void bind_values(py::module_& module);
void bind_engine(py::module_& module);
void bind_handles(py::module_& module);

// Before Python 3.14, a daemon thread that asks for the GIL while the interpreter is exiting is
// unwound, which aborts the process if it is in a destructor. Park it instead, as 3.14 does.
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

  // Runs Python's signal handlers, and throws what they raise, such as KeyboardInterrupt.
  void check_signals() {
    take_gil(state_);
    std::exception_ptr raised;
    if (PyErr_CheckSignals() != 0) raised = std::make_exception_ptr(py::error_already_set());
    state_ = PyEval_SaveThread();
    if (raised) std::rethrow_exception(raised);
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

using ReleasesGil = py::call_guard<WithoutGil>;

}  // namespace reasoning_core::python
