// These functions emulate Hopper's barriers, bulk copies and warpgroup products. All are as late as
// they may be: a copy's target is poisoned until some warp waits for it, and a product reads its
// operands and changes its sums only when its warp waits for it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "emulator/threads.h"

namespace reasoning_core::emulator {

struct alignas(8) Barrier {
  std::int32_t bytes;
  std::uint8_t threads, missing, phase;
};

void start(Barrier& barrier, int threads);
void arrive(Barrier& barrier, int expected_bytes);
void arrive_after_copies(Barrier& barrier);
bool has_ended(Barrier& barrier, int parity);

// This is what the emulated driver puts in a tensor map. It takes only 16-bit elements, and boxes
// that are 128 bytes wide and swizzled.
struct alignas(128) BoxMap {
  const std::byte* data;
  std::size_t row_bytes;
  int rows, columns, box_rows;
};

void copy_bulk(void* to, const void* from, int bytes, Barrier& barrier);
void copy_box(void* to, const BoxMap& map, int row, int column, Barrier& barrier);

struct Product {
  float* sums;
  const std::uint32_t* a;
  std::uint64_t b;
  int tiles;
  bool is_bf16, transposed;
  int commit = 0;
};

void start_product(Product product);
void commit_products();
// Each lane's operand is the number of commits that may stay unfinished.
void finish_products(void* const (&lanes)[kLanes]);

// Reports work that the block left unfinished, and forgets it.
void end_hopper_block();

}  // namespace reasoning_core::emulator
