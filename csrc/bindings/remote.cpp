// This file implements the engine's RemoteStore interface with a Python object. The threads that
// move pages take the GIL to call that object, once for each batch of items.
#include "bindings/remote.h"

#include <stdexcept>

namespace reasoning_core::python {
namespace {

thread_local bool in_store_call = false;

py::object address_of(std::span<std::byte> memory) {
  return py::make_tuple(reinterpret_cast<std::uintptr_t>(memory.data()), memory.size());
}

class PythonStore final : public RemoteStore {
 public:
  explicit PythonStore(py::object store) : store_(std::move(store)) {}
  PythonStore(const PythonStore&) = delete;
  PythonStore& operator=(const PythonStore&) = delete;
  ~PythonStore() override {  // NOLINT(bugprone-exception-escape): the GIL can always be had.
    const py::gil_scoped_acquire gil;
    store_ = {};
  }

  void exists(std::span<RemoteItem> items) override { call("exists", items, false); }
  void get(std::span<RemoteItem> items) override { call("get", items, true); }
  void put(std::span<RemoteItem> items) override { call("put", items, true); }
  void remove(std::span<RemoteItem> items) override { call("remove", items, false); }

  void register_memory(std::span<std::byte> memory) override {
    with_python([&] { store_.attr("register")(address_of(memory)); });
  }

  // The engine unregisters all its memory together, when it sleeps or closes. So the first call of
  // this method can give up every region.
  void unregister_memory(std::span<std::byte> /*memory*/) noexcept override {
    try {
      with_python([&] { store_.attr("unregister")(); });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): nothing is left to do.
    }
  }

 private:
  template <class Body>
  void with_python(const Body& body) {
    in_store_call = true;
    std::optional<std::string> failure;
    {
      const py::gil_scoped_acquire gil;
      try {
        body();
      } catch (const py::error_already_set& error) {
        failure = py::str(store_.attr("describe")(error.value()));
      }
    }
    in_store_call = false;
    if (failure) throw std::runtime_error(*failure);
  }

  void call(const char* method, std::span<RemoteItem> items, bool with_values) {
    with_python([&] {
      py::list keys;
      py::list values;
      for (const RemoteItem& item : items) {
        keys.append(item.key);
        if (with_values)
          values.append(py::make_tuple(address_of(item.body), address_of(item.trailer)));
      }
      const py::object function = store_.attr(method);
      const py::list done = with_values ? function(keys, values) : function(keys);
      for (std::size_t i = 0; i < items.size(); ++i) items[i].done = py::bool_(done[i]);
    });
  }

  py::object store_;
};

}  // namespace

std::shared_ptr<RemoteStore> remote_store_of(py::object store) {
  return std::make_shared<PythonStore>(std::move(store));
}

bool is_in_store_call() { return in_store_call; }

}  // namespace reasoning_core::python
