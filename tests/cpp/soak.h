// The whole engine at once. Several threads grow trees at random on a crowded, failing, restarting
// engine whose weights are updated, and every branch must have the bits of its twin on a plain one.
//
// It runs seeds from REASONING_CORE_SOAK_SEED for REASONING_CORE_SOAK_SECONDS. A seed fixes the
// settings and what each thread draws, though not how the threads interleave.
#pragma once

#include <cstring>
#include <future>
#include <optional>
#include <sstream>

#include "soak_rig.h"
#include "soak_training.h"

namespace reasoning_core::test::soak {

constexpr int kLongestPages = 12;
constexpr int kLongestStep = 70;
constexpr int kUsers = 3;
constexpr int kLearners = 2;
constexpr int kRestarts = 2;
constexpr Token kCloser = '>';

inline std::optional<Governor> random_governor(std::mt19937& random, int hidden_size) {
  const auto action = below(random, 5) == 0 ? GovernorAction::kPrune : GovernorAction::kLand;
  const std::string step(1, '\1');
  switch (below(random, 6)) {
    case 0:
      return LoopGovernor{4, 16 + below(random, 30), 0.5, action};
    case 1:
      return ConfidenceGovernor{.window = 8 + below(random, 40),
                                .entropy_trend_below = -0.01,
                                .step = step,
                                .action = action};
    case 2:
      return AnswerProbe{{'='},  5 + below(random, 30),  2 + below(random, 3), 3,
                         action, 0.02 * below(random, 2)};
    case 3:
      return ValueHead{std::vector<float>(hidden_size, 0.2F),       0,    below(random, 3),
                       action == GovernorAction::kLand ? 0.9 : 0.1, step, action};
    default:
      return std::nullopt;
  }
}

inline RunOptions random_options(std::mt19937& random, int hidden_size) {
  RunOptions options = for_tokens(below(random, kLongestStep), below(random, 3));
  options.priority = below(random, 3) - 1;
  options.top_logprobs = below(random, 3);
  options.sampling.temperature = static_cast<float>(below(random, 3)) / 2;
  options.sampling.top_p = below(random, 2) == 0 ? 1 : 0.9F;
  options.sampling.frequency_penalty = below(random, 3) == 0 ? 0.02F : 0;
  for (Token token = 0; token < kLikelyTokens; ++token)
    options.sampling.logit_bias.emplace_back(token, 20);
  if (below(random, 4) == 0) options.stop = {"\2\3\2"};
  if (below(random, 3) == 0) {
    options.thinking.open = Tokens{};
    options.thinking.close = Tokens{kCloser};
  }
  if (below(random, 2) == 0)
    options.thinking.wrap_up = random_tokens(random, below(random, 12), kLikelyTokens);
  if (below(random, 3) == 0) options.thinking.budget = below(random, 200);
  if (const auto governor = random_governor(random, hidden_size)) options.governors = {*governor};
  return options;
}

// Its own tokens and its ancestors', with how each ended.
inline std::string summary_of(const Node& last) {
  std::ostringstream text;
  for (std::optional<Node> node = last; node->parent(); node = node->parent()) {
    const Output output = node->output();
    for (const Token token : output.tokens)
      text << static_cast<char>(token < 10 ? '0' + token : token);
    text << " finish " << (output.finish_reason ? static_cast<int>(*output.finish_reason) : -1)
         << " governor " << (output.governor ? static_cast<int>(*output.governor) : -1)
         << " probed " << output.usage.probe_tokens << "\n";
  }
  return text.str();
}

struct Totals {
  std::atomic<std::int64_t> branches = 0, governed = 0, wrapped_up = 0, cancelled = 0,
                            across_updates = 0;
  Stats engines;
};

// One thread's tree.
class User {
 public:
  User(unsigned seed, const SoakRig& rig, Totals& totals)
      : random_(seed),
        hidden_size_(rig.spec().hidden_size),
        totals_(&totals),
        plain_(rig.start_plain()) {}

  void work(Engine& engine, int turns) {
    engine_ = &engine;
    nodes_.empty() ? open() : load();
    for (int turn = 0; turn < turns; ++turn) act(pick());
    while (!runs_.empty()) collect();
    save();
  }

