// The C++ API's main header. An Engine loads a model and keeps trees of token sequences that share
// their KV cache. A Node is a handle to a finished part of a tree, and a Run is a handle to work in
// progress.
//
// A node's "path" is all the tokens from the root of its tree to the node's end. A "step" is one
// forward pass of the model. A "page" is the unit of the KV cache, and covers 32 token positions.
//
// Every method may be called from any thread, and none waits for a step unless its comment says so.
// Handles are cheap to copy and may outlive the engine. A tree closes when the last handle to any
// of its nodes or runs is destroyed.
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
struct RunState;
struct NodeState;
class Run;

// A Node is an immutable sequence of tokens in a tree, which continues its parent's path. A node
// can always be read. Starting work on a node that is pruned, or whose tree is closed, throws
// kState.
class RC_PUBLIC Node {
 public:
  // Returns this node's own tokens and text, without those of its ancestors.
  Output output() const;
  // Returns the parent, or nothing for a root.
  std::optional<Node> parent() const;
  // Returns the children in the order in which they were requested, including pruned ones.
  std::vector<Node> children() const;
  // Returns the runs that are currently sampling children of this node.
  std::vector<Run> runs() const;
  std::vector<Token> path_tokens() const;
  // Returns the raw text of the whole path, with its thinking markers, special tokens and stops.
  std::string path_text() const;
  // Returns the answer of the path's last turn, joined over all the nodes of that turn. A stop
  // string is trimmed only if it ended this node. Those that ended its ancestors stay in the text.
  std::string path_answer() const;
  // Returns the thinking of the path's last turn, joined and trimmed as in path_answer().
  std::string path_reasoning() const;
  // Returns the Markup of the path's last turn, joined and trimmed as in path_answer(). With
  // `keeps_stop`, nothing is trimmed, so that the result is what a child's Markup continues.
  Markup path_markup(bool keeps_stop = false) const;
  bool pruned() const;
  // Returns whether this node is a prompt, or appended text that brings the model to a new turn.
  bool starts_turn() const;
  // Returns an id that is unique within the tree. Ids rise in the order in which nodes were
  // requested, and the root's id is 1.
  std::uint64_t id() const;

  // Starts a prefill of `tokens` after this node. The run's node() is a new child that holds them.
  // `history` has the same meaning as Prompt::history, and starts a new turn if it is above 0.
  Run append(std::span<const Token> tokens, int history = 0) const;
  // Returns a new sibling that has the first `count` of this node's own tokens.
  Node at(int count) const;
  // Starts a run whose values() are the log-probability of each of `tokens`, as a continuation of
  // this node's path.
  Run score(std::span<const Token> tokens) const;
  // Starts a run whose values() are the log-probabilities of the next token, over the whole
  // vocabulary.
  Run next_logprobs() const;
  // Starts a run whose values() are the hidden state of the path's last token at the input of
  // `layer`. One past the last layer selects the output of the final norm. Negative numbers count
  // from the end, so -1 also selects that output.
  Run hidden(int layer = -1) const;
  // Starts a run whose values() are the RoutedExperts::ids of the position before each of this
  // node's own tokens, under the current weights. A root's first token has no such position.
  Run routed_experts() const;
  // Ends every run in this node's subtree, and frees the pages that only the subtree used. Calling
  // it again is harmless.
  void prune() const;
  // pin(), prefetch() and offload() are hints to the cache. They change no result and do not wait.
  //
  // pin() makes this node's path the last to be evicted from the device, until the node is unpinned
  // or offloaded.
  void pin(bool pinned = true) const;
  // Starts to bring the pages of this node's path back from slower tiers.
  void prefetch() const;
  // Starts to move the pages that only this branch uses to a slower tier.
  void offload() const;

