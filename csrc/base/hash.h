#pragma once

#include <cstdint>

namespace reasoning_core {

// Folds `value` into a running hash, with SplitMix64's constants. Seeded output depends on every
// bit of it. It is not collision-resistant, so nothing that has to be right is looked up by it.
constexpr std::uint64_t hash_step(std::uint64_t hash, std::uint64_t value) {
  std::uint64_t mixed = hash + (value + 1) * 0x9e3779b97f4a7c15ULL;
  mixed = (mixed ^ (mixed >> 30)) * 0xbf58476d1ce4e5b9ULL;
  mixed = (mixed ^ (mixed >> 27)) * 0x94d049bb133111ebULL;
  return mixed ^ (mixed >> 31);
}

}  // namespace reasoning_core
