#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "reasoning_core/export.h"
#include "reasoning_core/token.h"

namespace reasoning_core {

// A Constraint is the interface for constrained decoding. It restricts a run's answer to a formal
// language, such as the documents that match a JSON schema. The thinking before the answer is not
// restricted. Callers pass an implementation in RunOptions::constraint.
//
// The engine calls these methods on its own threads, without holding its lock, and they must not
// call back into the engine. A run is left out of each forward pass for which its token mask is not
// ready. An exception from a method ends only that run, with kArgument.
class RC_PUBLIC Constraint {
 public:
  virtual ~Constraint() = default;

  // Returns a copy in the same state. Each run works on its own copy. Several threads may call
  // clone() on one object at once.
  virtual std::unique_ptr<Constraint> clone() const = 0;
  // Sets bit `token % 32` of word `token / 32` of `mask` for each token that may come next. Once
  // the answer may end, that must include an end-of-sequence token. `mask` is all zeros on entry.
  virtual void allowed(std::span<std::uint32_t> mask) = 0;
  // Advances the state past `token`. Throws if the token was not allowed.
  virtual void accept(Token token) = 0;
};

}  // namespace reasoning_core
