#include "emulator/hopper.h"

#include <array>
#include <cstring>
#include <vector>

#include "emulator/instructions.h"
#include "emulator/memory.h"
#include "emulator/state.h"

namespace reasoning_core::emulator {
namespace {

constexpr int kLineBytes = 128;

struct BulkChunk {
  void* to;
  const void* from;
  Barrier* barrier;
};
std::vector<BulkChunk> chunks_on_their_way;

struct Products {
  std::vector<Product> started;
  int commits = 0;
};
std::array<Products, kMostThreads> products;
// This is the highest thread that has started a product in this block.
int last_multiplier = -1;

void require_hopper() {
  if (state.machine.capability != 90) trap("illegal instruction: this is not a Hopper GPU");
}

// The hardware permutes the chunks of each line by three bits of their address.
std::byte* swizzle(std::size_t address) {
  return here.shared.data() + (address ^ (address >> 7 & 7) << 4) -
         shared_address(here.shared.data());
}

void end_phase_if_complete(Barrier& barrier) {
  note_progress();
  if (barrier.missing > 0 || barrier.bytes != 0) return;
  barrier.missing = barrier.threads;
  barrier.phase ^= 1;
}

void start_chunk(std::byte* to, const std::byte* from, Barrier& barrier) {
  prepare_copy(to, from);
  chunks_on_their_way.push_back({to, from, &barrier});
}

// Fills in one tile of operand B. The description's fields are those of the PTX manual.
void read_operand(const Product& product, int tile, Tile& b) {
  const auto field = [&](int first_bit) { return (product.b >> first_bit & 0x3fff) * 16; };
  const std::size_t start = field(0);
  const std::size_t next_columns = field(16);
  const std::size_t next_rows = field(32);
  for (int chunk = 0; chunk < 16; ++chunk) {
    const std::size_t line = start + chunk % 8 * kLineBytes;
    const std::byte* from = swizzle(product.transposed ? line + chunk / 8 * next_rows +
                                                             tile / 8 * next_columns + tile % 8 * 16
                                                       : line + tile * next_rows + chunk / 8 * 16);
    if (product.b >> 62 != 1 || !is_shared_chunk(from)) {
      state.report("illegal address: operand B of a wgmma");
      return;
    }
    std::uint16_t halves[8];
    std::memcpy(halves, from, sizeof halves);
    for (int i = 0; i < 8; ++i) {
      const float value = widen(halves[i], product.is_bf16);
      if (product.transposed) {
        b[chunk][i] = value;
      } else {
        b[chunk / 8 * 8 + i][chunk % 8] = value;
      }
    }
  }
}

void finish_product(const Products* lanes, std::size_t index) {
  const Product& product = lanes[0].started[index];
  Square a;
  for (int lane = 0; lane < kLanes; ++lane)
    read_a(lane, lanes[lane].started[index].a, product.is_bf16, a);
  for (int tile = 0; tile < product.tiles; ++tile) {
    Tile b{};
    read_operand(product, tile, b);
    float* sums[kLanes];
    for (int lane = 0; lane < kLanes; ++lane)
      sums[lane] = lanes[lane].started[index].sums + 4 * tile;
    multiply_add(a, b, sums);
  }
}

}  // namespace

void start(Barrier& barrier, int threads) {
  require_hopper();
  barrier = {0, static_cast<std::uint8_t>(threads), static_cast<std::uint8_t>(threads), 0};
}

void arrive(Barrier& barrier, int expected_bytes) {
  if (barrier.missing == 0) trap("too many threads arrived at a barrier");
  barrier.bytes += expected_bytes;
  --barrier.missing;
  end_phase_if_complete(barrier);
}

// The copies then count as bytes that the barrier expects.
void arrive_after_copies(Barrier& barrier) {
  const std::vector<Copy> copies = take_copies();
  for (const Copy& copy : copies) chunks_on_their_way.push_back({copy.to, copy.from, &barrier});
  arrive(barrier, 16 * static_cast<int>(copies.size()));
}

bool has_ended(Barrier& barrier, int parity) {
  if (barrier.phase == parity && here.thread % kLanes == 0) {
    std::erase_if(chunks_on_their_way, [&](const BulkChunk& chunk) {
      if (chunk.barrier != &barrier) return false;
      complete_copy(chunk.to, chunk.from);
      barrier.bytes -= 16;
      end_phase_if_complete(barrier);
      return true;
    });
  }
  return barrier.phase != parity;
}

void copy_bulk(void* to, const void* from, int bytes, Barrier& barrier) {
  if (bytes % 16 != 0) trap("misaligned size in a bulk copy");
  for (int at = 0; at < bytes; at += 16)
    start_chunk(static_cast<std::byte*>(to) + at, static_cast<const std::byte*>(from) + at,
                barrier);
}

void copy_box(void* to, const BoxMap& map, int row, int column, Barrier& barrier) {
  if (shared_address(to) % kLineBytes != 0) trap("misaligned address in a tensor copy");
  for (int at = 0; at < map.box_rows * kLineBytes; at += 16) {
    const int own_row = row + at / kLineBytes;
    const int own_byte = 2 * column + at % kLineBytes;
    const bool exists = own_row < map.rows && own_byte < 2 * map.columns;
    start_chunk(swizzle(shared_address(to) + at),
                exists ? map.data + own_row * map.row_bytes + own_byte : nullptr, barrier);
  }
}

void start_product(Product product) {
  require_hopper();
  last_multiplier = std::max(last_multiplier, here.thread);
  product.commit = products[here.thread].commits;
  products[here.thread].started.push_back(product);
}

void commit_products() { ++products[here.thread].commits; }

void finish_products(void* const (&lanes)[kLanes]) {
  Products* own = &products[here.thread / kLanes * kLanes];
  const int finished = own->commits - *static_cast<const int*>(lanes[0]);
  std::size_t count = 0;
  for (; count < own->started.size() && own->started[count].commit < finished; ++count)
    finish_product(own, count);
  for (Products& lane : std::span(own, kLanes))
    lane.started.erase(lane.started.begin(), lane.started.begin() + std::ptrdiff_t(count));
}

void end_hopper_block() {
  constexpr int kWarpgroup = 4 * kLanes;
  if (!chunks_on_their_way.empty()) state.report("a block ended before its bulk copies");
  chunks_on_their_way.clear();
  if (last_multiplier < 0) return;
  for (int thread = last_multiplier | (kWarpgroup - 1); thread >= 0; --thread) {
    if (!products[thread].started.empty()) state.report("a block ended before its wgmma");
    if (products[thread].commits != products[thread / kWarpgroup * kWarpgroup].commits)
      state.report("divergence: the warps of a warpgroup made different products");
    products[thread] = {};
  }
  last_multiplier = -1;
}

}  // namespace reasoning_core::emulator
