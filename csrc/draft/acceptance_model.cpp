#include "draft/acceptance_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/numeric.h"

namespace reasoning_core::draft {
namespace {

constexpr int kDoubt = Candidates::kMostGuesses;
// AdaGrad, with a floor under its rate so that it never stops adapting.
constexpr float kFirstRate = 0.2F;
constexpr float kMostSquaredErrors = 400;
constexpr float kLargestWeight = 8;

}  // namespace

int Candidates::find(Token token) const {
  for (int i = 0; i < guess_count_; ++i) {
    if (guesses_[i].token == token) return i;
  }
  return kDoubt;
}

Token Candidates::best_token() const {
  return guess_count_ == 0 ? -1 : std::ranges::max(guesses(), {}, &Guess::chance).token;
}

bool Candidates::add(Token token, int clue) {
  int guess = find(token);
  if (clue_count_ == count_of(clues_) || (guess == kDoubt && guess_count_ == kMostGuesses))
    return false;
  if (guess == kDoubt) guesses_[guess = guess_count_++] = {token, 0};
  clues_[clue_count_++] = {static_cast<std::uint16_t>(guess), static_cast<std::uint16_t>(clue)};
  return true;
}

void Candidates::add_doubt(int clue) {
  if (clue_count_ < count_of(clues_))
    clues_[clue_count_++] = {kDoubt, static_cast<std::uint16_t>(clue)};
}

AcceptanceModel::AcceptanceModel(const std::vector<float>& first_weights) {
  for (const float value : first_weights) weights_.push_back({value});
}

void AcceptanceModel::rate(Candidates& candidates) const {
  std::array<float, kDoubt + 1> scores{};
  for (int i = 0; i < candidates.clue_count_; ++i) {
    scores[candidates.clues_[i].guess] += weights_[candidates.clues_[i].weight].value;
  }
  const auto guesses = std::span(candidates.guesses_).first(candidates.guess_count_);
  float total = 1;
  for (int i = 0; i < count_of(guesses); ++i) {
    total += guesses[i].chance = std::exp(std::min(scores[i] - scores[kDoubt], 30.0F));
  }
  for (Guess& guess : guesses) guess.chance /= total;
  candidates.doubt_ = 1 / total;
}

void AcceptanceModel::learn(const Candidates& candidates, Token actual) {
  const int right = candidates.find(actual);
  for (const auto [guess, index] : std::span(candidates.clues_).first(candidates.clue_count_)) {
    const float chance = guess == kDoubt ? candidates.doubt_ : candidates.guesses_[guess].chance;
    const float error = (std::cmp_equal(guess, right) ? 1.0F : 0.0F) - chance;
    Weight& weight = weights_[index];
    weight.squared_errors = std::min(weight.squared_errors + error * error, kMostSquaredErrors);
    weight.value += kFirstRate * error / std::sqrt(1 + weight.squared_errors);
    weight.value = std::clamp(weight.value, -kLargestWeight, kLargestWeight);
  }
}

}  // namespace reasoning_core::draft
