#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "reasoning_core/options.h"

namespace reasoning_core::draft {

struct Guess {
  Token token;
  float chance;
};

// Candidates for one token, and the clues for each. A clue is a number that names a weight.
class Candidates {
 public:
  static constexpr int kMostGuesses = 24;

  // False if there is no room.
  bool add(Token token, int clue);
  // A clue that the token is none of them.
  void add_doubt(int clue);
  // Their chances are set by AcceptanceModel::rate().
  std::span<const Guess> guesses() const { return std::span(guesses_).first(guess_count_); }
  // kMostGuesses if it is not among them.
  int find(Token token) const;
  // -1 if there is none.
  Token best_token() const;

 private:
  friend class AcceptanceModel;
  struct Clue {
    std::uint16_t guess;
    std::uint16_t weight;
  };

  int guess_count_ = 0;
  int clue_count_ = 0;
  float doubt_ = 1;  // The chance that is left.
  std::array<Guess, kMostGuesses> guesses_;
  std::array<Clue, 128> clues_;
};

// Turns clues into chances, and learns from what came: a multinomial logistic model. So chances
// stay true to the model, the text and the temperature at hand.
class AcceptanceModel {
 public:
  explicit AcceptanceModel(const std::vector<float>& first_weights);

  void rate(Candidates& candidates) const;
  // `candidates` has been rated.
  void learn(const Candidates& candidates, Token actual);

 private:
  struct Weight {
    float value;
    float squared_errors = 0;
  };
  std::vector<Weight> weights_;
};

}  // namespace reasoning_core::draft
