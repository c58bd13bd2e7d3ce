#include "reasoning_core/engine.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <functional>
#include <unordered_map>
#include <utility>

#include "base/descriptor.h"
#include "base/fail.h"
#include "base/numeric.h"
#include "base/tenant_name.h"
#include "decode/checks.h"
#include "decode/saved_tree.h"
#include "engine/load.h"
#include "engine/weight_update.h"

namespace reasoning_core {
namespace {

constexpr std::size_t kMaxRunsInCall = 100'000;
constexpr std::size_t kMaxNamespaceBytes = 1024;

void check_run_count(std::size_t runs) {
  if (runs > kMaxRunsInCall) {
    fail(ErrorCode::kArgument, "one call can start at most ", kMaxRunsInCall, " runs, got ", runs);
  }
}

void check_namespace(const std::string& cache_namespace) {
  const std::size_t name = tenant_name(cache_namespace).size();
  if (name > kMaxNamespaceBytes)
    fail(ErrorCode::kArgument, "a namespace has at most ", kMaxNamespaceBytes, " bytes, got ",
         name);
  if (cache_namespace.size() > name + 1 + kMaxNamespaceBytes)
    fail(ErrorCode::kArgument, "cache_salt has at most ", kMaxNamespaceBytes, " bytes");
}

std::shared_ptr<const RunRules> rules_for(const EngineCore& core, const RunOptions& options) {
  return std::make_shared<const RunRules>(options, core.model().vocabulary, core.model().spec);
}

void check_tree_quota(std::int64_t left, std::int64_t runs) {
  if (left < runs)
    fail(ErrorCode::kQuota, "the tree's quota has ", left, " tokens left, and each run needs one");
}

// A seed has 53 bits, so that it survives JSON.
std::uint64_t draw_seed() {
  std::uint64_t bits = 0;
  if (::getentropy(&bits, sizeof bits) != 0)
    fail(ErrorCode::kInternal, "cannot draw a seed: ", error_text(errno));
  return bits >> 11;
}

Trace read_prompt(EngineCore& core, std::span<const Token> prompt, int history,
                  const std::string& cache_namespace, const std::string& what = "the prompt") {
  if (prompt.empty()) fail(ErrorCode::kArgument, what, " is empty; it needs at least one token");
  check_namespace(cache_namespace);
  core.forest().check_fits(prompt.size(), what.c_str());
  check_tokens(prompt, core.model().vocabulary, what.c_str());
  check_range("history", history, 0, count_of(prompt));
  return Trace().followed_by(prompt, core.model().vocabulary, history);
}

}  // namespace

Engine::Engine(const std::filesystem::path& folder, const EngineOptions& options)
    : core_(load_engine(folder, options)) {}

Engine::Engine(std::shared_ptr<EngineCore> core) : core_(std::move(core)) {}

Engine::~Engine() { close(); }

Run Engine::open_tree(std::span<const Token> prompt, const std::string& cache_namespace,
                      int priority, int history) {
  Trace trace = read_prompt(*core_, prompt, history, cache_namespace);
  const auto tree = std::make_shared<TreeOwner>(core_, priority);
  const auto lock = core_->lock_for_work();
  Forest& forest = core_->forest();
  forest.quotas().check(cache_namespace);
  forest.check_queue_room(1);
  return {tree,
          forest.start_prefill(forest.open(tree->state(), cache_namespace), std::move(trace))};
}

// A prefill generates nothing, so no quota applies.
Run Engine::prefill(std::span<const Token> prompt, const std::string& cache_namespace,
                    int priority) {
  Trace trace = read_prompt(*core_, prompt, 0, cache_namespace);
  const auto tree = std::make_shared<TreeOwner>(core_, priority);
  const auto lock = core_->lock_for_work();
  Forest& forest = core_->forest();
  forest.check_queue_room(1);
  return {tree, forest.start_publishing(forest.open(tree->state(), cache_namespace),
                                        std::move(trace), core_->tiers().remote())};
}

std::vector<Run> Engine::expand(std::span<const Node> nodes, int count, const RunOptions& options,
                                std::uint64_t index) {
  if (count < 1)
    fail(ErrorCode::kArgument, "the number of children must be at least 1, got ", count);
  check_run_count(nodes.size() * count);
  if (options.prompt_logprobs)
    fail(ErrorCode::kArgument, "prompt_logprobs is for requests. In a tree, use score().");
  if (options.keep_stop || options.keep_special_tokens) {
    fail(ErrorCode::kArgument,
         "keep_stop and keep_special_tokens are for requests. In a tree, read raw_text.");
  }
  const auto rules = rules_for(*core_, options);
  std::vector<Run> runs;
  runs.reserve(nodes.size() * count);
  std::vector<RunStart> starts;  // [node]
  starts.reserve(nodes.size());
  for (const Node& node : nodes) {
    if (&node.tree_->core() != core_.get()) {
      fail(ErrorCode::kArgument, "a node can be expanded only by the engine that made it");
    }
    starts.emplace_back(*node.state_->trace, [&] { return traces_to(*node.state_); }, *rules);
  }
  const auto lock = core_->lock_for_work();
  Forest& forest = core_->forest();
  std::unordered_map<const TreeState*, std::int64_t> runs_under_quota;
  for (const Node& node : nodes) {
    Forest::check_usable(*node.state_);
    const TreeState& tree = *node.state_->tree;
    if (tree.namespace_quota->is_spent()) forest.quotas().check(tree.cache_namespace);
    if (tree.quota.left) check_tree_quota(*tree.quota.left, runs_under_quota[&tree] += count);
  }
  forest.check_queue_room(nodes.size() * count);
  std::unordered_map<const NodeState*, std::uint64_t> started;
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    NodeState& parent = *nodes[i].state_;
    std::optional<std::int64_t> share = parent.tree->quota.left;
    if (share) *share /= runs_under_quota[parent.tree];
    std::uint64_t& siblings = started[&parent];
    const auto start_child = [&](RunStart&& start) {
      runs.push_back({nodes[i].tree_, forest.start_sampling(parent, std::move(start), rules,
                                                            index + siblings++, share)});
    };
    for (int child = 1; child < count; ++child) start_child(RunStart(starts[i]));
    start_child(std::move(starts[i]));
  }
  return runs;
}

