#include "decode/novelty.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "base/numeric.h"
#include "decode/checks.h"

namespace reasoning_core {
namespace {

constexpr int kBits = 4;
constexpr std::size_t kWays = 1 << kBits;
constexpr std::size_t kLeafSize = 32;  // Above kWays, so that the last level never splits.

}  // namespace

bool SharedHashSet::contains(std::uint64_t hash) const {
  const Node* node = root_.get();
  for (std::uint64_t rest = hash; node && !node->children.empty(); rest >>= kBits)
    node = node->children[rest % kWays].get();
  return node && std::ranges::count(node->hashes, hash) > 0;
}

bool SharedHashSet::insert(std::uint64_t hash) {
  if (contains(hash)) return false;
  const auto own = [](std::shared_ptr<Node>& node) {
    if (node.use_count() != 1)
      node = node ? std::make_shared<Node>(*node) : std::make_shared<Node>();
    return node.get();
  };
  Node* node = own(root_);
  int shift = 0;
  for (; !node->children.empty(); shift += kBits)
    node = own(node->children[(hash >> shift) % kWays]);
  node->hashes.push_back(hash);
  if (node->hashes.size() <= kLeafSize) return true;
  node->children.resize(kWays);
  for (const std::uint64_t moved : std::exchange(node->hashes, {}))
    own(node->children[(moved >> shift) % kWays])->hashes.push_back(moved);
  return true;
}

Novelty::Novelty(const LoopGovernor& settings)
    : recent_(settings.ngram), repeated_(settings.window) {}

bool Novelty::suits(const LoopGovernor& settings) const {
  return settings.ngram == count_of(recent_) && settings.window == window();
}

void Novelty::add(Token token) {
  recent_[count_++ % recent_.size()] = token;
  if (count_ < recent_.size()) return;
  const std::size_t oldest = count_ % recent_.size();
  std::uint64_t hash = 0;
  for (const Token one : std::span(recent_).subspan(oldest)) hash = hash_step(hash, one);
  for (const Token one : std::span(recent_).first(oldest)) hash = hash_step(hash, one);
  auto repeated = repeated_[count_ % repeated_.size()];
  repeats_ -= repeated ? 1 : 0;
  repeated = !seen_.insert(hash);
  repeats_ += repeated ? 1 : 0;
}

std::optional<std::size_t> find_loop(const LoopGovernor& governor, std::span<const Token> tokens) {
  check_loop_governor(governor);
  Novelty novelty(governor);
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    novelty.add(tokens[i]);
    if (novelty.is_looping(governor.threshold)) return i;
  }
  return std::nullopt;
}

}  // namespace reasoning_core
