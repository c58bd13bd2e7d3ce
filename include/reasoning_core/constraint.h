#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "reasoning_core/export.h"
#include "reasoning_core/token.h"

namespace reasoning_core {

// Holds an answer to a language, such as a JSON schema's. The thinking before it is free.
//
// The engine calls these on threads of its own, without its lock, and they must not call it. A run
// sits out the steps for which its mask is not ready. An exception ends the one run, with
// kArgument.
class RC_PUBLIC Constraint {
 public:
  virtual ~Constraint() = default;

  // Each run works on a copy. It may be called from several threads at once.
  virtual std::unique_ptr<Constraint> clone() const = 0;
  // Sets bit `token % 32` of word `token / 32` for each token that may come next. An
  // end-of-sequence token is among them once the answer may end. `mask` starts as zeros.
  virtual void allowed(std::span<std::uint32_t> mask) = 0;
  // Throws if the token was not allowed.
  virtual void accept(Token token) = 0;
};

}  // namespace reasoning_core
