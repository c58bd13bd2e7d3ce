// The engine and its handles.
//
// Every method may be called from any thread, and none waits for a step of the model unless it
// says so. Handles are cheap to copy and may outlive the engine. When the last handle into a tree
// goes, the tree closes.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "reasoning_core/error.h"
#include "reasoning_core/notifier.h"
#include "reasoning_core/options.h"
#include "reasoning_core/results.h"

namespace reasoning_core {

class EngineCore;
class TreeOwner;
struct Job;
struct NodeState;
class Run;

// An immutable stretch of tokens in a tree. Reading always works. Computing on a node that is
// pruned or closed throws kState.
class RC_PUBLIC Node {
 public:
  Output output() const;
  std::optional<Node> parent() const;
  // In the order they were asked for, pruned ones included.
  std::vector<Node> children() const;
  // Those that are sampling children of it now.
  std::vector<Run> runs() const;
  std::vector<Token> path_tokens() const;
  std::string path_text() const;
  // The answer of the last turn, over all its nodes. Only this node's stop is trimmed.
  std::string path_answer() const;
  // The same, for its thinking.
  std::string path_reasoning() const;
  bool pruned() const;
  // Whether it is a prompt, or given text that brings the model to a new turn.
  bool starts_turn() const;
  // Unique within its tree, and rising in the order that nodes were asked for. The root has 1.
  std::uint64_t id() const;

  // Computes `tokens` after this node. The run's node holds them. A `history`, as in a Prompt,
  // starts a new turn.
  Run append(std::span<const Token> tokens, int history = 0) const;
  // A new sibling with the first `count` of this node's own tokens.
  Node at(int count) const;
  // The run's values are the log-probability of each of `tokens` after this node.
  Run score(std::span<const Token> tokens) const;
  // The run's values are the log-probabilities of the next token, over the vocabulary.
  Run next_logprobs() const;
  // The run's values are the last token's hidden state: what enters `layer` or, one past the last
  // layer, the output after the final norm. -1 is that output, and so on backwards.
  Run hidden(int layer = -1) const;
  // Ends the runs below, and frees the pages that only this subtree used. Twice is harmless.
  void prune() const;
  // Hints, which change no result and do not wait. A pinned node's path is the last to leave the
  // device, until it is unpinned or offloaded. offload() sends down the pages of this branch alone.
  void pin(bool pinned = true) const;
  void prefetch() const;
  void offload() const;

  // Every node of the tree, in the order they were asked for.
  std::vector<Node> tree_nodes() const;
  // Writes all of them, atomically, with any bytes of the caller's. Runs that have not ended are
  // left out.
  void save_tree(const std::filesystem::path& path, const std::string& note = {}) const;
  // The tokens that the tree may still generate; unset is any number. The runs of one call get
  // equal shares. Runs land in time for an answer, and when none is left, starting one throws
  // kQuota.
  void set_tree_quota(std::optional<std::int64_t> tokens) const;
  std::optional<std::int64_t> tree_quota() const;
  // Cancels the whole tree's runs and leaves its pages cached. Twice is harmless.
  void close_tree() const;

 private:
  friend class Engine;
  friend class Run;
  RC_PRIVATE Node(std::shared_ptr<TreeOwner> tree, NodeState* state);

  std::shared_ptr<TreeOwner> tree_;
  NodeState* state_;
};

// Work in progress. It always ends.
class RC_PUBLIC Run {
 public:
  static constexpr std::size_t kUntilEnd = SIZE_MAX;

