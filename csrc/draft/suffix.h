#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "base/memory.h"
#include "draft/acceptance_model.h"

namespace reasoning_core::draft {

// The last tokens of a path, the newest first.
struct Context {
  static constexpr int kTokens = 16;

  Context then(Token token) const;

  std::array<Token, kTokens> tokens{};
};

// Whose text a path learns from.
struct Scope {
  std::uint64_t tree = 0;
  std::uint64_t cache_namespace = 0;
};

// Guesses the next token from what followed the same suffix before, for several lengths of suffix,
// in the path's own tree and in its namespace's outputs. The counts stand in one hash table that
// forgets the least recently used, so its memory is bounded and a fork costs nothing.
class SuffixDrafter {
 public:
  static constexpr std::size_t kMostBytes = std::size_t{64} << 20;

  // The table starts small, and doubles for as long as it fits.
  explicit SuffixDrafter(std::size_t most_bytes = kMostBytes);

  Candidates guess(const Scope& scope, const Context& context) const;
  // A prompt or an appended text, which only its own tree learns from. Gives the context after it.
  Context learn_given(const Scope& scope, Context context, std::span<const Token> tokens);
  // True if it would have been its best guess.
  bool learn_output(const Scope& scope, const Context& context, Token token);
  // Trees that are under way keep their own text.
  void forget_outputs() { ++era_; }

 private:
  static constexpr std::array kLengths{1, 2, 3, 4, 6, 9, Context::kTokens};
  static constexpr int kKeys = 2 * kLengths.size();  // The tree's, then the namespace's.
  using Keys = std::array<std::uint64_t, kKeys>;

  struct Follower {
    std::uint32_t token : 22;
    std::uint32_t count : 10;  // 0 in an empty place.
  };
  struct Entry {
    std::uint32_t check : 24;
    std::uint32_t total : 8;            // Also of followers that found no place.
    std::array<Follower, 3> followers;  // The most recent first.

    void count(Token token);
  };
  using Set = std::array<Entry, 4>;  // One cache line, the most recent first.

  Keys keys_of(const Scope& scope, const Context& context) const;
  Set& set_of(std::uint64_t key) const;
  Candidates gather(const Keys& keys) const;
  void count(std::span<const std::uint64_t> keys, Token token);
  void grow_if_crowded();

  Mapping table_;
  std::uint64_t sets_;  // In use.
  std::uint64_t entries_added_ = 0;
  std::uint64_t era_ = 0;
  AcceptanceModel acceptance_;
};

}  // namespace reasoning_core::draft
