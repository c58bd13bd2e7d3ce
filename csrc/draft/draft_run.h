#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cache/page.h"
#include "draft/draft_tree.h"
#include "schedule/tentative_rows.h"

namespace reasoning_core::draft {

// How far the drafters have followed a path. Nodes keep theirs, so a fork starts where it left off.
struct DraftCursor {
  int length = 0;
  // Held in the draft model's cache, if there is one: the path's tokens from `first` to `length`.
  Cursor in_cache;
  int first = 0;
};

// A run that samples, as the drafters see it.
struct DraftRun {
  Scope scope;
  std::shared_ptr<const SamplingOptions> options;
  std::uint64_t noise_seed = 0;
  int longest = 0;  // Its path is never computed beyond this length.
  int first_length = 0;
  bool ended = false;

  // As of its last token. The run holds `path`.
  Cursor path;
  std::uint64_t path_hash = 0;   // Trace's.
  std::int64_t tree_tokens = 0;  // That its whole tree has generated.
  Context context;
  DraftCursor draft_cursor;

  bool model_is_level = false;  // The draft model caught up with it in its last round.

  // For one step.
  DraftTree tree;
  int reached = DraftTree::kNoNode;  // The node that the accepted tokens have come to.
  TentativeRows model_rows;          // The draft model's.
};

using DraftRuns = std::vector<std::shared_ptr<DraftRun>>;

}  // namespace reasoning_core::draft