  // Returns every node of the tree, in the order in which they were requested.
  std::vector<Node> tree_nodes() const;
  // Writes the whole tree to a file, atomically. `note` may hold any bytes, and Engine::load_tree()
  // returns it. Runs that have not ended are left out.
  void save_tree(const std::filesystem::path& path, const std::string& note = {}) const;
  // Sets how many more tokens the tree may generate, or removes the limit if `tokens` is unset. The
  // runs that one call starts get equal shares of what is left. Runs close their thinking in time
  // to leave tokens for an answer. Once the quota is spent, starting a run that samples throws
  // kQuota.
  void set_tree_quota(std::optional<std::int64_t> tokens) const;
  // Returns what is left of the tree's quota, or nothing if it has no limit.
  std::optional<std::int64_t> tree_quota() const;
  // Cancels all the runs of the tree, and leaves its pages cached. Calling it again is harmless.
  void close_tree() const;

 private:
  friend class Engine;
  friend class Run;
  RC_PRIVATE Node(std::shared_ptr<TreeOwner> tree, NodeState* state);

  std::shared_ptr<TreeOwner> tree_;
  NodeState* state_;
};

// A Run is one piece of work in progress, such as sampling, a prefill or a score. Every run ends.
class RC_PUBLIC Run {
 public:
  static constexpr std::size_t kUntilEnd = SIZE_MAX;

  // Waits until the run has ended or has more than `tokens` tokens. Returns false on a time-out.
  bool wait(std::chrono::milliseconds timeout, std::size_t tokens = kUntilEnd) const;
  // Posts `key` to `notifier`, once, when wait() with the same `tokens` would return true.
  void notify(std::shared_ptr<Notifier> notifier, std::uint64_t key,
              std::size_t tokens = kUntilEnd) const;
  // Returns the output that the run has produced since `position`, and advances `position`. If the
  // run has failed, this throws its error once all its tokens have been read.
  Delta read(ReadPosition& position) const;
  // Returns the id that the run's node will have.
  std::uint64_t id() const;
  // Returns the number of tokens that the run has so far.
  std::size_t tokens() const;
  // Returns the run's output so far.
  Output output() const;
  // Returns a node with the tokens sampled so far, as a sibling of the node that the run will end
  // with. The run continues.
  Node snapshot() const;
  // Closes the run's thinking at the next token, or as soon as thinking opens, so that an answer
  // follows. It is harmless to call this after the run has ended.
  void land() const;
  // Ends the run now and leaves its pages cached. It is harmless to call this after the run has
  // ended.
  void cancel() const;

  // node() and values() wait for the run to end, and return its result. They throw if the run
  // failed. They also throw if the run was cancelled or pruned and is of a kind that has no partial
  // result (a prompt, an append or a score).
  Node node() const;
  std::vector<float> values() const;
  // Waits for a run of Engine::prefill() to end, and returns how many of the prompt's tokens the
  // remote store has. Throws kArgument for any other run.
  int published_tokens() const;

 private:
  friend class Engine;
  friend class Node;
  RC_PRIVATE Run(std::shared_ptr<TreeOwner> tree, std::shared_ptr<RunState> run);

  std::shared_ptr<TreeOwner> tree_;
  std::shared_ptr<RunState> run_;
};

// A Prompt is the input of one request to Engine::generate(). Requests with equal tokens, index and
// options produce equal output.
struct Prompt {
  std::vector<Token> tokens;
  // The index is mixed into the seed, so that requests with equal tokens can draw different
  // samples.
  std::uint64_t index = 0;
  // The first `history` tokens are a chat's messages. A thinking marker among them is only text.
  int history = 0;
  // If this is set, it replaces the options of the call.
  std::shared_ptr<const RunOptions> options{};
};

// A LoadedTree is the result of Engine::load_tree(). `note` is what was passed to
// Node::save_tree().
struct LoadedTree {
  Node root;
  std::string note;
};

