#pragma once
#include <map>
#include <string>
namespace reasoning_core::cuda {
inline std::map<std::string, int> tunings;
inline int tune(const char* name, int usual) {
  if (tunings.empty()) return usual;
  const auto found = tunings.find(name);
  return found == tunings.end() || found->second < 0 ? usual : found->second;
}
}  // namespace reasoning_core::cuda
