// Operations on the RoutedExperts of consecutive positions.
#pragma once

#include <algorithm>
#include <cstddef>

#include "reasoning_core/results.h"

namespace reasoning_core {

inline void append(RoutedExperts& routed, const RoutedExperts& more) {
  if (more.ids.empty()) return;
  routed.layers = more.layers;
  routed.choices = more.choices;
  routed.ids.insert(routed.ids.end(), more.ids.begin(), more.ids.end());
}

inline RoutedExperts first_positions(RoutedExperts routed, std::size_t positions) {
  routed.ids.resize(std::min(routed.ids.size(), positions * routed.layers * routed.choices));
  return routed;
}

}  // namespace reasoning_core
