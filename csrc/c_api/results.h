// This header converts the engine's results to the C API's structs. A C struct only points to its
// data, so OwnedDelta and OwnedOutput each extend one with the memory that it points to.
#pragma once

#include <vector>

#include "reasoning_core/c_api.h"
#include "reasoning_core/results.h"

namespace reasoning_core::c_api {

class OwnedDelta : public rc_delta {
 public:
  explicit OwnedDelta(Delta delta);
  OwnedDelta(const OwnedDelta&) = delete;
  OwnedDelta& operator=(const OwnedDelta&) = delete;

 private:
  Delta delta_;
  std::vector<rc_token_value> top_;
};

class OwnedOutput : public rc_output {
 public:
  explicit OwnedOutput(Output output);
  OwnedOutput(const OwnedOutput&) = delete;
  OwnedOutput& operator=(const OwnedOutput&) = delete;

 private:
  Output output_;
  std::vector<rc_token_value> top_;
};

// The strings of the result point into `info`, which must outlive it.
rc_info to_c(const EngineInfo& info);
rc_stats to_c(const Stats& stats);

}  // namespace reasoning_core::c_api
