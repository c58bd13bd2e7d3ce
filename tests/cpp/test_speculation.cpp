// Drafters and their costs, over a model whose every output shows the state of its KV.
#include <cmath>

#include "base/hash.h"
#include "draft/step_cost.h"
#include "manual_tiers.h"

namespace reasoning_core::test {
namespace {

using Model = FakeDrafting::Model;

FakeEngine with_drafts(FakeDrafting& drafting, int pages = 4096,
                       const std::function<void(FakeBackend&)>& prepare = {}) {
  auto* backend = new FakeBackend(pages);
  if (prepare) prepare(*backend);
  return {backend, nullptr, {}, drafting.make(backend)};
}

RunOptions greedy(int tokens) {
  RunOptions options = for_tokens(tokens);
  options.sampling.temperature = 0;
  return options;
}

bool half_of_them(int position) { return hash_step(0, position) % 2 == 0; }
bool all_of_them(int /*position*/) { return true; }

// Reading the weights takes as long as six rows do.
double roofline(int rows) { return std::hypot(1, rows / 6.0); }
void like_a_cpu(FakeBackend& backend) { backend.free_rows = 7; }

TEST_CASE(
    "perfect, half-right and useless drafts give the plain run, and no KV is computed twice") {
  const Tokens prompt = some_tokens(45);
  FakeEngine plain;
  const Output expected = generate(plain.engine, prompt, greedy(400));
  for (const Model model : {Model::kSmall, Model::kHead}) {
    std::vector<std::int64_t> steps;
    for (const auto& misses : {std::function<bool(int)>(), {half_of_them}, {all_of_them}}) {
      FakeDrafting drafting{.model = model, .misses = misses};
      FakeEngine fake = with_drafts(drafting);
      check_same(generate(fake.engine, prompt, greedy(400)), expected);
      CHECK(fake.engine.stats().tokens_computed == plain.engine.stats().tokens_computed);
      CHECK(fake.engine.stats().steps + fake.engine.stats().draft_tokens_accepted == 400);
      steps.push_back(fake.engine.stats().steps);
      fake.check_integrity();
    }
    CHECK(steps[0] < 40);
    CHECK(steps[1] < 260);
    CHECK(steps[2] == 400);
  }
}

TEST_CASE("a draft that runs past a stop or a limit ends there, and so does its KV") {
  const auto alphabet = [](FakeBackend& backend) {
    backend.script = [](int position) { return 'A' + position % 50; };
  };
  for (int end = 20; end < 50; ++end) {
    std::vector<RunOptions> endings(3, greedy(100));
    endings[0].max_tokens = end;
    endings[1].stop_token_ids = {'A' + end};
    endings[2].stop = {{static_cast<char>('A' + end - 1), static_cast<char>('A' + end)}};
    for (const RunOptions& options : endings) {
      FakeDrafting none;
      FakeDrafting drafting{.model = Model::kSmall};
      FakeEngine plain = with_drafts(none, 64, alphabet);
      FakeEngine fake = with_drafts(drafting, 64, alphabet);
      const auto twice = [&](Engine& engine) {
        const Node first = start(engine, engine.open_tree(Tokens{1}).node(), options).node();
        return std::pair(first, start(engine, first.append(Tokens{2}).node(), greedy(3)).node());
      };
      const auto [ours, our_next] = twice(fake.engine);
      const auto [theirs, their_next] = twice(plain.engine);
      check_same(ours.output(), theirs.output());
      check_same(our_next.output(), their_next.output());
      CHECK(fake.engine.stats().draft_tokens_accepted > end / 2);
      CHECK(fake.engine.stats().tokens_computed == plain.engine.stats().tokens_computed);
      CHECK(fake.engine.stats().pages_live == plain.engine.stats().pages_live);
    }
  }
}

TEST_CASE("drafts go on in a pool that is full of cached pages, and end with the pool") {
  FakeDrafting drafting{.model = Model::kSmall};
  FakeEngine fake = with_drafts(drafting, 12);
  for (Token first = 0; first < 12; ++first) generate(fake.engine, {first, 1}, greedy(1));
  FakeEngine plain(12);
  const Output output = generate(fake.engine, {99}, greedy(1000));
  check_same(output, generate(plain.engine, {99}, greedy(1000)));
  CHECK(output.finish_reason == FinishReason::kCapacity);
  CHECK(fake.engine.stats().steps < 70);
}

TEST_CASE("suspended runs draft again when they resume") {
  ManualTiers fake(24, 0, 400, {}, 1, {.model = Model::kSmall, .pages = 30});
  FakeEngine plain;
  const std::vector<Prompt> prompts{{{1}}, {{2}}, {{3}}, {{4}}};
  const std::vector<Run> runs = fake.engine.generate(prompts, greedy(500));
  for (int i = 0; i < 4; ++i)
    check_same(fake.finish(runs[i]).output(),
               generate(plain.engine, prompts[i].tokens, greedy(500)));
  const Stats stats = fake.engine.stats();
  CHECK(stats.suspensions > 0);
  CHECK(stats.tokens_computed == 4 * 500);
  CHECK(stats.draft_tokens_accepted > 1500);
}

TEST_CASE("the draft's cache shares a prompt between forks, and frees what is pruned") {
  for (const Model model : {Model::kSmall, Model::kHead}) {
    FakeDrafting drafting{.model = model};
    FakeEngine fake = with_drafts(drafting);
    const Node root = fake.engine.open_tree(some_tokens(20 * kPageTokens)).node();
    start(fake.engine, root, greedy(100)).node().prune();
    const std::int64_t live = fake.engine.stats().draft_pages_live;
    CHECK(live <= 20);
    *drafting.model_rows = 0;
    const Node step = root.append(Tokens{5}).node();
    start(fake.engine, start(fake.engine, step, greedy(100)).node(), greedy(100)).node();
    CHECK(*drafting.model_rows < 20 * kPageTokens);
    CHECK(fake.engine.stats().draft_pages_live >= 20 + 6);
    step.prune();
    CHECK(fake.engine.stats().draft_pages_live <= 20);
    root.close_tree();
    CHECK(fake.engine.stats().draft_pages_live == 0);
  }
}

TEST_CASE(
    "a head starts from the newest positions where features are missing or out of its window") {
  FakeDrafting drafting{.model = Model::kHead, .window = 64};
  FakeEngine fake = with_drafts(drafting);
  int furthest = 0;
  drafting.backend->on_step = [&](const Step& step) {
    for (const Row& row : step.rows) furthest = std::max(furthest, row.position);
  };
  const Tokens prompt = some_tokens(50);
  generate(fake.engine, prompt, greedy(1));
  generate(fake.engine, some_tokens(300, 1), greedy(1));  // It pushes the features out.
  const Stats before = fake.engine.stats();
  const Output output = generate(fake.engine, prompt, greedy(300));
  CHECK(output.usage.cached_tokens == 50);
  CHECK(fake.engine.stats().tokens_computed - before.tokens_computed == 299);
  CHECK(fake.engine.stats().steps - before.steps < 40);
  CHECK(furthest < 64 + draft::DraftTree::kMostVerified);
}

TEST_CASE("the suffix drafter learns a namespace's outputs for that namespace alone") {
  FakeDrafting drafting{.suffix = true};
  FakeEngine fake = with_drafts(drafting);
  const auto accepted_in = [&](const std::string& cache_namespace) {
    const std::int64_t before = fake.engine.stats().draft_tokens_accepted;
    generate(fake.engine, some_tokens(9), greedy(200), 0, cache_namespace);
    return fake.engine.stats().draft_tokens_accepted - before;
  };
  CHECK(accepted_in("A") < 5);
  CHECK(accepted_in("B") < 5);
  CHECK(accepted_in("A") > 120);
  fake.engine.clear_cache();
  CHECK(accepted_in("A") < 5);
}

TEST_CASE(
    "the suffix drafter learns a tree's text, keeps it as it grows, and then forgets the oldest") {
  draft::SuffixDrafter suffix(1 << 24);
  const auto guessed = [&](std::uint64_t tree, const Tokens& text) {
    draft::Context context;
    int right = 0;
    for (const Token token : text) {
      const draft::Candidates evidence = suffix.guess({tree, 0}, context);
      right += evidence.best_token() == token ? 1 : 0;
      context = context.then(token);
    }
    return right;
  };
  suffix.learn_given({1, 0}, {}, some_tokens(100));
  CHECK(guessed(1, some_tokens(100)) > 95);
  CHECK(guessed(2, some_tokens(100)) == 0);
  suffix.learn_given({2, 0}, {}, some_tokens(50'000, 1));
  CHECK(guessed(1, some_tokens(100)) > 95);
  suffix.learn_given({2, 0}, {}, some_tokens(1'000'000, 3));
  suffix.learn_given({2, 0}, {}, some_tokens(100, 2));
  CHECK(guessed(1, some_tokens(100)) == 0);
  CHECK(guessed(2, some_tokens(100, 2)) > 90);
}

// Simulated: plain decoding's time over that with the drafters.
double speedup(FakeDrafting drafting, int branches) {
  std::vector<Prompt> prompts;
  for (int i = 0; i < branches; ++i) prompts.push_back({some_tokens(20, i)});
  const auto time_with = [&](FakeDrafting drafters) {
    drafters.time = std::make_shared<double>();
    drafters.step_time = roofline;
    FakeEngine fake = with_drafts(drafters, 4096, like_a_cpu);
    for (const Run& run : fake.engine.generate(prompts, greedy(600))) run.node();
    return *drafters.time;
  };
  return time_with({}) / time_with(std::move(drafting));
}

TEST_CASE("on a simulated clock, no drafts at any batch cost 3%, and good ones pay") {
  for (const Model model : {Model::kSmall, Model::kHead}) {
    FakeDrafting drafting{
        .suffix = true, .model = model, .pass_share = model == Model::kHead ? 0.05 : 0.25};
    CHECK(speedup(drafting, 1) > 2);
    for (const int branches : {1, 2, 8, 64}) {
      for (const auto& misses : {std::function<bool(int)>(), {half_of_them}, {all_of_them}}) {
        INFO(branches, " branches");
        drafting.misses = misses;
        CHECK(speedup(drafting, branches) > 0.97);
      }
    }
  }
}

TEST_CASE("a draft model that was useless is tried again, and taken back") {
  bool useless = true;
  FakeDrafting drafting{.suffix = true,
                        .model = Model::kSmall,
                        .misses = [&](int) { return useless; },
                        .step_time = roofline,
                        .pass_share = 0.1};
  FakeEngine fake = with_drafts(drafting, 4096, like_a_cpu);
  generate(fake.engine, {0}, greedy(300));
  CHECK(*drafting.model_rows < 60);
  useless = false;
  for (Token first = 1; first < 12; ++first) generate(fake.engine, {first}, greedy(200));
  const std::int64_t before = fake.engine.stats().steps;
  generate(fake.engine, {99}, greedy(200));
  CHECK(fake.engine.stats().steps - before < 50);
}

TEST_CASE("text that repeats rests a good draft model only while it lasts") {
  FakeDrafting drafting{
      .suffix = true, .model = Model::kSmall, .step_time = roofline, .pass_share = 0.2};
  FakeEngine fake = with_drafts(drafting, 4096, like_a_cpu);
  generate(fake.engine, {0}, greedy(1000));
  generate(fake.engine, {0}, greedy(1000));
  *drafting.model_rows = 0;
  generate(fake.engine, {0}, greedy(1000));
  CHECK(*drafting.model_rows < 100);
  const std::int64_t before = fake.engine.stats().steps;
  generate(fake.engine, {1}, greedy(1000));
  CHECK(fake.engine.stats().steps - before < 350);
}

TEST_CASE("a draft model reads a long prompt only for a tree that goes on long enough") {
  FakeDrafting drafting{
      .suffix = true, .model = Model::kSmall, .step_time = roofline, .pass_share = 0.2};
  FakeEngine fake = with_drafts(drafting, 4096, like_a_cpu);
  for (unsigned seed = 0; seed < 4; ++seed)
    generate(fake.engine, some_tokens(2000, seed), greedy(60));
  CHECK(*drafting.model_rows < 100);
  const Node root = fake.engine.open_tree(some_tokens(2000, 9)).node();
  Node node = root;
  for (int step = 0; step < 15; ++step) node = start(fake.engine, node, greedy(60)).node();
  CHECK(fake.engine.stats().draft_tokens_accepted > 300);
}

TEST_CASE("the cost of a row is learned through noise and drift") {
  for (const double ridge : {1.0, 40.0}) {
    const auto truth = [&](int rows) { return std::hypot(1, rows / ridge); };
    draft::StepCost cost(7);
    std::mt19937 random(1);
    for (int step = 0; step < 1000; ++step) {
      const int rows = 1 + below(random, 12);
      cost.record(rows, truth(rows) * (1 + step / 100.0) * (0.95 + below(random, 100) / 1000.0),
                  true);
    }
    CHECK(cost.ratio(12, 1) == doctest::Approx(truth(12) / truth(1)).epsilon(0.1));
    CHECK(cost.seconds(4) == doctest::Approx(truth(4) * 11).epsilon(0.15));
  }
}

TEST_CASE("a guess that may wake more experts starts dear, and its true cost is then learned") {
  ModelCosts costs;
  costs.dense_weights = 1;
  costs.routed_weights = 32;
  costs.chosen_weights = 2;
  CHECK(draft::StepCost(7).ratio(3, 1) < 1.15);
  const double if_independent = costs.weights_read_by(3) / costs.weights_read_by(1);
  CHECK(if_independent == doctest::Approx(2.21).epsilon(0.01));
  CHECK(draft::StepCost(7, costs).ratio(3, 1) == doctest::Approx(if_independent).epsilon(0.03));

  const std::vector<float> chances{0.45F, 0.3F};
  CHECK(draft::SpeculationPolicy(7, {}, false).rows_worth_it(1, chances) == 2);
  CHECK(draft::SpeculationPolicy(7, costs, false).rows_worth_it(1, chances) == 0);

  // Here neighbouring tokens choose much the same experts, so guesses are cheaper than assumed.
  const auto truth = [&](int rows) { return costs.weights_read_by(1 + (rows - 1) / 4.0); };
  draft::StepCost cost(7, costs);
  std::mt19937 random(1);
  for (int step = 0; step < 500; ++step) {
    const int rows = 1 + below(random, 4);
    cost.record(rows, truth(rows) * (0.9 + below(random, 200) / 1000.0), true);
  }
  CHECK(cost.ratio(3, 1) == doctest::Approx(truth(3) / truth(1)).epsilon(0.07));
}

TEST_CASE("a draft model that fails costs a warning, and no run or page") {
  FakeDrafting drafting{.model = Model::kSmall};
  auto* backend = new FakeBackend(64);
  int warnings = 0;
  FakeEngine fake(backend, nullptr, {.on_warning = [&](const std::string&) { ++warnings; }},
                  drafting.make(backend));
  int passes = 0;
  drafting.backend->on_step = [&](const Step&) {
    if (++passes >= 3) throw std::runtime_error("broken");
  };
  FakeEngine plain;
  check_same(generate(fake.engine, some_tokens(30), greedy(50)),
             generate(plain.engine, some_tokens(30), greedy(50)));
  CHECK(warnings == 1);
  CHECK(fake.engine.stats().tokens_recomputed == 0);
  fake.check_integrity();
}

}  // namespace
}  // namespace reasoning_core::test
