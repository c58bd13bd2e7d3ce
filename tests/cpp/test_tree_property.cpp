// Random operations, made while a step is in flight, against a list of token sequences.
#include <algorithm>

#include "manual_tiers.h"

namespace reasoning_core::test {
namespace {

constexpr int kAlphabet = 3;  // Small, so that paths often meet and part again.

struct ModelNode {
  Node handle;
  Tokens path;
  int own;     // How many of the path's last tokens are its own.
  int parent;  // -1 for a root.
  int tree;
  bool pruned = false;
};

struct ModelRun {
  enum class Kind : std::uint8_t { kSample, kAppend, kScore };

  Run handle;
  Kind kind;
  int parent;
  Tokens given;
  RunOptions options;
  std::uint64_t index = 0;
  std::optional<FinishReason> interrupted = std::nullopt;
};

class Trial {
 public:
  Trial(unsigned seed, PartSizes parts)
      : random_(seed),
        parts_(parts),
        device_pages_(parts.slots_for(4) + parts.spare_slots() + below(random_, 30)),
        pages_(device_pages_ + below(random_, 2) * below(random_, 20)),
        disk_pages_(below(random_, 2) * below(random_, 60)),
        fake_(device_pages_, pages_ - device_pages_, disk_pages_, random_options(), seed,
              random_drafting(seed, parts), parts) {
    fake_.disk_failures_in_100 = below(random_, 3) * 5;
    fake_.backend->alphabet = kAlphabet;
    if (fake_.draft_backend) fake_.draft_backend->alphabet = kAlphabet;
    fake_.backend->pause();
  }

  Stats run() {
    for (int operation = 0; operation < 250; ++operation) {
      act();
      fake_.finish_some_transfers();
      for (int steps = below(random_, 3) * below(random_, 8); steps > 0; --steps) fake_.step();
      fake_.settle();
      collect();
      fake_.check_integrity();
    }
    while (fake_.step()) {
    }
    collect();
    CHECK(runs_.empty());
    for (const ModelNode& node : nodes_) check_node(node);
    for (const ModelNode& node : nodes_) node.handle.close_tree();
    fake_.finish_all_transfers();
    CHECK(fake_.engine.stats().pages_live == 0);
    CHECK(fake_.engine.stats().draft_pages_live == 0);
    fake_.engine.clear_cache();
    const Stats stats = fake_.engine.stats();
    CHECK(stats.pages_free + stats.disk_bytes / stats.page_bytes == pages_ + disk_pages_);
    fake_.check_integrity();
    return fake_.engine.stats();
  }

 private:
  EngineOptions random_options() {
    EngineOptions options;
    options.prefill_chunk = 1 + below(random_, 70);
    options.on_warning = [](const std::string& warning) { FAIL_CHECK(warning); };
    options.max_batch = 1 + below(random_, 12);
    return options;
  }

  static FakeDrafting random_drafting(unsigned seed, PartSizes parts) {
    std::mt19937 random(seed);
    return {.suffix = seed % 2 == 1,
            .model = static_cast<FakeDrafting::Model>(seed / 2 % 3),
            .pages = 2 + below(random, 40),
            .window = 8 + below(random, 200),
            .parts = parts};
  }

  Tokens some(int most) {
    return random_tokens(random_, below(random_, most + 1), 1 + below(random_, 2));
  }
  bool usable(const ModelNode& node) const { return !node.pruned && !closed_[node.tree]; }
  bool fits(int node, const Tokens& more) const {
    return pages_for(count_of(nodes_[node].path) + count_of(more)) <= parts_.most_pages_in(pages_);
  }