 private:
  struct Twins {
    Node ours, plain;
    std::size_t place = 0;  // Among the saved nodes.
  };
  struct Pending {
    Run run;
    Node plain_parent;
    RunOptions options;
    std::uint64_t index;
  };

  void open() {
    const Tokens prompt = joined(joined(some_tokens(70), some(60)), ids_of("<think>"));
    const std::string cache_namespace = below(random_, 4) == 0 ? "other" : "";
    nodes_.push_back({engine_->open_tree(prompt, cache_namespace).node(),
                      plain_.open_tree(prompt, cache_namespace).node()});
  }

  void save() {
    const std::vector<Node> all = nodes_.front().ours.tree_nodes();
    for (Twins& twins : nodes_)
      twins.place = std::ranges::find(all, twins.ours.id(), &Node::id) - all.begin();
    all.front().save_tree(folder_.path / "tree");
    all.front().close_tree();
  }

  void load() {
    const std::vector<Node> all = engine_->load_tree(folder_.path / "tree").root.tree_nodes();
    for (Twins& twins : nodes_) twins.ours = all.at(twins.place);
  }

  Tokens some(int most) { return random_tokens(random_, 1 + below(random_, most), kLikelyTokens); }

  // One that can be used, and has room for a step and a probe. The root always has.
  Twins pick() {
    const int count = count_of(nodes_);
    for (int i = std::max(below(random_, count), below(random_, count));; --i) {
      const int length = count_of(nodes_[i].ours.path_tokens());
      if (!nodes_[i].ours.pruned() && length + kLongestStep + 16 < kLongestPages * kPageTokens)
        return nodes_[i];
    }
  }

  void act(const Twins& node) {
    const bool is_root = !node.ours.parent();
    const int choice = below(random_, 20);
    if (choice < 8) {
      fork(node);
    } else if (choice < 10) {
      const Tokens given = some(kLongestStep);
      nodes_.push_back({node.ours.append(given).node(), node.plain.append(given).node()});
    } else if (choice < 11) {
      const Tokens given = some(kLongestStep);
      REQUIRE(node.ours.score(given).values() == node.plain.score(given).values());
    } else if (choice < 13 && !is_root) {
      const int kept = below(random_, count_of(node.ours.output().tokens) + 1);
      nodes_.push_back({node.ours.at(kept), node.plain.at(kept)});
    } else if (choice < 14 && !is_root) {
      node.ours.prune();
    } else if (choice < 16 && !runs_.empty()) {
      runs_[below(random_, count_of(runs_))].run.cancel();
    } else {
      hint(node.ours);
    }
    while (count_of(runs_) > below(random_, 12)) collect();
  }

  void hint(const Node& node) {
    const int choice = below(random_, 6);
    if (choice < 2) node.pin(choice == 0);
    if (choice == 2) node.prefetch();
    if (choice == 3) node.offload();
    if (choice == 4) engine_->clear_cache();
    if (choice == 5) engine_->prefill(node.path_tokens()).values();
  }

  void fork(const Twins& node) {
    const RunOptions options = random_options(random_, hidden_size_);
    std::uint64_t index = 0;
    for (const Run& run : engine_->expand({&node.ours, 1}, 1 + below(random_, 4), options))
      runs_.push_back({run, node.plain, options, index++});
  }

  // A run that was cut short must be a start of its twin, and must go on as that start does.
  void collect() {
    const Pending pending = runs_.front();
    runs_.pop_front();
    const Node ours = pending.run.node();
    const Node plain = start(plain_, pending.plain_parent, pending.options, pending.index).node();
    const Output output = ours.output();
    ++totals_->branches;
    totals_->governed += output.governor ? 1 : 0;
    totals_->wrapped_up += output.forced_indices.size() > std::strlen("</think>") ? 1 : 0;
    if (output.finish_reason != FinishReason::kCancelled && !ours.pruned()) {
      INFO("ours: ", summary_of(ours), "plain: ", summary_of(plain));
      check_same(output, plain.output());
      nodes_.push_back({ours, plain});
      return;
    }
    ++totals_->cancelled;
    const std::vector<float> whole = plain.output().logprobs;
    INFO("ours: ", summary_of(ours), "plain: ", summary_of(plain));
    REQUIRE(std::ranges::mismatch(output.logprobs, whole).in1 == output.logprobs.end());
    if (ours.pruned() || plain.pruned()) return;
    // Unless it was cut just after a governor acted, which a backtrack to there takes back.
    const Node twin = plain.at(count_of(output.tokens));
    const Output kept = twin.output();
    if (kept.governor == output.governor && kept.usage.probe_tokens == output.usage.probe_tokens)
      nodes_.push_back({ours, twin});
  }

