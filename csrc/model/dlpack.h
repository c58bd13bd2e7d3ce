// DLPack's description of a tensor, with the layout that its specification fixes.
#pragma once

#include <cstdint>

namespace reasoning_core {

struct DlTensor {
  enum class DeviceType : std::int32_t { kCpu = 1, kCuda = 2, kCudaHost = 3, kCudaManaged = 13 };
  enum class TypeCode : std::uint8_t {
    kInt = 0,
    kUnsigned = 1,
    kFloat = 2,
    kBfloat = 4,
    kFloat8E4M3 = 10,
    kFloat8E8M0 = 14
  };

  void* data;
  DeviceType device_type;
  std::int32_t device_id;
  std::int32_t dimensions;
  TypeCode code;
  std::uint8_t bits;
  std::uint16_t lanes;
  const std::int64_t* shape;
  // Strides count elements. If this is null, the tensor is compact and in row-major order.
  const std::int64_t* strides;
  std::uint64_t byte_offset;
};

}  // namespace reasoning_core
