// The drafters use these classes to estimate the probability that the target model accepts each
// candidate for the next token.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "reasoning_core/options.h"

namespace reasoning_core::draft {

// A token, and the estimated probability that the target model produces it next.
struct Candidate {
  Token token;
  float probability;
};

// The candidates for the token at one position, with the evidence for each. A piece of evidence is
// an indicator: a binary input of an AcceptanceModel, which is named by the index of its weight.
// One further outcome is a miss, which means that the token is none of the candidates.
class Candidates {
 public:
  static constexpr int kMostCandidates = 24;

  // Adds an indicator for the token, and makes the token a candidate if it is not one yet. Returns
  // false, and adds nothing, if there is no room.
  bool add(Token token, int indicator);
  // Adds an indicator for a miss, if there is room.
  void add_miss_indicator(int indicator);
  // The probabilities are 0 until AcceptanceModel::predict() sets them.
  std::span<const Candidate> items() const { return std::span(items_).first(size_); }
  // Returns the token's index in items(), or kMostCandidates if the token is not a candidate.
  int find(Token token) const;
  // Returns the most probable candidate, or -1 if there are no candidates.
  Token best_token() const;

 private:
  friend class AcceptanceModel;
  struct Indicator {
    // This is an index into items_, or kMostCandidates for a miss.
    std::uint16_t outcome;
    // This is an index into the AcceptanceModel's weights.
    std::uint16_t weight;
  };

  int size_ = 0;
  int indicator_count_ = 0;
  float miss_probability_ = 1;
  std::array<Candidate, kMostCandidates> items_;
  std::array<Indicator, 128> indicators_;
};

// A multinomial logistic model that turns indicators into probabilities. Each outcome's score is
// the sum of its indicators' weights. The weights are learned online from the tokens that the
// target really produces, so the probabilities stay calibrated for the model, the text and the
// temperature in use.
class AcceptanceModel {
 public:
  // `first_weights` has the initial weight of each indicator.
  explicit AcceptanceModel(const std::vector<float>& first_weights);

  // Sets the probability of each candidate, and of a miss.
  void predict(Candidates& candidates) const;
  // Takes one gradient step, given the token that the target produced. `candidates` must have been
  // through predict().
  void learn(const Candidates& candidates, Token actual);

 private:
  struct Weight {
    float value;
    float squared_errors = 0;
  };
  std::vector<Weight> weights_;
};

}  // namespace reasoning_core::draft
