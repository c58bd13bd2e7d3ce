#include "model/stored_tensor.h"

#include <algorithm>

#include "base/fail.h"

namespace reasoning_core {

const StoredTensor& StoredTensor::of_type(std::initializer_list<std::string_view> types) const {
  if (std::ranges::count(types, type) > 0) return *this;
  std::string expected;
  for (const std::string_view one : types) expected += concat(expected.empty() ? "" : " or ", one);
  reject(concat("has the type ", type.substr(0, 40), ", but it must be ", expected));
}

const StoredTensor& StoredTensor::of_shape(const std::vector<std::int64_t>& expected) const {
  if (shape == expected) return *this;
  reject(concat("has the shape ", format_shape(shape), ", but config.json calls for ",
                format_shape(expected)));
}

Tensor StoredTensor::as_floats(const std::vector<int>& expected) const {
  of_type({"BF16", "F16", "F32"}).of_shape({expected.begin(), expected.end()});
  const DType dtype = type == "BF16" ? DType::kBf16 : type == "F16" ? DType::kF16 : DType::kF32;
  return {dtype, expected.size() == 2 ? expected.front() : 1, expected.back(), read};
}

Tensor StoredTensor::as_flat(int count) const {
  StoredTensor flat = *this;
  if (bytes == count * element_bytes(type)) flat.shape = {count};
  return flat.as_floats({count});
}

void StoredTensor::reject(const std::string& problem) const {
  fail(ErrorCode::kModel, label, " ", problem);
}

std::size_t element_bytes(std::string_view type) {
  if (type == "I64") return 8;
  if (type == "F32" || type == "I32") return 4;
  if (type == "BF16" || type == "F16") return 2;
  return type == "U8" || type == "I8" || type == "F8_E4M3" || type == "F8_E8M0" ? 1 : 0;
}

std::string format_shape(const std::vector<std::int64_t>& shape) {
  std::string text;
  for (const std::int64_t size : shape) text += concat(text.empty() ? "" : ",", size);
  return "[" + text + "]";
}

}  // namespace reasoning_core
