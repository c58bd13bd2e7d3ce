// This header implements the LoopGovernor, which detects that a run is repeating itself.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "reasoning_core/governors.h"

namespace reasoning_core {

// A SharedHashSet is a set of hashes that can be copied in constant time, so that forks of a run
// can share it. It is a copy-on-write trie with 16 children at each level, and an insertion copies
// only the shared nodes on the way to its leaf. A set and its copies must stay on one thread, or
// under one mutex.
class SharedHashSet {
 public:
  // Adds `hash`, and returns false if the set already had it.
  bool insert(std::uint64_t hash);

 private:
  struct Node {
    // A leaf has only `hashes`, and an inner node has only `children`.
    std::vector<std::uint64_t> hashes;
    std::vector<std::shared_ptr<Node>> children;
  };

  bool contains(std::uint64_t hash) const;

  std::shared_ptr<Node> root_;
};

// Data, such as a grid or a table, is meant to repeat. It counts as a loop only once it has
// repeated without a break for this many of the governor's windows.
constexpr int kDataWindows = 8;

// LoopDetector counts the repeated n-grams in one stretch of tokens, which is a thought or an
// answer. Adding a token and copying the object take no longer as the stretch grows, except that
// the trie gains a level each time the stretch grows sixteenfold.
class LoopDetector {
 public:
  explicit LoopDetector(const LoopGovernor& settings);

  void add(Token token);
  // Returns whether at least the fraction `threshold` of the window's positions count as repeats.
  bool is_looping(double threshold) const { return repeats_ >= threshold * window(); }
  // Returns whether this state was built with the same n-gram length and window as `settings`.
  bool suits(const LoopGovernor& settings) const;

 private:
  int window() const { return static_cast<int>(repeated_.size()); }

  // Returns the last `count` tokens, or all of recent_ if it has fewer.
  std::span<const Token> last(std::size_t count) const;

  // This set has the hash of every n-gram in the stretch.
  SharedHashSet seen_;
  std::size_t ngram_;
  // These are the latest tokens, oldest first. There are at least as many as add() looks back over.
  std::vector<Token> recent_;
  // This ring buffer has a flag for each position of the window. The flag is set if the n-gram that
  // ends there was seen before, and was not excused as data.
  std::vector<bool> repeated_;
  // This counts all the tokens that have been added.
  std::size_t count_ = 0;
  // This counts the flags that are set in repeated_.
  int repeats_ = 0;
  // This counts the latest consecutive positions whose n-gram was seen before.
  int streak_ = 0;
};

// Treats `tokens` as one thought, and returns the index of the token at which the governor would
// fire, if any.
std::optional<std::size_t> find_loop(const LoopGovernor& governor, std::span<const Token> tokens);

}  // namespace reasoning_core