std::vector<Run> Engine::generate(std::span<const Prompt> prompts, const RunOptions& options,
                                  const std::string& cache_namespace) {
  check_run_count(prompts.size());
  const auto shared_rules = rules_for(*core_, options);
  std::vector<std::shared_ptr<const RunRules>> rules;
  std::vector<std::shared_ptr<const Trace>> traces;
  std::vector<RunStart> starts;
  for (std::size_t i = 0; i < prompts.size(); ++i) {
    const Prompt& prompt = prompts[i];
    if (i > 0 && prompt.tokens == prompts[i - 1].tokens &&
        prompt.history == prompts[i - 1].history && prompt.options == prompts[i - 1].options) {
      rules.push_back(rules.back());
      traces.push_back(traces.back());
      starts.push_back(starts.back());
      continue;
    }
    const std::string what =
        prompts.size() == 1 ? "the prompt" : "the prompt at index " + std::to_string(i);
    traces.push_back(std::make_shared<const Trace>(
        read_prompt(*core_, prompt.tokens, prompt.history, cache_namespace, what)));
    rules.push_back(prompt.options ? rules_for(*core_, *prompt.options) : shared_rules);
    starts.emplace_back(*traces[i], [&] { return std::vector{traces[i].get()}; }, *rules[i]);
  }
  // Entering a prompt takes time for each token, so the mutex is let go between prompts.
  std::vector<std::shared_ptr<TreeOwner>> trees;
  std::vector<NodeState*> roots;
  for (const auto& trace : traces) {
    TreeState& tree = trees.emplace_back(std::make_shared<TreeOwner>(core_))->state();
    tree.closes_with_run = true;
    const auto lock = core_->lock_for_work();
    Forest& forest = core_->forest();
    roots.push_back(&forest.add_node(forest.open(tree, cache_namespace), trace));
  }
  std::vector<Run> runs;
  runs.reserve(prompts.size());
  const auto lock = core_->lock_for_work();
  Forest& forest = core_->forest();
  forest.quotas().check(cache_namespace);
  forest.check_queue_room(prompts.size());
  for (std::size_t i = 0; i < prompts.size(); ++i) {
    runs.push_back({trees[i], forest.start_sampling(*roots[i], std::move(starts[i]), rules[i],
                                                    prompts[i].index)});
  }
  return runs;
}

