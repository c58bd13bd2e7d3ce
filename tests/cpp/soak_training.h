// The parts of the soak that update the weights, and that check branches across those updates.
#pragma once

#include <array>
#include <thread>

#include "soak_rig.h"

namespace reasoning_core::test::soak {

// A Trainer's thread pauses an engine, puts it to sleep and updates it, after random numbers of
// steps. Versions rise by `stride`, so with 2 the weights stay the same though all KV is dropped.
class Trainer {
 public:
  Trainer(unsigned seed, const SoakRig& rig, Engine& engine, int stride)
      : random_(seed), rig_(&rig), engine_(&engine), stride_(stride) {
    thread_ = std::jthread([this](const std::stop_token& stop) {
      // Each update makes the runs compute their paths again, so endless ones could starve them.
      for (int turn = 0; turn < kMostTurns && await_steps(stop); ++turn) act();
    });
  }

 private:
  static constexpr int kMostTurns = 6;

  bool await_steps(const std::stop_token& stop) {
    const std::int64_t due = engine_->stats().steps + 1 + below(random_, 150);
    while (engine_->stats().steps < due && !stop.stop_requested())
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    return !stop.stop_requested();
  }

  void act() {
    const int choice = below(random_, 6);
    if (choice == 0) engine_->pause();
    if (choice >= 3) engine_->sleep(choice > 3);
    if (choice < 5) rig_->update(core_of(*engine_), version_ += stride_);
    {
      const auto lock = core_of(*engine_).lock();
      core_of(*engine_).check_integrity();
    }
    engine_->wake();
    engine_->resume();
  }

  std::mt19937 random_;
  const SoakRig* rig_;
  Engine* engine_;
  int stride_;
  int version_ = 0;
  std::jthread thread_;
};

// A Learner grows a tree while the weights change. Each stretch of a branch must be what an engine
// that never had other weights than the stretch's own samples after the same tokens.
class Learner {
 public:
  Learner(unsigned seed, const SoakRig& rig)
      : random_(seed), plain_{Engine(rig.start_plain(0)), Engine(rig.start_plain(1))} {}

  // Returns how many branches had tokens of more than one version.
  int work(Engine& engine, int turns, int longest_path) {
    std::vector<Node> nodes{engine.open_tree(joined(some_tokens(70), some())).node()};
    int mixed = 0;
    for (int turn = 0; turn < turns; ++turn) {
      const Node node = nodes[below(random_, count_of(nodes))];
      if (count_of(node.path_tokens()) + kLongestStep >= longest_path) continue;
      const int choice = below(random_, 6);
      if (choice == 0) check_score(node);
      if (choice == 1) node.offload();
      if (choice < 2) continue;
      const RunOptions options = random_options();
      std::uint64_t index = 0;
      for (const Node& child : expand(engine, node, 1 + below(random_, 3), options)) {
        mixed += check_stretches(node.path_tokens(), child.output(), options, index++) > 1 ? 1 : 0;
        nodes.push_back(child);
      }
    }
    return mixed;
  }

 private:
  static constexpr int kLongestStep = 60;

  Tokens some() { return random_tokens(random_, 1 + below(random_, kLongestStep), kLikelyTokens); }

  RunOptions random_options() {
    RunOptions options = for_tokens(1 + below(random_, kLongestStep), below(random_, 3));
    options.sampling.temperature = static_cast<float>(below(random_, 3)) / 2;
    options.logprobs_mode = static_cast<LogprobsMode>(below(random_, 2));
    for (Token token = 0; token < kLikelyTokens; ++token)
      options.sampling.logit_bias.emplace_back(token, 20);
    return options;
  }

  // A score is never partly of one version and partly of another.
  void check_score(const Node& node) {
    const Tokens given = some();
    const std::vector<float> scores = node.score(given).values();
    REQUIRE(std::ranges::any_of(plain_, [&](Engine& plain) {
      return plain.open_tree(node.path_tokens()).node().score(given).values() == scores;
    }));
  }

  int check_stretches(Tokens path, const Output& output, RunOptions options, std::uint64_t index) {
    const std::vector<int>& versions = output.weight_versions;
    REQUIRE(versions.size() == output.tokens.size());
    REQUIRE(std::ranges::is_sorted(versions));
    int stretches = 0;
    for (int first = 0; first < count_of(versions); first += *options.max_tokens, ++stretches) {
      options.max_tokens = static_cast<int>(std::ranges::count(versions, versions[first]));
      const Output plain = generate(plain_[versions[first] % 2], path, options, index);
      REQUIRE(std::ranges::equal(plain.tokens,
                                 std::span(output.tokens).subspan(first, *options.max_tokens)));
      REQUIRE(std::ranges::equal(plain.logprobs,
                                 std::span(output.logprobs).subspan(first, *options.max_tokens)));
      path = joined(path, plain.tokens);
    }
    return stretches;
  }

  std::mt19937 random_;
  std::array<Engine, 2> plain_;  // [version % 2]
};

}  // namespace reasoning_core::test::soak
