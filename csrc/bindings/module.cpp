#include "bindings/bindings.h"

namespace reasoning_core::python {
namespace {

const char* exception_name(ErrorCode code) {
  switch (code) {
    case ErrorCode::kArgument:
      return "ArgumentError";
    case ErrorCode::kNotFound:
      return "ModelNotFoundError";
    case ErrorCode::kModel:
      return "ModelError";
    case ErrorCode::kCapacity:
      return "CapacityError";
    case ErrorCode::kState:
      return "StateError";
    case ErrorCode::kBusy:
      return "BusyError";
    case ErrorCode::kQuota:
      return "QuotaError";
    case ErrorCode::kStorage:
      return "StorageError";
    case ErrorCode::kDevice:
      return "DeviceError";
    case ErrorCode::kInternal:
      break;
  }
  return "EngineError";
}

void translate(std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // The message may quote a damaged file, so it may not be valid UTF-8.
    const py::object message = py::bytes(error.what()).attr("decode")("utf-8", "replace");
    py::set_error(py::module_::import("reasoning_core._errors").attr(exception_name(error.code())),
                  message);
  }
}

}  // namespace
}  // namespace reasoning_core::python

PYBIND11_MODULE(_core, module) {
  using namespace reasoning_core::python;
  py::register_local_exception_translator(translate);
  bind_governors(module);
  bind_values(module);
  bind_options(module);
  bind_handles(module);
  bind_engine(module);
  bind_grammar(module);
  bind_inspection(module);
  bind_simulate(module);
  bind_training(module);
}
