// What callers may pass. Each check throws kArgument.
#pragma once

#include <limits>
#include <span>

#include "base/fail.h"
#include "model/spec.h"
#include "model/vocabulary.h"
#include "reasoning_core/options.h"

namespace reasoning_core {

constexpr int kAnyCount = std::numeric_limits<int>::max();
constexpr int kMaxFedTokens = 1024;  // In a marker, a cue or the like, and in a probe.

// Written so that NaN fails.
template <class T>
void check_range(const char* name, T value, T low, T high) {
  if (value >= low && value <= high) return;
  const bool unbounded = high == static_cast<T>(kAnyCount);
  fail(ErrorCode::kArgument, name, " must be ",
       unbounded ? concat("at least ", low) : concat("from ", low, " to ", high), ", got ", value);
}

// Throws kArgument, naming `what`, unless the tokenizer has every one of them.
void check_tokens(std::span<const Token> tokens, const Vocabulary& vocabulary, const char* what);

void check_engine_options(const EngineOptions& options);
// All but the governors, some of which need the model's shape.
void check_run_options(const RunOptions& options, const Vocabulary& vocabulary);
void check_governors(std::span<const Governor> governors, const Vocabulary& vocabulary,
                     const ModelSpec& spec);
void check_loop_governor(const LoopGovernor& governor);
void check_markers(const Markers& markers);
// Gives it counted from the first.
int checked_layer(int layer, const ModelSpec& spec);

}  // namespace reasoning_core
