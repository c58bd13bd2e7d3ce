// Checks of what callers pass in. A check that fails throws kArgument, with a message for the user.
#pragma once

#include <limits>
#include <span>

#include "base/fail.h"
#include "model/spec.h"
#include "model/vocabulary.h"
#include "reasoning_core/options.h"

namespace reasoning_core {

constexpr int kAnyCount = std::numeric_limits<int>::max();
// This limits each text that the engine feeds, such as a marker or a cue, and a probe's answer.
constexpr int kMaxFedTokens = 1024;

// The comparison is written so that NaN fails.
template <class T>
void check_range(const char* name, T value, T low, T high) {
  if (value >= low && value <= high) return;
  const bool unbounded = high == static_cast<T>(kAnyCount);
  fail(ErrorCode::kArgument, name, " must be ",
       unbounded ? concat("at least ", low) : concat("from ", low, " to ", high), ", got ", value);
}

// Checks that the tokenizer has every one of the tokens. The message calls them `what`.
void check_tokens(std::span<const Token> tokens, const Vocabulary& vocabulary, const char* what);

void check_engine_options(const EngineOptions& options);
// Checks everything but the governors, some of which need the model's shape.
void check_run_options(const RunOptions& options, const Vocabulary& vocabulary);
void check_has_experts(const ModelSpec& spec);
void check_governors(std::span<const Governor> governors, const Vocabulary& vocabulary,
                     const ModelSpec& spec);
void check_loop_governor(const LoopGovernor& governor);
void check_markers(const Markers& markers);
// Returns the layer counted from the first, where the caller may have counted back from the last.
int checked_layer(int layer, const ModelSpec& spec);

}  // namespace reasoning_core
