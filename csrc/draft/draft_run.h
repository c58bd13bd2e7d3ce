#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cache/page.h"
#include "draft/draft_tree.h"
#include "schedule/tentative_rows.h"

namespace reasoning_core::draft {

// Records how far the drafters have read a path. Each node of a user's tree keeps one, so that a
// run which forks from the node does not have to read the path again.
struct DraftCursor {
  // The drafters have read this many tokens of the path.
  int length = 0;
  // If there is a draft model, this cursor is held in that model's cache. Its path has the tokens
  // from the position `first` up to `length`.
  Cursor in_cache;
  int first = 0;
  // If that model has parts, a run's own cursor has an anchor, where the model's last rows were.
  Page* anchor = nullptr;
};

// The drafters' view of a run that samples. The engine creates it at the run's first token, and
// shares it with the Speculator, which may still have it after the run has ended.
struct DraftRun {
  Scope scope;
  std::shared_ptr<const SamplingOptions> options;
  std::uint64_t noise_seed = 0;
  // The run's path is never computed beyond this length, so no draft goes further.
  int longest = 0;
  // This was the path's length before the run's first token.
  int first_length = 0;
  bool ended = false;

  // This group of fields is updated with each token that the run takes. `path` is in the target's
  // cache, and the engine's run holds it.
  Cursor path;
  // This is Trace::path_hash, from which the sampling noise is derived. It is not
  // RadixTree::path_hash().
  std::uint64_t path_hash = 0;
  // The user's tree that the run belongs to has generated this many tokens in all.
  std::int64_t tree_tokens = 0;
  Context context;
  DraftCursor draft_cursor;

  // This is true if the draft model caught up with the path in the run's last round of drafting.
  bool model_caught_up = false;

  // The remaining fields last for one step.
  DraftTree tree;
  // The tokens accepted in this step lead to this node of `tree`. It is kNoNode once they have left
  // the tree.
  int reached = DraftTree::kNoNode;
  // These are the rows that the draft model, and not the target, computed for the nodes of `tree`.
  TentativeRows model_rows;
};

using DraftRuns = std::vector<std::shared_ptr<DraftRun>>;

}  // namespace reasoning_core::draft
