#pragma once

#include <cstdint>

namespace reasoning_core {

// Mixes `value` into the running `hash` with SplitMix64's constants, and returns the new hash.
// Sampling noise is derived from this function, so any change to it changes the output for a given
// seed. It is not collision-resistant, so it must not key a lookup on which correctness depends.
constexpr std::uint64_t hash_step(std::uint64_t hash, std::uint64_t value) {
  std::uint64_t mixed = hash + (value + 1) * 0x9e3779b97f4a7c15ULL;
  mixed = (mixed ^ (mixed >> 30)) * 0xbf58476d1ce4e5b9ULL;
  mixed = (mixed ^ (mixed >> 27)) * 0x94d049bb133111ebULL;
  return mixed ^ (mixed >> 31);
}

}  // namespace reasoning_core
