// What a model with windows or recurrent states holds, and what it has to replay.
#include "base/clock.h"
#include "manual_tiers.h"
#include "memory_store.h"
#include "schedule/step_parts.h"

namespace reasoning_core::test {
namespace {

// A state takes as many slots as in Qwen3.5-27B, and a window reaches as far as gpt-oss's.
constexpr PartSizes kRecurrent{.recent_slots = 29, .state_slots = 74};
constexpr PartSizes kWindowed{.recent_slots = 1, .window_pages = 4};

FakeEngine engine_with(PartSizes parts, int slots = 20'000, const EngineOptions& options = {}) {
  return {new FakeBackend(slots, 0, parts), nullptr, options};
}

PartSizes each_kind() {
  PartSizes parts;
  SUBCASE("a recurrent state") { parts = kRecurrent; }
  SUBCASE("a window") { parts = kWindowed; }
  return parts;
}

std::int64_t slots_in_use(const Engine& engine) {
  return engine.stats().pages_live + engine.stats().pages_cached;
}

template <class Work>
std::int64_t rows_replayed_by(const Engine& engine, const Work& work) {
  const std::int64_t before = engine.stats().tokens_replayed;
  work();
  return engine.stats().tokens_replayed - before;
}

TEST_CASE("a running branch holds one state and one page of records, however long it is") {
  FakeEngine fake = engine_with(kRecurrent);
  fake.backend->pause();
  const Run run = submit(fake.engine, some_tokens(700), for_tokens(600));
  std::int64_t most = 0;
  while (fake.step()) {
    const int pages = pages_for(700 + static_cast<int>(fake.engine.stats().tokens_generated));
    most = std::max(most, fake.engine.stats().pages_live - pages);
  }
  CHECK(most == kRecurrent.state_slots + kRecurrent.recent_slots);
  CHECK(fake.engine.stats().tokens_replayed == 0);
  check_output(some_tokens(700), run.node().output());
}

TEST_CASE("64 idle siblings hold one state, and a prune frees the states below it") {
  FakeEngine fake = engine_with(kRecurrent);
  const Node root = fake.engine.open_tree(some_tokens(3 * kPageTokens + 10)).node();
  const std::vector<Node> siblings = expand(fake.engine, root, 64, for_tokens(12));
  const std::int64_t kv = fake.engine.stats().pages_live;
  CHECK(kv > 50);
  // The last of them to end keeps its records too.
  CHECK(slots_in_use(fake.engine) - kv == kRecurrent.state_slots + kRecurrent.recent_slots);

  const Node deeper = start(fake.engine, siblings[0], for_tokens(100)).node();
  CHECK(fake.engine.stats().pages_cached == 2 * kRecurrent.state_slots + kRecurrent.recent_slots);
  deeper.prune();
  CHECK(fake.engine.stats().pages_cached == kRecurrent.state_slots);
}

TEST_CASE("pages that have left the window are given back") {
  FakeEngine fake = engine_with(kWindowed);
  const Node root = fake.engine.open_tree(some_tokens(100)).node();
  start(fake.engine, root, for_tokens(15'900)).node();
  // Full attention would take a slot of each kind for each page.
  CHECK(static_cast<double>(slots_in_use(fake.engine)) / (2 * pages_for(16'000)) < 0.53);
}

TEST_CASE("a node's expansion replays at most one page, once for all its children") {
  FakeEngine fake = engine_with(each_kind());
  Node node = fake.engine.open_tree(some_tokens(200)).node();
  for (int turn = 0; turn < 70; ++turn) {
    const Node parent = node;
    CHECK(rows_replayed_by(fake.engine, [&] {
            node = expand(fake.engine, parent, 5, for_tokens(33))[3];
          }) <= kPageTokens);
    check_output(parent.path_tokens(), node.output(), 3);
  }
  CHECK(fake.engine.stats().tokens_recomputed == 0);
}

TEST_CASE("a run that goes on from where the last one ended replays nothing") {
  FakeEngine fake = engine_with(each_kind());
  Node node = fake.engine.open_tree(some_tokens(200)).node();
  for (int turn = 0; turn < 40; ++turn) node = start(fake.engine, node, for_tokens(5)).node();
  CHECK(fake.engine.stats().tokens_replayed == 0);
}

TEST_CASE("a chat's next turn replays at most one page, with or without the last thought") {
  const PartSizes parts = each_kind();
  for (int length = 300; length <= 300 + kPageTokens; ++length) {
    INFO("a prompt of ", length);
    FakeEngine fake = engine_with(parts);
    const Tokens prompt = some_tokens(length);
    const Output reply = generate(fake.engine, prompt, for_tokens(150));
    // A template that drops the thought drops the prompt's opening marker too.
    for (const Tokens& kept :
         {joined(prompt, reply.tokens), prompt, Tokens(prompt.begin(), prompt.end() - 3)}) {
      const Tokens next = joined(kept, some_tokens(40, 1));
      CHECK(rows_replayed_by(fake.engine, [&] {
              check_output(next, generate(fake.engine, next, for_tokens(2)));
            }) <= kPageTokens);
    }
  }
}

TEST_CASE("the second prompt that parts from a common start leaves a checkpoint for the third") {
  FakeEngine fake = engine_with(each_kind());
  const auto ask = [&](unsigned question) {
    const Tokens prompt = joined(some_tokens(1000), some_tokens(300, question));
    return rows_replayed_by(
        fake.engine, [&] { check_output(prompt, generate(fake.engine, prompt, for_tokens(2))); });
  };
  ask(1);
  CHECK(ask(2) == 1000);
  CHECK(ask(3) == 1000 % kPageTokens);
}

TEST_CASE("backtracking anywhere in a long thought replays at most 4,096 rows") {
  FakeEngine fake = engine_with(each_kind());
  const Node root = fake.engine.open_tree(some_tokens(50)).node();
  const Node thought = root.append(some_tokens(32'000, 1)).node();
  std::int64_t most = 0;
  for (const int length : {51, 4096, 4097, 4098, 8192, 20'000, 28'672, 32'049}) {
    const Node earlier = thought.at(length - 50);
    most = std::max(most, rows_replayed_by(fake.engine, [&] {
                      check_output(earlier.path_tokens(),
                                   start(fake.engine, earlier, for_tokens(2)).node().output());
                    }));
  }
  CHECK(most > 3900);
  CHECK(most <= kPagesBetweenCheckpoints * kPageTokens);
}

TEST_CASE("a full pool gives up idle nodes' checkpoints before those that bound a replay") {
  const PartSizes parts = each_kind();
  const int branch = parts.slots_for(8) + parts.spare_slots();
  FakeEngine fake = engine_with(parts, pages_for(11'000) + 3 * branch);
  const Node thought =
      fake.engine.open_tree(some_tokens(50)).node().append(some_tokens(9000, 1)).node();
  Node node = thought;
  for (int turn = 0; turn < 50; ++turn) node = start(fake.engine, node, for_tokens(33)).node();
  CHECK(fake.engine.stats().pages_evicted > 0);
  CHECK(rows_replayed_by(fake.engine, [&] {
          start(fake.engine, thought.at(8500), for_tokens(1)).node();
        }) < 400);
}

TEST_CASE("siblings that wait for a place do not lose their parent's state to those that ended") {
  EngineOptions options;
  options.max_batch = 4;
  FakeEngine fake = engine_with(kRecurrent, 400 + 12 * kRecurrent.spare_slots(), options);
  const Node root = fake.engine.open_tree(some_tokens(50)).node();
  const Node parent = start(fake.engine, root, for_tokens(3000)).node();
  CHECK(rows_replayed_by(fake.engine, [&] { expand(fake.engine, parent, 48, for_tokens(80)); }) <=
        48 * kPageTokens);
  CHECK(fake.engine.stats().pages_evicted > 0);
}

TEST_CASE("siblings that fold in the same step take turns, and spare the state that others await") {
  for (const int branches : {12, 20, 40}) {
    INFO("room for ", branches, " branches");
    FakeEngine fake = engine_with(kRecurrent, 400 + branches * kRecurrent.spare_slots());
    const Node root = fake.engine.open_tree(some_tokens(50)).node();
    const Node parent = start(fake.engine, root, for_tokens(3000)).node();
    CHECK(rows_replayed_by(fake.engine, [&] { expand(fake.engine, parent, 48, for_tokens(80)); }) <=
          2 * kPageTokens);
    CHECK(fake.engine.stats().suspensions == 0);
  }
}

TEST_CASE("admission counts the states of prompts that are still being read") {
  EngineOptions options;
  options.prefill_chunk = 64;
  FakeEngine fake = engine_with(kRecurrent, 20 * kRecurrent.spare_slots(), options);
  fake.backend->pause();
  std::vector<Run> runs;
  for (unsigned seed = 0; seed < 60; ++seed)
    runs.push_back(submit(fake.engine, some_tokens(200, seed), for_tokens(30)));
  fake.backend->resume();
  for (const Run& run : runs) run.node();
  CHECK(fake.engine.stats().suspensions == 0);
}

TEST_CASE("a probe's detour costs its run at most one page of replay") {
  FakeEngine fake = engine_with(each_kind());
  fake.backend->alphabet = 60;
  RunOptions options = for_tokens(900);
  options.thinking.open = Tokens{};
  options.thinking.close = Tokens{'>'};
  options.governors = {AnswerProbe{some_tokens(70), 200, 9, 3}};
  const Output output = generate(fake.engine, some_tokens(300), options);
  CHECK(output.usage.probe_tokens > 0);
  CHECK(fake.engine.stats().tokens_replayed <= 4 * kPageTokens);
  const Tokens before_last(output.tokens.begin(), output.tokens.end() - 1);
  CHECK(output.logprobs.back() ==
        FakeBackend::expected_logprob(joined(some_tokens(300), before_last), output.tokens.back()));
}

TEST_CASE(
    "runs whose states do not all fit take turns, and lose nothing if there is a lower tier") {
  const PartSizes parts = each_kind();
  const int alone = parts.slots_for(10) + parts.spare_slots();
  ManualTiers fake(2 * alone, 0, 40 * alone, {}, 1, {}, parts);
  std::vector<Prompt> prompts;
  for (unsigned i = 0; i < 8; ++i) prompts.push_back({some_tokens(20, i)});
  const std::vector<Run> runs = fake.engine.generate(prompts, for_tokens(280));
  for (std::size_t i = 0; i < runs.size(); ++i)
    check_output(prompts[i].tokens, fake.finish(runs[i]).output());
  const Stats stats = fake.engine.stats();
  CHECK(stats.suspensions > 0);
  CHECK(stats.tokens_replayed <= stats.suspensions * kPageTokens);
}

TEST_CASE("another engine starts from a published checkpoint, and replays at most one page") {
  const PartSizes parts = each_kind();
  const auto store = std::make_shared<MemoryStore>();
  const auto connected = [&] {
    auto* backend = new FakeBackend(2000, 0, parts);
    auto storage = open_storage(*backend);
    const Warn quiet = [](const std::string&) {};
    storage->connect_remote(*backend, store, {}, {60, 60, seconds_now, quiet}, quiet);
    return FakeEngine(backend, std::move(storage));
  };
  const Tokens prompt = some_tokens(1000);
  FakeEngine worker = connected();
  CHECK(worker.engine.prefill(prompt).values().front() == 992);
  FakeEngine decoder = connected();
  check_output(prompt, generate(decoder.engine, prompt, for_tokens(3)));
  CHECK(decoder.engine.stats().tokens_computed == 8 + 2);
  CHECK(decoder.engine.stats().tokens_replayed == 0);
}

}  // namespace
}  // namespace reasoning_core::test