  std::mt19937 random_;
  int hidden_size_;
  Totals* totals_;
  TemporaryFolder folder_;
  Engine plain_;
  Engine* engine_ = nullptr;
  std::vector<Twins> nodes_;
  std::deque<Pending> runs_;
};

inline void add_up(Stats& sum, const Stats& one) {
  for (const auto count :
       {&Stats::suspensions, &Stats::tokens_recomputed, &Stats::tokens_replayed, &Stats::host_hits,
        &Stats::disk_hits, &Stats::disk_errors, &Stats::remote_hits, &Stats::remote_errors,
        &Stats::draft_tokens_accepted}) {
    sum.*count += one.*count;
  }
}

struct Plan {
  MakeTiered make;
  // Each thread acts this many times in each life of the engine.
  int turns;
  // Seeds are run from the first on, until there have been enough and the time is up.
  int first_seed, least_seeds, seconds;
  // The seeds take these in turn.
  std::vector<Layers> layers;
  bool updates_weights = true;
};

// Runs `work` for each of the workers on a thread.
template <class Workers, class Work>
void work_together(unsigned seed, Workers& workers, const Work& work) {
  std::vector<std::future<void>> threads;
  for (auto& worker : workers) {
    threads.push_back(std::async(std::launch::async, [&] {
      INFO("seed ", seed);
      work(worker);
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
}

// The users' twins have one set of weights. In the middle life, the learners work with two.
inline void run_seed(unsigned seed, const Plan& plan, Totals& totals) {
  SoakRig rig(seed, plan.layers[seed % plan.layers.size()], plan.make);
  std::deque<User> users;
  std::deque<Learner> learners;
  for (unsigned user = 0; user < kUsers; ++user)
    users.emplace_back(seed * kUsers + user, rig, totals);
  for (unsigned learner = 0; plan.updates_weights && learner < kLearners; ++learner)
    learners.emplace_back(seed * kLearners + learner, rig);
  for (int life = 0; life <= kRestarts; ++life) {
    const auto core = rig.start_tight(kLongestPages);
    Engine engine(core);
    {
      std::optional<Trainer> trainer;
      if (plan.updates_weights) trainer.emplace(seed + life, rig, engine, 2);
      work_together(seed, users, [&](User& user) { user.work(engine, plan.turns); });
    }
    if (plan.updates_weights && life == kRestarts / 2) {
      rig.update(*core, 0);
      const Trainer trainer(seed, rig, engine, 1);
      work_together(seed, learners, [&](Learner& learner) {
        totals.across_updates += learner.work(engine, plan.turns, kLongestPages * kPageTokens);
      });
    }
    // A hint holds its path until the transfers under way have ended.
    for (int tries = 0; tries < 30'000 && engine.stats().pages_live > 0; ++tries)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    const Stats stats = engine.stats();
    REQUIRE(stats.pages_live + stats.draft_pages_live == 0);
    add_up(totals.engines, stats);
    const auto lock = core->lock();
    core->check_integrity();
  }
}

inline int setting(const char* name, int usual) {
  const char* text = std::getenv(name);
  return text ? std::stoi(text) : usual;
}

inline void run(const Plan& plan, Totals& totals) {
  const auto end = std::chrono::steady_clock::now() +
                   std::chrono::seconds(setting("REASONING_CORE_SOAK_SECONDS", plan.seconds));
  const int first = setting("REASONING_CORE_SOAK_SEED", plan.first_seed);
  int seed = first;
  for (; seed < first + plan.least_seeds || std::chrono::steady_clock::now() < end; ++seed) {
    INFO("seed ", seed);
    run_seed(seed, plan, totals);
  }
  MESSAGE((seed - first), " seeds, ", totals.branches.load(), " branches, ", totals.governed.load(),
          " governed, ", totals.wrapped_up.load(), " with a wrap-up, ", totals.cancelled.load(),
          " cut short, ", totals.across_updates.load(), " across an update");
}

}  // namespace reasoning_core::test::soak
