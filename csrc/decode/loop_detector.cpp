#include "decode/loop_detector.h"

#include <algorithm>
#include <utility>

#include "base/hash.h"
#include "base/numeric.h"
#include "decode/checks.h"

namespace reasoning_core {
namespace {

constexpr int kBits = 4;
constexpr std::size_t kWays = 1 << kBits;
// A leaf splits when it has more hashes than this. The size exceeds kWays, so the last level never
// splits.
constexpr std::size_t kLeafSize = 32;

// Whether text is data is judged from a sample of at most this many of its latest tokens.
constexpr std::size_t kSampleTokens = 256;
// A sample looks like data if it has at most one distinct token for every so many tokens. A full
// sample may then have 16 distinct tokens, which covers the digits and a few separators.
constexpr std::size_t kTokensForEachKind = 16;

// Returns whether the tokens only repeat one phrase, within which the average token occurs less
// than twice. `distinct` is the number of distinct tokens.
bool is_one_phrase(std::span<const Token> tokens, std::size_t distinct) {
  for (std::size_t period = distinct; period < std::min(2 * distinct, tokens.size()); ++period) {
    if (std::ranges::equal(tokens.subspan(period), tokens.first(tokens.size() - period)))
      return true;
  }
  return false;
}

// Grids, tables and matrices have at most `alphabet` distinct tokens, or have one token, the
// separator, that makes up a quarter of them all. Prose has neither property. The test needs only
// token ids, so it works for any vocabulary.
bool looks_like_data(std::span<const Token> tokens, std::size_t alphabet) {
  std::vector<Token> sorted(tokens.begin(), tokens.end());
  std::ranges::sort(sorted);
  std::size_t distinct = 0, commonest = 0, run = 0;
  for (std::size_t i = 0; i < sorted.size(); ++i) {
    run = i > 0 && sorted[i] == sorted[i - 1] ? run + 1 : 1;
    distinct += run == 1 ? 1 : 0;
    commonest = std::max(commonest, run);
  }
  return (distinct <= alphabet || 4 * commonest >= tokens.size()) &&
         !is_one_phrase(tokens, distinct);
}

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

LoopDetector::LoopDetector(const LoopGovernor& settings)
    : ngram_(settings.ngram), repeated_(settings.window) {}

bool LoopDetector::suits(const LoopGovernor& settings) const {
  return std::cmp_equal(settings.ngram, ngram_) && settings.window == window();
}

std::span<const Token> LoopDetector::last(std::size_t count) const {
  return std::span(recent_).last(std::min(count, recent_.size()));
}

void LoopDetector::add(Token token) {
  const std::size_t kept = std::max(ngram_, kSampleTokens);
  if (recent_.size() == 2 * kept)
    recent_.erase(recent_.begin(), recent_.begin() + static_cast<std::ptrdiff_t>(kept));
  recent_.push_back(token);
  if (++count_ < ngram_) return;
  std::uint64_t hash = 0;
  for (const Token one : last(ngram_)) hash = hash_step(hash, one);
  streak_ = seen_.insert(hash) ? 0 : streak_ + 1;
  auto repeated = repeated_[count_ % repeated_.size()];
  repeats_ -= repeated ? 1 : 0;
  const std::size_t sample = std::min(kSampleTokens, repeated_.size());
  repeated = streak_ > kDataWindows * window() ||
             (streak_ > 0 && !looks_like_data(last(sample), sample / kTokensForEachKind));
  repeats_ += repeated ? 1 : 0;
}

std::optional<std::size_t> find_loop(const LoopGovernor& governor, std::span<const Token> tokens) {
  check_loop_governor(governor);
  LoopDetector loop_detector(governor);
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    loop_detector.add(tokens[i]);
    if (loop_detector.is_looping(governor.threshold)) return i;
  }
  return std::nullopt;
}

}  // namespace reasoning_core
