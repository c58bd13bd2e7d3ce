#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/step.h"

namespace reasoning_core {

// The plan says how a step's rows go through the recurrent layers. It is made once a step and run
// for every layer. backend/recurrent_layout.h has the arithmetic.
class RecurrencePlan {
 public:
  static constexpr int kNone = -1;

  // A chunk is the first `length` positions of a page that has rows, or that has to be folded.
  struct Chunk {
    // This has the row of the StepPlan at each offset, or kNone where there is only a record.
    int rows[kPageTokens];
    // This has a bit for each of those rows that is the page's own, and not mirrored to it.
    std::uint32_t own_rows;
    int length;
    // The records have this many positions before the step, and the rest are written.
    int recorded;
    // The slots of the records, of the state before the page, and of the state to be written after
    // it start at these entries of Step::part_slots. Each may be kNoPart.
    int records, state_before, state_after;
    // If the state before the page is not stored, it comes from folding this chunk. A path's first
    // page has neither, and starts from zeros.
    int previous;
  };

  // A chain leads from a stored state through some chunks, which are entries of `links`. Chains
  // depend on no other, so those that start alike repeat their first chunks. Only one of them
  // writes a chunk's results: this one does so from the entry `first_written` on.
  struct Chain {
    int first, first_written, end;
  };

  // `place` has the StepPlan's index for each of the step's rows.
  void build(const Step& step, std::span<const int> place);

  std::vector<Chunk> chunks;
  std::vector<int> links;
  std::vector<Chain> chains;

 private:
  // Returns the index of the page's chunk, which is made if necessary.
  int chunk_of(const Step& step, int page);
  void add_chain(int last_chunk);

  std::vector<int> by_page_;
  // This says for each chunk whether another continues it, or else whether a chain writes it.
  std::vector<char> is_continued_, is_written_;
};

}  // namespace reasoning_core
