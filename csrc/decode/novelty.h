#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "reasoning_core/governors.h"

namespace reasoning_core {

// A set whose copies share their memory: a trie, 16 ways at each level, that copies only the nodes
// on the way to a change. Copies must stay on one thread, or under one mutex.
class SharedHashSet {
 public:
  // False if it was there already.
  bool insert(std::uint64_t hash);

 private:
  struct Node {
    std::vector<std::uint64_t> hashes;            // In a leaf.
    std::vector<std::shared_ptr<Node>> children;  // Otherwise.
  };

  bool contains(std::uint64_t hash) const;

  std::shared_ptr<Node> root_;
};

// Data counts as a loop only once it has repeated itself without a break for this many windows.
constexpr int kDataWindows = 8;

// The loop governor's view of one stretch of tokens. Neither a token nor a copy takes longer as the
// stretch grows, but for a level of the trie at each sixteenfold.
class Novelty {
 public:
  explicit Novelty(const LoopGovernor& settings);

  void add(Token token);
  bool is_looping(double threshold) const { return repeats_ >= threshold * window(); }
  bool suits(const LoopGovernor& settings) const;

 private:
  int window() const { return static_cast<int>(repeated_.size()); }

  std::span<const Token> last(std::size_t count) const;

  SharedHashSet seen_;
  std::size_t ngram_;
  std::vector<Token> recent_;   // At least the tokens that add() looks at, oldest first.
  std::vector<bool> repeated_;  // [window], as a ring: the position ended a sequence seen before.
  std::size_t count_ = 0;
  int repeats_ = 0;
  int streak_ = 0;  // So many positions in a row have ended a sequence seen before.
};

// The index of the token at which the governor would fire, were `tokens` one thought.
std::optional<std::size_t> find_loop(const LoopGovernor& governor, std::span<const Token> tokens);

}  // namespace reasoning_core
