#include "base/digest.h"

#include <bit>
#include <cstring>

namespace reasoning_core {
namespace {

// SHA-256's round constants are the first 32 bits of the fractional parts of the cube roots of the
// first 64 primes.
constexpr auto kRoundConstants = [] {
  std::array<std::uint32_t, 64> constants{};
  unsigned prime = 1;
  for (std::uint32_t& constant : constants) {
    for (bool composite = true; composite;) {
      ++prime;
      composite = false;
      for (unsigned factor = 2; factor < prime; ++factor) composite |= prime % factor == 0;
    }
    __uint128_t root = 0;
    for (int bit = 35; bit >= 0; --bit) {
      const __uint128_t trial = root | __uint128_t{1} << bit;
      if (trial * trial * trial <= __uint128_t{prime} << 96) root = trial;
    }
    constant = static_cast<std::uint32_t>(root);
  }
  return constants;
}();

constexpr std::uint64_t kPrimes[] = {0x9e3779b185ebca87, 0xc2b2ae3d27d4eb4f, 0x165667b19e3779f9,
                                     0x85ebca77c2b2ae63, 0x27d4eb2f165667c5};

std::uint64_t absorb(std::uint64_t lane, std::uint64_t word) {
  return std::rotl(lane + word * kPrimes[1], 31) * kPrimes[0];
}

template <class Word>
std::uint64_t take(std::span<const std::byte>& bytes) {
  Word word = 0;
  std::memcpy(&word, bytes.data(), sizeof word);
  bytes = bytes.subspan(sizeof word);
  return word;
}

std::uint64_t absorb_stripes(std::span<const std::byte>& bytes, std::uint64_t seed) {
  std::array lanes{seed + kPrimes[0] + kPrimes[1], seed + kPrimes[1], seed, seed - kPrimes[0]};
  constexpr std::size_t kAhead = 2048;
  // The loop works on a copy of the span, which the compiler can keep in registers.
  auto rest = bytes;
  while (rest.size() >= sizeof lanes) {
    if (rest.size() > kAhead) __builtin_prefetch(&rest[kAhead]);
    for (std::uint64_t& lane : lanes) lane = absorb(lane, take<std::uint64_t>(rest));
  }
  bytes = rest;
  std::uint64_t hash = std::rotl(lanes[0], 1) + std::rotl(lanes[1], 7) + std::rotl(lanes[2], 12) +
                       std::rotl(lanes[3], 18);
  for (const std::uint64_t lane : lanes) hash = (hash ^ absorb(0, lane)) * kPrimes[0] + kPrimes[3];
  return hash;
}

}  // namespace

Sha256& Sha256::add_bytes(std::span<const std::byte> bytes) {
  for (const std::byte byte : bytes) {
    block_[length_++ % block_.size()] = static_cast<std::uint8_t>(byte);
    if (length_ % block_.size() == 0) compress();
  }
  return *this;
}

void Sha256::compress() {
  using std::rotr;
  std::array<std::uint32_t, 64> words{};
  for (std::size_t i = 0; i < block_.size(); ++i) words[i / 4] = words[i / 4] << 8 | block_[i];
  for (int i = 16; i < 64; ++i) {
    const std::uint32_t far = words[i - 15];
    const std::uint32_t near = words[i - 2];
    words[i] = words[i - 16] + (rotr(far, 7) ^ rotr(far, 18) ^ far >> 3) + words[i - 7] +
               (rotr(near, 17) ^ rotr(near, 19) ^ near >> 10);
  }
  auto next = state_;
  for (int i = 0; i < 64; ++i) {
    const auto [a, b, c, d, e, f, g, h] = next;
    const std::uint32_t first = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) +
                                ((e & f) ^ (~e & g)) + kRoundConstants[i] + words[i];
    const std::uint32_t second =
        (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    next = {first + second, a, b, c, d + first, e, f, g};
  }
  for (std::size_t i = 0; i < state_.size(); ++i) state_[i] += next[i];
}

Digest Sha256::finish() {
  const std::uint64_t bits = 8 * length_;
  add(std::uint8_t{0x80});
  while (length_ % block_.size() != block_.size() - sizeof bits) add(std::uint8_t{0});
  add(__builtin_bswap64(bits));
  Digest digest{};
  for (std::size_t i = 0; i < digest.size(); ++i) digest[i] = state_[i / 4] >> (24 - i % 4 * 8);
  return digest;
}

std::uint64_t checksum(std::span<const std::byte> bytes, std::uint64_t seed) {
  std::uint64_t hash = bytes.size();
  hash += bytes.size() >= 32 ? absorb_stripes(bytes, seed) : seed + kPrimes[4];
  while (bytes.size() >= 8) {
    hash = std::rotl(hash ^ absorb(0, take<std::uint64_t>(bytes)), 27) * kPrimes[0] + kPrimes[3];
  }
  if (bytes.size() >= 4) {
    hash = std::rotl(hash ^ take<std::uint32_t>(bytes) * kPrimes[0], 23) * kPrimes[1] + kPrimes[2];
  }
  while (!bytes.empty())
    hash = std::rotl(hash ^ take<std::uint8_t>(bytes) * kPrimes[4], 11) * kPrimes[0];
  hash = (hash ^ hash >> 33) * kPrimes[1];
  hash = (hash ^ hash >> 29) * kPrimes[2];
  return hash ^ hash >> 32;
}

}  // namespace reasoning_core
