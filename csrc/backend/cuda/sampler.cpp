#include "backend/cuda/sampler.h"

#include <algorithm>
#include <numeric>

#include "backend/sampling.h"

namespace reasoning_core::cuda {
namespace {

constexpr int kPairWords = sizeof(TokenLogprob) / sizeof(Word);
// The kernel reads a logit_bias as TokenLogprobs.
static_assert(sizeof(SamplingOptions{}.logit_bias[0]) == sizeof(TokenLogprob));

}  // namespace

void Sampler::reserve(int samples, const Stream& stream) {
  scores_.reserve(std::min(samples, kSamplerBlocks), vocab_size_, stream);
  candidates_.reserve(std::min(samples, kSamplerBlocks), vocab_size_, stream);
}

// Siblings share their mask and their biases.
template <class Items>
WordRange Sampler::add_once(const Items& items, StepIo& io) {
  const auto bytes = std::as_bytes(std::span(items));
  if (bytes.empty()) return {};
  for (const auto& [known, range] : shared_lists_) {
    if (known.data() == bytes.data() && known.size() == bytes.size()) return range;
  }
  return shared_lists_.emplace_back(bytes, io.add(items)).second;
}

SampleRequest Sampler::describe(const Sample& sample, int row, StepIo& io) {
  SampleRequest request{};
  request.row = row;
  request.forced = sample.forced;
  request.top_logprobs = std::min(sample.top_logprobs, vocab_size_);
  request.all_logprobs = sample.all_logprobs ? 1 : 0;
  request.entropy = sample.entropy ? 1 : 0;
  request.processed = sample.processed && sample.forced == kNoToken ? 1 : 0;
  request.top_processed = request.processed * std::min(sample.top_processed, vocab_size_);
  request.answer = io.expect((1 + request.top_processed + request.top_logprobs) * kPairWords +
                             request.all_logprobs * vocab_size_ + request.entropy);
  if (sample.forced != kNoToken) return request;

  const SamplingOptions& options = *sample.options;
  request.noise_key = sample.noise_key;
  request.options = numbers_of(options);
  request.seen = io.add(sample.seen);
  request.bias = add_once(options.logit_bias, io);
  request.allowed = add_once(sample.allowed, io);
  return request;
}

void Sampler::add_to_upload(const StepPlan& plan, StepIo& io) {
  const std::vector<Sample>& samples = plan.step->samples;
  const auto row_of = [&](int sample) { return plan.place[samples[sample].row]; };
  order_.resize(samples.size());
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::sort(order_, {}, row_of);
  requests_.clear();
  shared_lists_.clear();
  for (const int sample : order_)
    requests_.push_back(describe(samples[sample], row_of(sample), io));
  uploaded_.clear();
  for (auto first = requests_.begin(); first != requests_.end();) {
    const int end_row = (count_of(uploaded_) + 1) * kSamplerBlocks;
    const auto end =
        std::ranges::lower_bound(first, requests_.end(), end_row, {}, &SampleRequest::row);
    uploaded_.push_back(io.add_list(std::span(first, end)));
    first = end;
  }
  add_links(plan, io);
}

void Sampler::add_links(const StepPlan& plan, StepIo& io) {
  const std::vector<Sample>& samples = plan.step->samples;
  links_.clear();
  if (std::ranges::count(samples, kNoSample, &Sample::parent) == count_of(samples)) return;
  links_.resize(samples.size());
  next_answers_ = io.expect(count_of(links_));
  for (std::size_t i = 0; i < order_.size(); ++i) {
    const int sample = order_[i];
    links_[sample] = {samples[sample].parent,
                      plan.drafts[sample].first_child,
                      plan.drafts[sample].next_sibling,
                      plan.step->rows[samples[sample].row].token,
                      requests_[i].answer,
                      next_answers_ + sample};
  }
  uploaded_links_ = io.add_list(links_);
}

void Sampler::accept_drafts(const StepIo& io, LaunchQueue& queue) const {
  if (links_.empty()) return;
  queue.add(launch_of(
      AcceptDrafts{io.list(uploaded_links_), io.to_download(), queue.cover(count_of(links_))}));
}

void Sampler::run(Rows<const float> logits, int first, const StepIo& io, LaunchQueue& queue) const {
  const ListHandle<SampleRequest> requests = uploaded_[first / kSamplerBlocks];
  queue.add(launch_of(DrawSamples{.requests = io.list(requests),
                                  .upload = io.uploaded<Word>({}),
                                  .download = io.to_download(),
                                  .logits = logits,
                                  .scores = scores_.rows(),
                                  .candidates = candidates_.rows(),
                                  .blocks = std::min(queue.cover(requests.size), kSamplerBlocks),
                                  .first_row = first,
                                  .vocab_size = vocab_size_}));
}

void Sampler::read(const StepIo& io, std::vector<SampleResult>& results) const {
  results.resize(requests_.size());
  for (std::size_t i = 0; i < requests_.size(); ++i) {
    const SampleRequest& request = requests_[i];
    const auto pairs = io.downloaded<TokenLogprob>(
        request.answer, 1 + request.top_processed + request.top_logprobs);
    SampleResult& result = results[order_[i]] = {pairs[0].token, pairs[0].logprob, {}, {}};
    if (result.token == kNoToken) continue;
    if (!links_.empty()) result.next = io.downloaded<int>(next_answers_ + order_[i], 1).front();
    const auto raw = pairs.begin() + 1 + request.top_processed;
    result.top_processed.assign(pairs.begin() + 1, raw);
    std::ranges::sort(result.top_processed, ranks_before);
    result.top_logprobs.assign(raw, pairs.end());
    std::ranges::sort(result.top_logprobs, ranks_before);
    const int all = request.all_logprobs * vocab_size_;
    const auto values =
        io.downloaded<float>(request.answer + count_of(pairs) * kPairWords, all + request.entropy);
    result.all_logprobs.assign(values.begin(), values.begin() + all);
    if (request.entropy != 0) result.entropy = values.back();
  }
}

}  // namespace reasoning_core::cuda
