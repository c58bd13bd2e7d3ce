// This header has the two hash functions whose results are stored in files, SHA-256 and XXH64.
// Their results must never change, or existing files would become unreadable.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

namespace reasoning_core {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files hold numbers as memory does");

using Digest = std::array<std::uint8_t, 32>;

// Sha256 computes a SHA-256 digest incrementally. Use it for keys that an attacker might try to
// make collide.
class Sha256 {
 public:
  template <class Number>
    requires std::is_arithmetic_v<Number>
  Sha256& add(Number number) {
    return add_bytes(std::as_bytes(std::span(&number, 1)));
  }
  // Adds the number of items and then their bytes, so that ("ab", "c") and ("a", "bc") hash
  // differently.
  template <class Items>
  Sha256& add_list(const Items& items) {
    return add(std::uint64_t{items.size()}).add_bytes(std::as_bytes(std::span(items)));
  }
  Sha256& add_bytes(std::span<const std::byte> bytes);
  Digest finish();

 private:
  void compress();

  std::array<std::uint32_t, 8> state_{0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                                      0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
  std::array<std::uint8_t, 64> block_{};
  std::uint64_t length_ = 0;
};

// Returns the XXH64 hash of `bytes`. It runs at the speed of memory, and detects accidental damage
// but not deliberate changes.
std::uint64_t checksum(std::span<const std::byte> bytes, std::uint64_t seed = 0);

}  // namespace reasoning_core
