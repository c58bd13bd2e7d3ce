#pragma once

#include <stdexcept>
#include <string>

#include "reasoning_core/export.h"

namespace reasoning_core {

enum class ErrorCode {
  kArgument,  // The call was wrong. Nothing changed.
  kNotFound,  // A model folder, or a file that it needs, is missing.
  kModel,     // The checkpoint is damaged, or of a kind that is not supported.
  kCapacity,  // The request can never fit the context or the memory. Nothing changed.
  kState,     // The node is pruned, the tree or engine is closed, or the process has forked.
  kBusy,      // The queue is full, or the disk cache is in use. Nothing changed; try again later.
  kQuota,     // The tree or the namespace has no tokens left. Nothing changed.
  kStorage,   // A disk cache or a saved tree cannot be read or written.
  kDevice,    // The GPU that was asked for is missing, unsuitable or gives wrong results.
  kInternal,  // A step failed, and its runs have ended. Unless a GPU faulted, the engine still
              // works.
};

// The library's one exception type, besides std::bad_alloc.
class RC_PUBLIC Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ErrorCode code() const { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace reasoning_core