  // Waits until the run has ended or has more than `tokens` tokens. False on time-out.
  bool wait(std::chrono::milliseconds timeout, std::size_t tokens = kUntilEnd) const;
  // Posts `key` to `notifier`, once, when wait() with the same `tokens` would return true.
  void notify(std::shared_ptr<Notifier> notifier, std::uint64_t key,
              std::size_t tokens = kUntilEnd) const;
  // What has come since `position`, which moves on. Throws at the end of a run that failed.
  Delta read(ReadPosition& position) const;
  // That of the node which it will give.
  std::uint64_t id() const;
  // How many tokens it has so far.
  std::size_t tokens() const;
  // The output so far.
  Output output() const;
  // A node with the tokens so far, beside the one that the run will give. The run goes on.
  Node snapshot() const;
  // Closes its thinking at the next token, or as soon as it opens. Harmless after the end.
  void land() const;
  // Ends the run now and leaves its pages cached. Harmless after the end.
  void cancel() const;

  // These two wait for the end. They throw if the run failed, or if it was cut short and is of a
  // kind that has no partial result (a prompt, an append or a score).
  Node node() const;
  std::vector<float> values() const;

 private:
  friend class Engine;
  friend class Node;
  RC_PRIVATE Run(std::shared_ptr<TreeOwner> tree, std::shared_ptr<Job> job);

  std::shared_ptr<TreeOwner> tree_;
  std::shared_ptr<Job> job_;
};

// A plain request. Equal tokens, index and options give equal output.
struct Prompt {
  std::vector<Token> tokens;
  std::uint64_t index = 0;
  // The first so many tokens are a chat's messages, in which a thinking marker is only text.
  int history = 0;
};

struct LoadedTree {
  Node root;
  std::string note;
};

class RC_PUBLIC Engine {
 public:
  // Loads config.json, the safetensors and the tokenizer's vocabulary from `folder`.
  explicit Engine(const std::filesystem::path& folder, const EngineOptions& options = {});
  RC_PRIVATE explicit Engine(std::shared_ptr<EngineCore> core);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  // Cached KV is shared only between requests with an equal `cache_namespace`, and the batch and
  // the pool are shared fairly between namespaces. A namespace may end in a zero byte and a salt,
  // which divides its cache but neither its share nor its quota.
  // The run's node is the root of a new tree. `priority` is for its prompt, appends and scores.
  // `history` is as in a Prompt.
  Run open_tree(std::span<const Token> prompt, const std::string& cache_namespace = {},
                int priority = 0, int history = 0);
  // Computes a prompt for other engines. The run ends once the remote store has its full pages, or
  // cannot take them. Its one value is the number of tokens that the store has.
  Run prefill(std::span<const Token> prompt, const std::string& cache_namespace = {},
              int priority = 0);
  // Starts `count` children of each node, all or none. Child i samples with `index + i`, and a
  // node that is listed again goes on counting from there. Returns [node][child], flattened.
  std::vector<Run> expand(std::span<const Node> nodes, int count, const RunOptions& options,
                          std::uint64_t index = 0);
  // Starts every prompt, or none. Each is a tree of one branch that closes when it ends.
  std::vector<Run> generate(std::span<const Prompt> prompts, const RunOptions& options,
                            const std::string& cache_namespace = {});

  // From any model with the same vocabulary. KV is found or computed when a node is next used.
  LoadedTree load_tree(const std::filesystem::path& path);

  // As Node::set_tree_quota, for all the trees of a namespace, first come first served.
  void set_quota(const std::string& cache_namespace, std::optional<std::int64_t> tokens);
  std::optional<std::int64_t> quota(const std::string& cache_namespace) const;

  // The defaults of the model's generation_config.json, and a seed that is drawn anew.
  RunOptions default_options() const;
  // Special tokens included. Bytes that are not UTF-8 become U+FFFD.
  std::string detokenize(std::span<const Token> tokens) const;
  // What one token stands for, which may be part of a character.
  std::string token_bytes(Token token) const;
  EngineInfo info() const;
  Stats stats() const;
  Latencies latencies() const;
  // Frees the pages in memory that no node or run holds, and makes the drafters forget past runs.
  void clear_cache();
  // Closes every tree, finishes writing to the caches, stops the threads and frees the model.
  // Twice is harmless.
  void close();

 private:
  friend EngineCore& core_of(Engine& engine);

  std::shared_ptr<EngineCore> core_;
};

}  // namespace reasoning_core