Run Engine::hidden_states(std::span<const Token> prompt, std::span<const int> positions,
                          const std::string& cache_namespace) {
  Trace trace = read_prompt(*core_, prompt, 0, cache_namespace);
  if (positions.empty() || positions.front() < 0 || positions.back() >= count_of(prompt) ||
      std::ranges::adjacent_find(positions, std::greater_equal()) != positions.end()) {
    fail(ErrorCode::kArgument, "there must be positions, which rise within the prompt");
  }
  const auto query = std::make_shared<HiddenStateQuery>(
      core_->model().spec.layer_count(), std::vector(positions.begin(), positions.end()));
  const auto tree = std::make_shared<TreeOwner>(core_);
  tree->state().closes_with_run = true;
  const auto lock = core_->lock_for_work();
  Forest& forest = core_->forest();
  forest.check_queue_room(1);
  forest.start_query(forest.add_node(forest.open(tree->state(), cache_namespace), std::move(trace)),
                     query);
  return {tree, query};
}

int Engine::update_weights(const std::filesystem::path& folder, const UpdateOptions& options) {
  return update_from_folder(*core_, folder, options);
}

int Engine::update_weights(std::span<const NamedTensor> tensors, const UpdateOptions& options) {
  return update_from_tensors(*core_, tensors, options);
}

void Engine::pause() { core_->pause(); }
void Engine::resume() { core_->resume(); }
void Engine::sleep(bool keep_weights) { core_->sleep(keep_weights); }
void Engine::wake() { core_->wake(); }

LoadedTree Engine::load_tree(const std::filesystem::path& path) {
  SavedTree saved = read_saved_tree(path, core_->model().vocabulary);
  const auto tree = std::make_shared<TreeOwner>(core_, saved.priority);
  tree->state().quota.set(saved.quota);
  const auto lock = core_->lock_for_work();
  Forest& forest = core_->forest();
  std::vector<NodeState*> nodes{&forest.open(tree->state(), saved.cache_namespace)};
  for (const SavedTree::Node& node : saved.nodes) {
    NodeState& parent = *nodes[node.parent + 1];
    tree->state().last_id = node.id - 1;  // Queries and runs that were left out have used ids too.
    nodes.push_back(node.pruned || parent.pruned ? &forest.add_pruned_node(parent, *node.trace)
                                                 : &forest.add_node(parent, *node.trace));
  }
  tree->state().last_id = saved.last_id;
  return {{tree, nodes[1]}, std::move(saved.note)};
}

void Engine::set_quota(const std::string& cache_namespace, std::optional<std::int64_t> tokens) {
  check_namespace(cache_namespace);
  const auto lock = core_->lock_for_work();
  core_->forest().quotas().set(cache_namespace, tokens);
  if (tokens == 0) core_->forest().end_runs_without_quota();
}

std::optional<std::int64_t> Engine::quota(const std::string& cache_namespace) const {
  const auto lock = core_->lock();
  return core_->forest().quotas().left(cache_namespace);
}

RunOptions Engine::default_options() const {
  RunOptions options;
  options.sampling = core_->model().sampling_defaults;
  options.seed = draw_seed();
  return options;
}

std::string Engine::detokenize(std::span<const Token> tokens) const {
  check_tokens(tokens, core_->model().vocabulary, "the list to detokenize");
  return core_->model().vocabulary.decode(tokens);
}

std::string Engine::token_bytes(Token token) const {
  const Vocabulary& vocabulary = core_->model().vocabulary;
  // A padding row can be among the likeliest, though it is never sampled.
  check_range("a token id", token, 0, count_of(vocabulary.pieces) - 1);
  return vocabulary.pieces[token].bytes;
}

EngineInfo Engine::info() const {
  const ModelSpec& spec = core_->model().spec;
  const BackendInfo backend = core_->backend_info();
  return {.architecture = spec.architecture,
          .device = backend.device,
          .arithmetic_id = backend.arithmetic_id,
          .threads = backend.threads,
          .context_length = spec.context_length,
          .vocab_size = spec.vocab_size,
          .hidden_size = spec.hidden_size,
          .layers = spec.layer_count(),
          .weight_bytes = backend.weight_bytes,
          .kv_cache_bytes = backend.page_bytes * backend.pool_pages,
          .host_cache_bytes = backend.page_bytes * backend.host_pages,
          .disk_cache_bytes = backend.page_bytes * core_->disk_pages()};
}

Stats Engine::stats() const {
  const auto lock = core_->lock();
  return core_->stats();
}

Latencies Engine::latencies() const {
  const auto lock = core_->lock();
  return core_->latencies();
}

void Engine::clear_cache() {
  const auto lock = core_->lock();
  core_->cache().clear_cached();
  core_->speculator().forget();
}

void Engine::close() { core_->close(); }

EngineCore& core_of(Engine& engine) { return *engine.core_; }

}  // namespace reasoning_core
