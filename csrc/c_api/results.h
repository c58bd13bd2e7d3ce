// This header converts the engine's results to the C API's structs. A C struct only points to its
// data, so OwnedDelta and OwnedOutput each extend one with the memory that it points to.
#pragma once

#include <mutex>
#include <set>
#include <string>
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

// Keeps each distinct text at one address, for as long as it lives. Any thread may use it.
class KeptTexts {
 public:
  const char* keep(const std::string& text) {
    const std::scoped_lock held(mutex_);
    return texts_.insert(text).first->c_str();
  }

 private:
  std::mutex mutex_;
  std::set<std::string> texts_;
};

rc_info to_c(const EngineInfo& info, KeptTexts& texts);
rc_stats to_c(const Stats& stats);

}  // namespace reasoning_core::c_api
