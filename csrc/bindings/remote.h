#pragma once

#include <memory>

#include "bindings/bindings.h"

namespace reasoning_core::python {

// `store` is a reasoning_core._remote.store.Store.
std::shared_ptr<RemoteStore> remote_store_of(py::object store);
// Whether an engine waits for this thread, which therefore must not wait for one.
bool is_in_store_call();

}  // namespace reasoning_core::python
