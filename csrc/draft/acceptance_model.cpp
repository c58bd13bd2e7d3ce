#include "draft/acceptance_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/numeric.h"

namespace reasoning_core::draft {
namespace {

constexpr int kMiss = Candidates::kMostCandidates;
// The weights are learned by AdaGrad. The sum of squared errors is capped, which puts a floor under
// the learning rate, so that the model never stops adapting.
constexpr float kFirstRate = 0.2F;
constexpr float kMostSquaredErrors = 400;
constexpr float kLargestWeight = 8;

}  // namespace

int Candidates::find(Token token) const {
  for (int i = 0; i < size_; ++i) {
    if (items_[i].token == token) return i;
  }
  return kMiss;
}

Token Candidates::best_token() const {
  return size_ == 0 ? -1 : std::ranges::max(items(), {}, &Candidate::probability).token;
}

bool Candidates::add(Token token, int indicator) {
  int outcome = find(token);
  if (indicator_count_ == count_of(indicators_) || (outcome == kMiss && size_ == kMostCandidates))
    return false;
  if (outcome == kMiss) items_[outcome = size_++] = {token, 0};
  indicators_[indicator_count_++] = {static_cast<std::uint16_t>(outcome),
                                     static_cast<std::uint16_t>(indicator)};
  return true;
}

void Candidates::add_miss_indicator(int indicator) {
  if (indicator_count_ < count_of(indicators_))
    indicators_[indicator_count_++] = {kMiss, static_cast<std::uint16_t>(indicator)};
}

AcceptanceModel::AcceptanceModel(const std::vector<float>& first_weights) {
  for (const float value : first_weights) weights_.push_back({value});
}

void AcceptanceModel::predict(Candidates& candidates) const {
  std::array<float, kMiss + 1> scores{};
  for (int i = 0; i < candidates.indicator_count_; ++i) {
    scores[candidates.indicators_[i].outcome] += weights_[candidates.indicators_[i].weight].value;
  }
  const auto items = std::span(candidates.items_).first(candidates.size_);
  float total = 1;
  for (int i = 0; i < count_of(items); ++i) {
    total += items[i].probability = std::exp(std::min(scores[i] - scores[kMiss], 30.0F));
  }
  for (Candidate& item : items) item.probability /= total;
  candidates.miss_probability_ = 1 / total;
}

void AcceptanceModel::learn(const Candidates& candidates, Token actual) {
  const int right = candidates.find(actual);
  for (const auto [outcome, index] :
       std::span(candidates.indicators_).first(candidates.indicator_count_)) {
    const float probability =
        outcome == kMiss ? candidates.miss_probability_ : candidates.items_[outcome].probability;
    const float error = (std::cmp_equal(outcome, right) ? 1.0F : 0.0F) - probability;
    Weight& weight = weights_[index];
    weight.squared_errors = std::min(weight.squared_errors + error * error, kMostSquaredErrors);
    weight.value += kFirstRate * error / std::sqrt(1 + weight.squared_errors);
    weight.value = std::clamp(weight.value, -kLargestWeight, kLargestWeight);
  }
}

}  // namespace reasoning_core::draft
