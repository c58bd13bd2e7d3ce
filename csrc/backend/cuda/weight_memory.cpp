#include "backend/cuda/weight_memory.h"

#include <algorithm>
#include <functional>
#include <map>
#include <ranges>
#include <utility>

namespace reasoning_core::cuda {

std::byte* WeightMemory::allocate_panels(std::size_t bytes) {
  DeviceMemory memory(bytes);
  std::byte* start = memory.data();
  panels_.push_back({std::move(memory), {}, start});
  return start;
}

std::size_t WeightMemory::bytes_on_gpu() const {
  std::size_t total = 0;
  for (const Panels& panels : panels_) total += panels.on_gpu.size();
  for (const DeviceMemory& memory : fixed_) total += memory.size();
  return total;
}

std::size_t WeightMemory::bytes() const {
  std::size_t total = bytes_on_gpu();
  for (const Panels& panels : panels_) total += panels.on_host.size();
  return total;
}

void WeightMemory::move_to_host(const Stream& stream) {
  for (Panels& panels : panels_) {
    if (panels.on_gpu.size() == 0) continue;
    PinnedMemory copy;
    copy.grow_to(panels.on_gpu.size());
    stream.download(copy.data(), panels.on_gpu.data(), copy.size());
    stream.wait();
    panels.on_host = std::move(copy);
    panels.on_gpu = {};
  }
}

void WeightMemory::move_to_gpu(const Stream& stream) {
  for (Panels& panels : panels_) {
    if (panels.on_host.size() == 0) continue;
    DeviceMemory copy(panels.on_host.size());
    stream.upload(copy.data(), panels.on_host.data(), copy.size());
    stream.wait();
    panels.on_gpu = std::move(copy);
    panels.on_host = {};
  }
  point_to_new_addresses();
  upload_tables(stream);
}

void WeightMemory::point_to_new_addresses() {
  // The order is falling, so lower_bound() finds the allocation that an address lies in.
  std::map<const std::byte*, const std::byte*, std::greater<>> new_starts;
  for (const Panels& panels : panels_) new_starts[panels.known_start] = panels.on_gpu.data();
  const auto move = [&](PackedMatrix& matrix) {
    const auto [before, now] = *new_starts.lower_bound(matrix.data);
    matrix.data = now + (matrix.data - before);
  };
  for (Products::PackedSegment& segment : matrices_ | std::views::join) move(segment.packed);
  for (Products::Table& table : sets_ | std::views::join) {
    std::ranges::for_each(table.kinds, move);
    std::ranges::for_each(table.on_host, move);
  }
  for (Panels& panels : panels_) panels.known_start = panels.on_gpu.data();
}

void WeightMemory::upload_tables(const Stream& stream) const {
  PinnedMemory staging;
  for (const Products::Table& table : sets_ | std::views::join) {
    const auto bytes = std::as_bytes(std::span(table.on_host));
    staging.grow_to(bytes.size());
    std::ranges::copy(bytes, staging.data());
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): the table is in this object's memory.
    stream.upload(const_cast<PackedMatrix*>(table.matrices), staging.data(), bytes.size());
    stream.wait();
  }
}

}  // namespace reasoning_core::cuda
