// A tensor just as its file has it, of any type and shape.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "model/tensor.h"

namespace reasoning_core {

struct StoredTensor {
  // This names the file and the tensor, for error messages.
  std::string label;
  // This is safetensors' name for the type, such as "BF16" or "I32".
  std::string type;
  std::vector<std::int64_t> shape;
  // The data's size has been checked against the type and the shape.
  std::size_t bytes = 0;
  ReadBytes read;

  // These three throw an error that names the tensor, if it is not as config.json leads one to
  // expect.
  const StoredTensor& of_type(std::initializer_list<std::string_view> types) const;
  const StoredTensor& of_shape(const std::vector<std::int64_t>& expected) const;
  Tensor as_floats(const std::vector<int>& expected) const;
  // Returns a vector of `count` floats, whatever shape they are stored in.
  Tensor as_flat(int count) const;
  [[noreturn]] void reject(const std::string& problem) const;

  template <class Element>
  std::vector<Element> elements(std::size_t first, std::size_t count) const {
    std::vector<Element> values(count);
    read(first * sizeof(Element), count * sizeof(Element), values.data());
    return values;
  }
  template <class Element>
  std::vector<Element> elements() const {
    return elements<Element>(0, bytes / sizeof(Element));
  }
};

// Returns 0 for a type that is not known here.
std::size_t element_bytes(std::string_view type);
std::string format_shape(const std::vector<std::int64_t>& shape);

// A checkpoint's files, whose tensors are found by name.
class StoredTensors {
 public:
  virtual ~StoredTensors() = default;
  virtual bool contains(const std::string& name) const = 0;
  // Throws if the tensor is missing.
  virtual StoredTensor get(const std::string& name) const = 0;
};

}  // namespace reasoning_core