// An Engine owns a model, its KV cache, and the thread that batches all runs into steps.
class RC_PUBLIC Engine {
 public:
  // Loads config.json, the safetensors and the tokenizer's vocabulary from `folder`.
  explicit Engine(const std::filesystem::path& folder, const EngineOptions& options = {});
  RC_PRIVATE explicit Engine(std::shared_ptr<EngineCore> core);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  // Opens a new tree and starts the prefill of its prompt. The run's node() is the tree's root.
  // `priority` applies to the tree's prompt, appends and scores. `history` has the same meaning as
  // Prompt::history.
  //
  // A namespace identifies a tenant. Cached KV is shared only between trees with an equal
  // `cache_namespace`, and the batch and the KV pool are divided fairly between namespaces. A
  // namespace may end in a zero byte and a salt. Each salt has a separate cache, but all the salts
  // of a namespace have one fair share and one quota between them.
  Run open_tree(std::span<const Token> prompt, const std::string& cache_namespace = {},
                int priority = 0, int history = 0);
  // Computes a prompt's KV for other engines to fetch from the remote store. The run ends once the
  // store has the prompt's full pages, or cannot take them. Its result is published_tokens(),
  // which is also its one value.
  Run prefill(std::span<const Token> prompt, const std::string& cache_namespace = {},
              int priority = 0);
  // Starts `count` runs that each sample a child, for each of `nodes`. Either all the runs start or
  // none does. Child i of a node samples with the index `index + i` (see Prompt::index), and if a
  // node is listed again, its numbering continues. Returns the runs as [node][child], flattened.
  std::vector<Run> expand(std::span<const Node> nodes, int count, const RunOptions& options,
                          std::uint64_t index = 0);
  // Starts one request for each prompt. Either all of them start or none does. A request is a tree
  // with a single run, and the tree closes when that run ends.
  std::vector<Run> generate(std::span<const Prompt> prompts, const RunOptions& options,
                            const std::string& cache_namespace = {});

  // Starts a run whose values() are the final hidden state at each of `positions`, which must rise.
  // The prompt's KV stays cached, so a longer prompt later costs only its new tokens.
  Run hidden_states(std::span<const Token> prompt, std::span<const int> positions,
                    const std::string& cache_namespace = {});

  // Loads a tree that Node::save_tree() wrote under any model with the same vocabulary. The file
  // holds no KV, so a node's KV is found in the cache or computed when the node is next used.
  LoadedTree load_tree(const std::filesystem::path& path);

  // Works like Node::set_tree_quota(), but for all the trees of a namespace together. The
  // namespace's runs take its tokens first come, first served.
  void set_quota(const std::string& cache_namespace, std::optional<std::int64_t> tokens);
  // Returns what is left of the namespace's quota, or nothing if it has no limit.
  std::optional<std::int64_t> quota(const std::string& cache_namespace) const;

  // Replaces the weights between two steps, and returns their version. Results then equal those of
  // an engine that loaded these weights with the same options. Trees and runs keep their tokens,
  // and compute their KV again. The tensors are checked first, so a bad one changes nothing.
  //
  // `folder` has a whole checkpoint, or a LoRA adapter for the last whole checkpoint's folder.
  int update_weights(const std::filesystem::path& folder, const UpdateOptions& options = {});
  int update_weights(std::span<const NamedTensor> tensors, const UpdateOptions& options = {});
  // pause() waits for the step in flight, and no other begins until resume(). Runs can still be
  // started, read and cancelled.
  void pause();
  void resume();
  // sleep() stops the steps too, and frees the KV cache. A GPU's weights move to the host. Without
  // `keep_weights` they are freed on any device, and update_weights() must come before wake().
  // Sleeping and pausing are independent, so steps go on only once both have ended.
  void sleep(bool keep_weights = true);
  void wake();

  // Returns options with the sampling defaults of the model's generation_config.json, and with a
  // new random seed.
  RunOptions default_options() const;
  // Returns the text of `tokens`, including special tokens. Bytes that are not UTF-8 become U+FFFD.
  std::string detokenize(std::span<const Token> tokens) const;
  // Returns the bytes that one token stands for, which may be only part of a UTF-8 character.
  std::string token_bytes(Token token) const;
  EngineInfo info() const;
  Stats stats() const;
  Latencies latencies() const;
  // Frees the pages in memory that no node or run holds, and makes the speculative drafters forget
  // past runs.
  void clear_cache();
  // Closes every tree, finishes writing to the caches, stops the threads and frees the model.
  // Calling it again is harmless.
  void close();

 private:
  friend EngineCore& core_of(Engine& engine);

  std::shared_ptr<EngineCore> core_;
};

}  // namespace reasoning_core
