#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "base/memory.h"
#include "draft/acceptance_model.h"

namespace reasoning_core::draft {

// The last tokens of a path, with the newest first. A shorter path is padded with zeros.
struct Context {
  static constexpr int kTokens = 16;

  // Returns the context after one more token.
  Context then(Token token) const;

  std::array<Token, kTokens> tokens{};
};

// Identifies the user's tree and the namespace that a path belongs to. The suffix drafter drafts
// for a path only from the text of that tree and the outputs of that namespace.
struct Scope {
  std::uint64_t tree = 0;
  std::uint64_t cache_namespace = 0;
};

// An n-gram drafter, which needs no neural network. It predicts the next token from the tokens that
// followed the same suffix before, for several lengths of suffix, both in the path's own tree and
// in its namespace's outputs. All the counts are in one set-associative hash table that evicts the
// least recently used entry, so memory is bounded and a fork costs nothing.
class SuffixDrafter {
 public:
  static constexpr std::size_t kMostBytes = std::size_t{64} << 20;

  // The table starts small, and doubles as it fills, up to `most_bytes`.
  explicit SuffixDrafter(std::size_t most_bytes = kMostBytes);

  // Returns the candidates for the token after `context`, with their probabilities.
  Candidates guess(const Scope& scope, const Context& context) const;
  // Learns a prompt or an appended text that follows `context`, for the scope's tree alone. Returns
  // the context after the text.
  Context learn_given(const Scope& scope, Context context, std::span<const Token> tokens);
  // Learns a generated token, for both the tree and the namespace. Returns true if the token would
  // have been the best candidate.
  bool learn_output(const Scope& scope, const Context& context, Token token);
  // Forgets the outputs of every namespace. Trees that are still open keep their own text.
  void forget_outputs() { ++generation_; }

 private:
  static constexpr std::array kLengths{1, 2, 3, 4, 6, 9, Context::kTokens};
  // A context has a key for each length of suffix in its tree, and then one for each in its
  // namespace.
  static constexpr int kKeys = 2 * kLengths.size();
  using Keys = std::array<std::uint64_t, kKeys>;

  // A token that has followed a suffix, and how often it has. A count of 0 marks an empty place.
  struct Follower {
    std::uint32_t token : 22;
    std::uint32_t count : 10;
  };
  // The counts for one suffix in one tree or namespace.
  struct Entry {
    // These are the key's low bits, which tell the entries of a set apart.
    std::uint32_t check : 24;
    // This counts the suffix's occurrences, including those whose followers have lost their places.
    std::uint32_t total : 8;
    // The most recent follower comes first.
    std::array<Follower, 3> followers;

    void count(Token token);
  };
  // A set fills one cache line, and its most recently counted entry comes first.
  using Set = std::array<Entry, 4>;

  Keys keys_of(const Scope& scope, const Context& context) const;
  Set& set_of(std::uint64_t key) const;
  Candidates gather(const Keys& keys) const;
  void count(std::span<const std::uint64_t> keys, Token token);
  void grow_if_crowded();

  Mapping table_;
  // This many sets of table_ are in use.
  std::uint64_t sets_;
  std::uint64_t entries_added_ = 0;
  // This number is mixed into the namespaces' keys, so changing it makes their entries unreachable.
  std::uint64_t generation_ = 0;
  AcceptanceModel acceptance_;
};

}  // namespace reasoning_core::draft
