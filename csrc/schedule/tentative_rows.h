#pragma once

#include <cstdint>
#include <vector>

#include "cache/radix_tree.h"
#include "schedule/step_builder.h"

namespace reasoning_core {

// Adds rows to a step for a tree of drafts, which are tokens that may follow a path. Their KV stays
// out of the radix tree until keep() hands it over, so a rejected draft leaves nothing to undo. The
// engine uses this class to verify drafts, and a DraftModel uses it to extend them.
//
// Every token attends to its ancestors at their true positions, which keeps the result exact. So
// each chain of drafts needs pages of its own. The first chain uses the empty end of the path's
// last page, if no other run can write there. Any other chain gets a scratch page: a borrowed slot
// with a copy of the page in which the chain diverges. Tokens may be added over several steps.
//
// In a model with parts, a scratch page has a recent part too. If the model has a recurrent state,
// drafts stop at the page's end, since each chain beyond it would need a state of its own.
//
// The caller numbers the nodes of the tree.
class TentativeRows {
 public:
  static constexpr int kNoRow = -1;

  // Starts a tree whose node 0 is the last token of `path`. The path must be pinned, and must be
  // computed by the end of the current step.
  void begin(RadixTree& tree, Cursor path);
  // Adds a row for a child of `parent`, which must be present. Returns the row, or kNoRow if the
  // node needs a scratch page and cannot have one.
  int add(StepBuilder& builder, int node, int parent, Token token);
  // Returns whether the node is present, which means that begin() or add() has placed it.
  bool has(int node) const;
  // Hands an accepted node's KV to the radix tree. `path` must have been advanced so that it ends
  // with the node's token. Call it after the step has run, and before the next is built. Returns
  // true if the path's last page gained the position.
  bool keep(int node, Cursor path);
  // Frees the slots of the scratch pages that were not kept.
  void end();

  // Counts the slots that the scratch pages have borrowed from the pool.
  int slots_held() const;
  // Counts the slots that add() has asked for since the last end(), whether or not it got them.
  int slots_wanted() const { return slots_wanted_; }

 private:
  // The KV of one chain within one page's span of positions.
  struct ScratchPage {
    Slot slot;
    // This is the index of the scratch page with the preceding positions, or -1 if those are in the
    // parent of the path's last page.
    int previous;
    // A token can be appended in place only at this offset. It is -1 if none can be.
    int next_offset;
    // This is true if end() has to free the slot.
    bool owned;
    // These are the slots of the recent part, which end() has to free if `owns_recent` is true.
    std::vector<Slot> recent{};
    bool owns_recent = false;
    // `index_in_step` is an index into Step::pages, and is valid only in the step with this number.
    std::uint64_t step = 0;
    int index_in_step = 0;
  };
  struct Node {
    int parent = -1;
    // This is the index of the scratch page with the node's KV, or -1 if the node is not present.
    int scratch_index = -1;
    int position = 0;
    // `row` is valid only in the step with this number.
    std::uint64_t step = 0;
    int row = kNoRow;
  };

  // Adds the scratch page to Step::pages, unless it is there already, and returns its index there.
  int list_page(StepBuilder& builder, int scratch_index);
  // Makes a scratch page for a child of the node `parent`. Returns its index, or -1 if no slot is
  // free.
  int new_scratch_page(StepBuilder& builder, int parent);
  // Calls `mirror` with each row of this step that is an ancestor of a child of `parent` within
  // its page, and returns how many earlier positions have to be copied.
  template <class WriterOf, class MirrorRow>
  int mirror_ancestors(const StepBuilder& builder, int parent, const WriterOf& writer_of,
                       const MirrorRow& mirror) const;
  void fill_from_ancestors(StepBuilder& builder, int parent, int scratch_index);
  void keep_recent(ScratchPage& scratch_page, Page* page, int positions);

  RadixTree* tree_ = nullptr;
  Page* page_ = nullptr;
  // The first entry stands for the path's last page, and does not own its slot.
  std::vector<ScratchPage> scratch_pages_;
  std::vector<Node> nodes_;
  int slots_wanted_ = 0;
};

}  // namespace reasoning_core
