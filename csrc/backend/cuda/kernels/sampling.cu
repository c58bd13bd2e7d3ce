// These kernels sample tokens from logits, and find which draft tokens are accepted. A thread block
// serves one sample at a time, with the same algorithm and the same noise as cpu::Sampler.
#include "backend/cuda/kernels/common.h"
#include "backend/sampling.h"

namespace reasoning_core::cuda {
namespace {

constexpr int kThreads = 512;

// Returns the k-th highest of rank_at(i) for i below `count`. The ranks must be distinct. Thread t
// calls rank_at() only for i = t, t + kThreads, and so on.
template <class RankAt>
RC_DEVICE Rank kth_best(int k, int count, const RankAt& rank_at) {
  Rank floor = 0;
  int above = count;
  for (Rank bit = Rank{1} << 63; bit != 0 && above > k; bit /= 2) {
    int own = 0;
    for (int i = thread_index(); i < count; i += kThreads) own += rank_at(i) >= (floor | bit);
    const int total = reduce_block<kThreads>(own, Sum{});
    if (total < k) continue;
    floor |= bit;
    above = total;
  }
  // `worst` holds the complement of the lowest rank, so that a maximum can find that rank.
  Rank worst = 0;
  for (int i = thread_index(); i < count; i += kThreads) {
    if (rank_at(i) >= floor) worst = Max{}(worst, ~rank_at(i));
  }
  return ~reduce_block<kThreads>(worst, Max{});
}

// Scores is a view of one value for each token of the vocabulary. Every thread of the block must
// make each call that reduces over the tokens, and all of them get the same result.
class Scores {
 public:
  RC_DEVICE Scores(const float* values, int size) : values_(values), size_(size) {}

  RC_DEVICE float operator[](Token token) const { return values_[token]; }

  // Calls body(token, value) for each token in this thread's share of the vocabulary.
  template <class Body>
  RC_DEVICE void for_each(const Body& body) const {
    // Each thread keeps this many loads in flight.
    constexpr int kBatch = 4;
    constexpr int kStride = 4 * kThreads;
    for (int first = 4 * thread_index(); first < size_; first += kBatch * kStride) {
      FourFloats batch[kBatch] = {};
      RC_UNROLL for (int i = 0; i < kBatch; ++i) {
        const Token token = first + i * kStride;
        if (token < size_) batch[i] = load<FourFloats>(values_ + token);
      }
      RC_UNROLL for (int i = 0; i < 4 * kBatch; ++i) {
        const Token token = first + i / 4 * kStride + i % 4;
        if (token < size_) body(token, batch[i / 4].values[i % 4]);
      }
    }
  }

  template <class Term>
  RC_DEVICE float sum(const Term& term) const {
    float total = 0;
    for_each([&](Token /*token*/, float value) { total += term(value); });
    return reduce_block<kThreads>(total, Sum{});
  }

  RC_DEVICE Token best() const { return id_of(reduce_block<kThreads>(own_best(), Max{})); }

  // Calls body(index, token) for each token whose rank is at least `floor`, and returns the number
  // of those tokens. They get the indices from 0 up, in no fixed order.
  template <class Body>
  RC_DEVICE int gather(Rank floor, const Body& body) const {
    int* counter = reinterpret_cast<int*>(shared_memory() + reduction_bytes(kThreads));
    if (thread_index() == 0) *counter = 0;
    sync_block();
    int own = 0;
    for_each([&](Token token, float value) {
      if (rank_of(value, token) < floor) return;
      body(atomic_increment(counter), token);
      ++own;
    });
    return reduce_block<kThreads>(own, Sum{});
  }

  // Returns the rank of the k-th best token, and uses `candidates` as scratch space. Each thread
  // first finds the best token of its own share. The k-th best of those is a floor that few other
  // tokens reach, so the exact search covers only a short list.
  RC_DEVICE Rank kth(int k, int* candidates) const {
    const Rank own = own_best();
    const int threads = std::min(ceil_div(size_, 4), +kThreads);
    const Rank floor = k > threads ? 0 : kth_best(k, threads, [&](int /*i*/) { return own; });
    const int count = gather(floor, [&](int index, Token token) { candidates[index] = token; });
    return kth_best(k, count,
                    [&](int i) { return rank_of(values_[candidates[i]], candidates[i]); });
  }

 private:
  RC_DEVICE Rank own_best() const {
    Rank best = 0;
    for_each([&](Token token, float value) { best = Max{}(best, rank_of(value, token)); });
    return best;
  }