  void act() {
    std::vector<int> usable_nodes;
    for (int i = 0; i < count_of(nodes_); ++i) {
      if (usable(nodes_[i])) usable_nodes.push_back(i);
    }
    const int choice = below(random_, 100);
    if (usable_nodes.empty() || choice < 4) {
      open_tree();
      return;
    }
    const int node = usable_nodes[below(random_, count_of(usable_nodes))];
    if (choice < 40) {
      fork(node);
    } else if (choice < 62) {
      give(node, choice < 54 ? ModelRun::Kind::kAppend : ModelRun::Kind::kScore);
    } else if (choice < 72) {
      backtrack(node);
    } else if (choice < 80) {
      prune(node);
    } else if (choice < 82) {
      close(node);
    } else if (choice < 84) {
      fake_.engine.clear_cache();
    } else if (choice < 90) {
      hint(nodes_[node].handle);
    } else if (!runs_.empty()) {
      disturb(runs_[below(random_, count_of(runs_))]);
    }
  }

  void hint(const Node& node) {
    const int choice = below(random_, 4);
    if (choice < 2) node.pin(choice == 0);
    if (choice == 2) node.prefetch();
    if (choice == 3) node.offload();
  }

  void open_tree() {
    const Tokens prompt = joined({0}, some(100));
    const Run run = fake_.engine.open_tree(prompt, below(random_, 3) == 0 ? "other" : "");
    while (!run.wait({})) fake_.step();
    nodes_.push_back({run.node(), prompt, count_of(prompt), -1, count_of(closed_)});
    closed_.push_back(false);
  }

  void fork(int node) {
    RunOptions options = for_tokens(below(random_, 45), below(random_, 3));
    options.priority = below(random_, 3) - 1;
    std::uint64_t index = 0;
    for (const Run& run :
         fake_.engine.expand({&nodes_[node].handle, 1}, 1 + below(random_, 4), options)) {
      runs_.push_back({run, ModelRun::Kind::kSample, node, {}, options, index++});
    }
  }

  void give(int node, ModelRun::Kind kind) {
    const Tokens given = some(70);
    const auto call = [&] {
      const Node& handle = nodes_[node].handle;
      return kind == ModelRun::Kind::kAppend ? handle.append(given) : handle.score(given);
    };
    if (fits(node, given)) {
      runs_.push_back({call(), kind, node, given, {}});
    } else {
      CHECK(error_of(call) == ErrorCode::kCapacity);
    }
  }

  void backtrack(int index) {
    const ModelNode node = nodes_[index];
    if (node.parent < 0) return;
    const int kept = below(random_, node.own + 1);
    const auto own = node.path.end() - node.own;
    add_child(node.handle.at(kept), node.parent, Tokens(own, own + kept));
  }

  void prune(int top) {
    nodes_[top].handle.prune();
    nodes_[top].pruned = true;
    for (ModelNode& node : nodes_)
      node.pruned = node.pruned || (node.parent >= 0 && nodes_[node.parent].pruned);
    for (ModelRun& run : runs_) {
      if (nodes_[run.parent].pruned) run.interrupted = FinishReason::kPruned;
    }
  }

  void close(int node) {
    nodes_[node].handle.close_tree();
    closed_[nodes_[node].tree] = true;
    for (ModelRun& run : runs_) {
      if (closed_[nodes_[run.parent].tree]) run.interrupted = FinishReason::kCancelled;
    }
  }

  void disturb(ModelRun& run) {
    if (run.kind == ModelRun::Kind::kSample && below(random_, 2) == 0) {
      const Node snapshot = run.handle.snapshot();
      check_sampled(run, snapshot.output());
      add_child(snapshot, run.parent, snapshot.output().tokens);
    } else {
      run.handle.cancel();
      run.interrupted = FinishReason::kCancelled;
    }
  }

  void add_child(const Node& handle, int parent, const Tokens& own) {
    const ModelNode above = nodes_[parent];
    nodes_.push_back(
        {handle, joined(above.path, own), count_of(own), parent, above.tree, above.pruned});
  }

  void check_sampled(const ModelRun& run, const Output& output) const {
    Tokens path = nodes_[run.parent].path;
    for (std::size_t i = 0; i < output.tokens.size(); ++i) {
      REQUIRE(output.tokens[i] ==
              FakeBackend::expected_token(path, run.options.seed, run.index, kAlphabet));
      REQUIRE(output.logprobs[i] == FakeBackend::expected_logprob(path, output.tokens[i]));
      path.push_back(output.tokens[i]);
    }
  }

