#pragma once

#include <stdexcept>
#include <string>

#include "reasoning_core/export.h"

namespace reasoning_core {

// An ErrorCode tells the caller what kind of failure an Error reports.
enum class ErrorCode {
  // The call's arguments were invalid. The call changed nothing.
  kArgument,
  // A model folder, or a file that the model needs, is missing.
  kNotFound,
  // The checkpoint is damaged, or of a kind that is not supported.
  kModel,
  // The request can never fit the context or the memory. The call changed nothing.
  kCapacity,
  // The node is pruned, the tree or the engine is closed, or the process has forked.
  kState,
  // The queue is full, or the disk cache is in use. The call changed nothing, and can be retried
  // later.
  kBusy,
  // The quota of the tree or the namespace has no tokens left. The call changed nothing.
  kQuota,
  // A disk cache or a saved tree cannot be read or written.
  kStorage,
  // The GPU that was asked for is missing, is unsuitable or computes wrong results.
  kDevice,
  // A forward pass failed, and the runs in it have ended. Unless a GPU faulted, the engine still
  // works.
  kInternal,
};

// Error is the only exception type that the library throws, besides std::bad_alloc.
class RC_PUBLIC Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ErrorCode code() const { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace reasoning_core