  const float* values_;
  int size_;
};

template <class Item, class Body>
RC_DEVICE void for_each_item(const DrawSamples& job, WordRange range, const Body& body) {
  const auto* items = reinterpret_cast<const Item*>(job.upload + range.first);
  const int count = range.count / static_cast<int>(sizeof(Item) / sizeof(Word));
  for (int i = thread_index(); i < count; i += kThreads) body(items[i]);
  sync_block();
}

// Returns the logits with the token mask, the penalties and the bias applied. Other samples may
// share the row of logits, so the changes go to a copy. A token that the mask bans stays at
// -infinity through the penalties and the bias.
RC_DEVICE Scores adjust(const DrawSamples& job, const SampleRequest& request, Scores logits) {
  float* scores = job.scores[block_index()];
  const Word* allowed = job.upload + request.allowed.first;
  logits.for_each([&](Token token, float logit) {
    const bool banned =
        token / 32 < request.allowed.count && (allowed[token / 32] >> token % 32 & 1) == 0;
    scores[token] = banned ? -kInfinity : logit;
  });
  sync_block();
  for_each_item<TokenCount>(job, request.seen, [&](TokenCount seen) {
    scores[seen.token] = penalised(scores[seen.token], seen.after_prompt, request.options);
  });
  for_each_item<TokenLogprob>(job, request.bias,
                              [&](TokenLogprob bias) { scores[bias.token] += bias.logprob; });
  return {scores, static_cast<int>(job.vocab_size)};
}

// Draws one of the tokens whose weight is at least `floor`, by an exponential race, which is
// equivalent to a Gumbel-max draw. Token i gets uniform noise u_i and waits for -log(1 - u_i) /
// weight_i, and the token with the shortest wait wins. The wait is at least u_i / weight_i, which
// rules out most tokens without computing a logarithm.
template <class Weigh>
RC_DEVICE Token race(const Scores& scores, const Weigh& weigh, float floor, std::uint64_t key) {
  Rank best = 0;
  float best_speed = 0;
  scores.for_each([&](Token token, float score) {
    const float weight = weigh(score);
    const float u =
        (static_cast<float>(noise_for(static_cast<Word>(token), key)) + 0.5F) * 0x1p-31F;
    if (weight < floor || weight < 0.999F * u * best_speed) return;
    const float speed = weight / -log1pf(-u);
    best = Max{}(best, rank_of(speed, token));
    best_speed = fmaxf(best_speed, speed);
  });
  return id_of(reduce_block<kThreads>(best, Max{}));
}

// Writes the likeliest tokens of the processed distribution, in which a token has `logprob(token)`.
template <class Logprob>
RC_DEVICE void rank_processed(const DrawSamples& job, const SampleRequest& request,
                              const Scores& scores, const Logprob& logprob, TokenLogprob* ranked) {
  if (request.top_processed == 0) return;
  scores.gather(scores.kth(request.top_processed, job.candidates[block_index()]),
                [&](int index, Token token) { ranked[index] = {token, logprob(token)}; });
}

// This and choose() return a token with its processed log-probability, if the request wants that.
RC_DEVICE TokenLogprob draw(const DrawSamples& job, const SampleRequest& request,
                            const Scores& scores, float peak, TokenLogprob* ranked) {
  const float sharpness = kLog2E / request.options.temperature;
  const auto weigh = [=](float score) { return fast_exp2((score - peak) * sharpness); };
  const auto weight_from = [&](float floor) {
    return scores.sum([&](float score) { return weigh(score) >= floor ? weigh(score) : 0; });
  };
  float floor = kSmallestWeight;
  if (request.options.top_k > 0 && request.options.top_k < job.vocab_size) {
    const Token last = id_of(scores.kth(request.options.top_k, job.candidates[block_index()]));
    floor = fmaxf(floor, weigh(scores[last]));
  }
  const bool has_nucleus = request.options.top_p < 1;
  const float nucleus = has_nucleus ? request.options.top_p * weight_from(floor) : 0;
  floor = fmaxf(floor, request.options.min_p);
  Token winner = race(scores, weigh, floor, request.noise_key);
  while (has_nucleus && winner >= 0 && weigh(scores[winner]) < 1) {
    const float heavier = nextafterf(weigh(scores[winner]), kInfinity);
    if (weight_from(heavier) < nucleus) break;
    winner = race(scores, weigh, heavier, request.noise_key);
  }
  if (winner < 0 || request.processed == 0) return {winner, 0};

  if (has_nucleus) floor = nucleus_floor(floor, weigh(scores[winner]), nucleus, weight_from);
  const float log_total = logf(weight_from(floor));
  const auto logprob = [&](Token token) {
    if (weigh(scores[token]) < floor) return -kInfinity;
    return (scores[token] - peak) / request.options.temperature - log_total;
  };
  rank_processed(job, request, scores, logprob, ranked);
  return {winner, logprob(winner)};
}

RC_DEVICE TokenLogprob choose(const DrawSamples& job, const SampleRequest& request, Scores scores,
                              Token best, TokenLogprob* ranked) {
  if (request.seen.count > 0 || request.bias.count > 0 || request.allowed.count > 0) {
    scores = adjust(job, request, scores);
    best = scores.best();
  }
  if (!(fabsf(scores[best]) < kInfinity)) return {kNoToken, 0};
  if (request.options.temperature >= kGreedyBelow)
    return draw(job, request, scores, scores[best], ranked);
  const auto logprob = [=](Token token) { return token == best ? 0 : -kInfinity; };
  rank_processed(job, request, scores, logprob, ranked);
  return {best, 0};
}

RC_DEVICE TokenLogprob serve(const DrawSamples& job, const SampleRequest& request,
                             TokenLogprob* ranked) {
  TokenLogprob* extras = ranked + request.top_processed;
  const auto size = static_cast<int>(job.vocab_size);
  const Scores logits(job.logits[request.row - job.first_row], size);
  const Token best = logits.best();
  const float peak = logits[best];
  const float total = logits.sum([=](float logit) { return fast_exp2((logit - peak) * kLog2E); });
  if (!(total < kInfinity)) return {kNoToken, 0};
  const float log_total = logf(total);
  const auto logprob = [=](float logit) { return logit - peak - log_total; };

  if (request.top_logprobs > 0) {
    logits.gather(logits.kth(request.top_logprobs, job.candidates[block_index()]),
                  [&](int index, Token token) { extras[index] = {token, logprob(logits[token])}; });
  }
  auto* values = reinterpret_cast<float*>(extras + request.top_logprobs);
  if (request.all_logprobs != 0) {
    logits.for_each([&](Token token, float logit) { values[token] = logprob(logit); });
    values += size;
  }
  if (request.entropy != 0) {
    const float gaps = logits.sum([=](float logit) {
      return fast_exp2((logit - peak) * kLog2E) * fminf(peak - logit, kWidestGap);
    });
    if (thread_index() == 0) *values = log_total + gaps / total;
  }
  if (request.forced != kNoToken) return {request.forced, logprob(logits[request.forced])};
  const TokenLogprob drawn = choose(job, request, logits, best, ranked);
  if (drawn.token == kNoToken || request.processed != 0) return drawn;
  return {drawn.token, logprob(logits[drawn.token])};
}

__global__ void __launch_bounds__(kThreads, 1) sampling_kernel(const DrawSamples job) {
  follow_earlier_kernels();
  for (int i = block_index(); i < job.requests.size(); i += job.blocks) {
    const SampleRequest& request = job.requests[i];
    auto* answer = reinterpret_cast<TokenLogprob*>(job.download + request.answer);
    const TokenLogprob drawn = serve(job, request, answer + 1);
    if (thread_index() == 0) *answer = drawn;
  }
}

constexpr int kWalkThreads = 128;

__global__ void __launch_bounds__(kWalkThreads) accept_drafts_kernel(const AcceptDrafts job) {
  follow_earlier_kernels();
  int sample = block_index() * kWalkThreads + thread_index();
  if (sample >= job.links.size() || job.links[sample].parent != kNoSample) return;
  while (sample != kNoSample) {
    const auto drawn = static_cast<Token>(job.download[job.links[sample].answer]);
    int draft = job.links[sample].first_child;
    while (draft != kNoSample && job.links[draft].guess != drawn) {
      draft = job.links[draft].next_sibling;
    }
    job.download[job.links[sample].next] = draft;
    sample = draft;
  }
}

}  // namespace

Launch launch_of(const AcceptDrafts& job) {
  return {handle_of(accept_drafts_kernel),
          ceil_div(static_cast<int>(job.sample_count), +kWalkThreads), kWalkThreads, 0, job};
}

Launch launch_of(const DrawSamples& job) {
  return {handle_of(sampling_kernel), job.blocks, kThreads,
          reduction_bytes(kThreads) + static_cast<int>(sizeof(int)), job};
}

}  // namespace reasoning_core::cuda
