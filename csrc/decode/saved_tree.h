// This header writes and reads the files of Node::save_tree() and Engine::load_tree(). A file holds
// tokens and no KV, and its text is decoded again on loading, so it opens on any backend.
//
// The layout below is format 4. Numbers are little-endian, and a list is a u32 count followed by
// its items. Format 3 lacks the fields in angle brackets, format 2 also those in braces, and format
// 1 also those in square brackets.
//
//   "rctree\n\0", u32 format, SHA-256 of the vocabulary, i32 priority, namespace, note,
//   [i64 quota or -1], {u64 last id}, u32 nodes
//   each node, after its parent:
//     {u64 id}, i32 parent or -1, u8 pruned, list of tokens, i32 cached tokens, u8 sampled
//     if not sampled: {i32 history}
//     if sampled:
//       u64 seed, list of f32 log-probabilities, list of lists of (token, f32),
//       i8 finish reason or -1, u8 follows a stop, u8 has stops; and if so:
//         list of stop strings, u8 scope, i32 min_tokens, list of stop tokens,
//         {the step's end, i32 its min_tokens}
//       [list of f32 entropies, list of f32 confidences, i8 governor or -1, u8 has markers; if so:
//         open, close, list of the closer's tokens, u8 starts in thinking
//       u32 interventions, each: i32 at, u8 kind, u8 thinking end, i8 governor or -1,
//         list of tokens, u64 answer, i32 probe tokens, {i32 wrap-up tokens, i32 earlier tokens}]
//       <list of i32 weight versions, i32 layers, i32 choices, list of i16 routed experts>
//   XXH64 of all the bytes above
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "decode/trace.h"

namespace reasoning_core {

// A SavedTree is the contents of such a file in memory.
struct SavedTree {
  struct Node {
    std::uint64_t id;
    // This is the parent's index in `nodes`, or -1 for a root.
    int parent;
    bool pruned;
    std::shared_ptr<const Trace> trace;
  };

  std::string note;
  std::string cache_namespace{};
  int priority = 0;
  std::optional<std::int64_t> quota{};
  // This is the highest id that the tree has used, which may belong to a run that was not saved.
  std::uint64_t last_id = 0;
  // The first node is the root, and every node comes after its parent.
  std::vector<Node> nodes{};
};

// Writes the file atomically, so that a crash leaves either the whole old file or the whole new
// one.
void write_saved_tree(const std::filesystem::path& path, const SavedTree& tree,
                      const Vocabulary& vocabulary);
// Throws kStorage if the file cannot be read, is damaged, or was saved with another vocabulary.
SavedTree read_saved_tree(const std::filesystem::path& path, const Vocabulary& vocabulary);

}  // namespace reasoning_core
