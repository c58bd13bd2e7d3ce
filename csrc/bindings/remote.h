// These functions let a Python object serve as the engine's remote store, which is the key-value
// store through which engines share pages of KV cache.
#pragma once

#include <memory>

#include "bindings/bindings.h"

namespace reasoning_core::python {

// Returns a RemoteStore that forwards its calls to `store`, which must be a
// reasoning_core._remote.store.Store.
std::shared_ptr<RemoteStore> remote_store_of(py::object store);
// Returns whether this thread is inside a call from an engine to its Python store. An engine waits
// for such threads when it closes, so closing an engine on one could deadlock.
bool is_in_store_call();

}  // namespace reasoning_core::python
