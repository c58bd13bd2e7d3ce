#pragma once

#include <cstdint>
#include <vector>

#include "cache/radix_tree.h"
#include "schedule/step_builder.h"

namespace reasoning_core {

// Rows for a tree of tokens that may follow a path. Their KV stays out of the radix tree until
// keep() hands it over, so a wrong guess leaves nothing to undo.
//
// Every token sees its ancestors at their true positions, which is what keeps it exact. The first
// chain goes into the unused end of the path's last page if nobody else can write there. Any other
// gets a copy of the page that it branches in. Tokens may be added over several steps.
class TentativeRows {
 public:
  static constexpr int kNoRow = -1;

  // `path` is pinned, and is computed by the end of the step. Its last token is node 0.
  void begin(RadixTree& tree, Cursor path);
  // Gives the node's row, or kNoRow if that would need a slot and none is free.
  int add(StepBuilder& builder, int node, int parent, Token token);
  bool has(int node) const;
  // After the step, and before the next is built: `path` has come to end with this node's token.
  // True if its page gained the position.
  bool keep(int node, Cursor path);
  // Gives back the slots that were not kept.
  void end();

  int slots_held() const;
  int slots_wanted() const { return slots_wanted_; }

 private:
  // A page's worth of one chain.
  struct ScratchPage {
    Slot slot;
    int above;        // Another scratch, or -1 for the page above the path's last.
    int next_offset;  // At which a token may be added in place, or -1.
    bool owned;
    std::uint64_t step = 0;  // `place` is in that step's pages.
    int place = 0;
  };
  struct Node {
    int parent = -1;
    int scratch = -1;
    int position = 0;
    std::uint64_t step = 0;  // `row` is that step's.
    int row = kNoRow;
  };

  int enlist(StepBuilder& builder, int scratch);
  int new_scratch_page(StepBuilder& builder, int parent);
  void fill_from_ancestors(StepBuilder& builder, int parent, Slot slot);

  RadixTree* tree_ = nullptr;
  Page* page_ = nullptr;
  std::vector<ScratchPage> scratch_pages_;  // The first is the path's last page.
  std::vector<Node> nodes_;
  int slots_wanted_ = 0;
};

}  // namespace reasoning_core
