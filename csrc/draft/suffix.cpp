#include "draft/suffix.h"

#include <algorithm>
#include <bit>

#include "base/hash.h"
#include "base/numeric.h"
#include "model/spec.h"

namespace reasoning_core::draft {
namespace {

static_assert(kMaxVocabulary <= 1 << 22, "a follower has 22 bits for its token");

constexpr int kMostTotal = 255;
constexpr std::size_t kFirstBytes = std::size_t{1} << 20;

// Each entry that matches gives indicators to the AcceptanceModel. An indicator depends on the key
// and on how often the suffix was seen, in kTotals bins. A follower's indicator also depends on its
// share of those occurrences, and on whether it was the latest. The last of the kShares values
// marks the entry's indicator for a miss, which depends on whether the suffix always had the same
// follower.
constexpr int kTotals = 6;
constexpr int kShares = 7;
constexpr int kMissShare = kShares - 1;

int indicator_for(int key, unsigned total, int share, bool flag) {
  const int seen =
      total < 4 ? static_cast<int>(total) - 1 : std::min<int>(std::bit_width(total), kTotals - 1);
  return ((key * kTotals + seen) * kShares + share) * 2 + (flag ? 1 : 0);
}

int share_of(unsigned count, unsigned total) {
  return static_cast<int>(count * (kMissShare - 1) / total);
}

// The last weight is a bias towards a miss, which applies to every prediction.
std::vector<float> first_weights(int keys) {
  std::vector<float> weights(keys * kTotals * kShares * 2 + 1);
  for (int indicator = 0; indicator + 1 < count_of(weights); ++indicator) {
    const int share = indicator / 2 % kShares;
    weights[indicator] =
        share == kMissShare ? 0 : 0.2F * static_cast<float>(share + indicator % 2) - 0.4F;
  }
  weights.back() = 2;
  return weights;
}

std::uint32_t check_of(std::uint64_t key) { return key & 0xffffff; }

}  // namespace

Context Context::then(Token token) const {
  Context next;
  next.tokens.front() = token;
  std::copy(tokens.begin(), tokens.end() - 1, next.tokens.begin() + 1);
  return next;
}

SuffixDrafter::SuffixDrafter(std::size_t most_bytes)
    : table_(most_bytes),
      sets_(std::min(most_bytes, kFirstBytes) / sizeof(Set)),
      acceptance_(first_weights(kKeys)) {}

// Doubling the table splits each set's keys between two sets. An entry does not store enough of its
// key to say which, so both sets get every entry, and the misplaced copies are evicted in time.
void SuffixDrafter::grow_if_crowded() {
  if (entries_added_ < sets_ || 2 * sets_ * sizeof(Set) > table_.size()) return;
  Set* sets = table_.data<Set>();
  for (std::uint64_t set = 2 * sets_ - 1; set > 0; --set) sets[set] = sets[set / 2];
  sets_ *= 2;
}

SuffixDrafter::Set& SuffixDrafter::set_of(std::uint64_t key) const {
  return table_.data<Set>()[(key >> 32) * sets_ >> 32];
}

// The keys' sets are prefetched together, since each is likely to miss the CPU's caches.
SuffixDrafter::Keys SuffixDrafter::keys_of(const Scope& scope, const Context& context) const {
  const std::uint64_t tree = hash_step(scope.cache_namespace, scope.tree);
  const std::uint64_t outputs = scope.cache_namespace + generation_;
  Keys keys;
  std::uint64_t suffix = 0;
  for (int i = 0, length = 0; i < count_of(kLengths); ++i) {
    for (; length < kLengths[i]; ++length) suffix = hash_step(suffix, context.tokens[length]);
    keys[i] = hash_step(tree, suffix);
    keys[kLengths.size() + i] = hash_step(outputs, suffix);
  }
  for (const std::uint64_t key : keys) __builtin_prefetch(&set_of(key));
  return keys;
}

Candidates SuffixDrafter::gather(const Keys& keys) const {
  Candidates candidates;
  candidates.add_miss_indicator(indicator_for(kKeys, 1, 0, false));
  for (int key = kKeys - 1; key >= 0; --key) {
    const Set& set = set_of(keys[key]);
    const auto* entry = std::ranges::find_if(
        set, [&](const Entry& one) { return one.check == check_of(keys[key]) && one.total > 0; });
    if (entry == set.end()) continue;
    const unsigned total = entry->total;
    candidates.add_miss_indicator(
        indicator_for(key, total, kMissShare, entry->followers[0].count == total));
    for (const Follower& follower : entry->followers) {
      if (follower.count == 0) continue;
      candidates.add(follower.token, indicator_for(key, total, share_of(follower.count, total),
                                                   &follower == entry->followers.data()));
    }
  }
  acceptance_.predict(candidates);
  return candidates;
}

Candidates SuffixDrafter::guess(const Scope& scope, const Context& context) const {
  return gather(keys_of(scope, context));
}

void SuffixDrafter::Entry::count(Token token) {
  if (total == kMostTotal) {
    total = (kMostTotal + 1) / 2;
    for (Follower& follower : followers) follower.count = (follower.count + 1) / 2;
  }
  ++total;
  const auto id = static_cast<std::uint32_t>(token);
  auto* place = followers.begin();
  for (Follower& follower : followers) {
    if (follower.count > 0 && follower.token == id) {
      place = &follower;
      break;
    }
    if (follower.count <= place->count) place = &follower;
  }
  if (place->token != id) *place = {id, 0};
  ++place->count;
  std::rotate(followers.begin(), place, place + 1);
}

void SuffixDrafter::count(std::span<const std::uint64_t> keys, Token token) {
  for (const std::uint64_t key : keys) {
    Set& set = set_of(key);
    auto* entry =
        std::ranges::find_if(set, [&](const Entry& one) { return one.check == check_of(key); });
    if (entry == set.end()) {
      *--entry = {check_of(key), 0, {}};
      ++entries_added_;
    }
    entry->count(token);
    std::rotate(set.begin(), entry, entry + 1);
  }
  grow_if_crowded();
}

Context SuffixDrafter::learn_given(const Scope& scope, Context context,
                                   std::span<const Token> tokens) {
  for (const Token token : tokens) {
    const Keys keys = keys_of(scope, context);
    count(std::span(keys).first(kLengths.size()), token);
    context = context.then(token);
  }
  return context;
}

bool SuffixDrafter::learn_output(const Scope& scope, const Context& context, Token token) {
  const Keys keys = keys_of(scope, context);
  const Candidates candidates = gather(keys);
  acceptance_.learn(candidates, token);
  count(keys, token);
  return candidates.best_token() == token;
}

}  // namespace reasoning_core::draft