  void collect_sampled(const ModelRun& run) {
    const Output output = run.handle.output();
    check_sampled(run, output);
    const bool whole = run.options.max_tokens == count_of(output.tokens);
    CHECK(output.finish_reason ==
          run.interrupted.value_or(whole ? FinishReason::kLength : FinishReason::kCapacity));
    if (output.finish_reason == FinishReason::kCapacity) CHECK(!fits(run.parent, output.tokens));
    add_child(run.handle.node(), run.parent, output.tokens);
  }

  void collect_given(const ModelRun& run) {
    if (run.interrupted) {
      CHECK(error_of([&] { run.handle.values(); }) == ErrorCode::kState);
    } else if (run.kind == ModelRun::Kind::kAppend) {
      add_child(run.handle.node(), run.parent, run.given);
    } else {
      Tokens path = nodes_[run.parent].path;
      std::vector<float> expected;
      for (const Token token : run.given) {
        expected.push_back(FakeBackend::expected_logprob(path, token));
        path.push_back(token);
      }
      CHECK(run.handle.values() == expected);
    }
  }

  void collect() {
    std::erase_if(runs_, [&](const ModelRun& run) {
      if (!run.handle.wait({})) {
        CHECK(!run.interrupted);
        return false;
      }
      run.kind == ModelRun::Kind::kSample ? collect_sampled(run) : collect_given(run);
      return true;
    });
  }

  void check_node(const ModelNode& node) const {
    CHECK(node.handle.path_tokens() == node.path);
    CHECK(node.handle.pruned() == node.pruned);
    const auto index = &node - nodes_.data();
    CHECK(count_of(node.handle.children()) ==
          std::ranges::count(nodes_, index, &ModelNode::parent));
  }

  std::mt19937 random_;
  PartSizes parts_;
  int device_pages_;
  int pages_;  // With the host's.
  int disk_pages_;
  ManualTiers fake_;
  std::vector<ModelNode> nodes_;  // Parents come before their children.
  std::vector<ModelRun> runs_;
  std::vector<bool> closed_;  // [tree]
};

TEST_CASE(
    "random forks, appends, backtracks, prunes, cancels, hints, drafts and transfers match a "
    "trivial "
    "model") {
  std::int64_t recomputed = 0;
  std::int64_t suspensions = 0;
  std::int64_t copies = 0;
  Stats tiers;
  for (int seed = 0; seed < seed_count(72); ++seed) {
    INFO("seed ", seed);
    const Stats stats = Trial(seed, {}).run();
    recomputed += stats.tokens_recomputed;
    suspensions += stats.suspensions;
    copies += stats.pages_copied;
    tiers.draft_tokens_accepted += stats.draft_tokens_accepted;
    tiers.host_hits += stats.host_hits;
    tiers.disk_hits += stats.disk_hits;
    tiers.disk_errors += stats.disk_errors;
  }
  CHECK(recomputed > 0);
  CHECK(suspensions > 0);
  CHECK(copies > 0);
  CHECK(tiers.draft_tokens_accepted > 1000);
  CHECK(std::min({tiers.host_hits, tiers.disk_hits, tiers.disk_errors}) > 0);
}

TEST_CASE("so they do with windows, with recurrent states, and with both") {
  Stats sum;
  for (int seed = 0; seed < seed_count(72); ++seed) {
    INFO("seed ", seed);
    std::mt19937 random(seed);
    const int kind = seed / 6 % 3;
    const Stats stats = Trial(seed, {.recent_slots = 1 + below(random, 2),
                                     .state_slots = kind == 0 ? 0 : 1 + below(random, 4),
                                     .window_pages = kind == 1 ? 0 : 1 + below(random, 3)})
                            .run();
    for (const auto count : {&Stats::tokens_replayed, &Stats::suspensions, &Stats::disk_hits,
                             &Stats::draft_tokens_accepted})
      sum.*count += stats.*count;
  }
  CHECK(std::min({sum.tokens_replayed, sum.suspensions, sum.disk_hits, sum.draft_tokens_accepted}) >
        100);
}

}  // namespace
}  // namespace reasoning_core::test
