#include "fake_backend.h"

namespace reasoning_core::test {
namespace {

using std::chrono::milliseconds;

EngineOptions batches_of(int runs) {
  EngineOptions options;
  options.max_batch = runs;
  return options;
}

TEST_CASE("other branches advance at every step of a 4,096-token append") {
  FakeEngine fake;
  const Node root = fake.engine.open_tree(some_tokens(2000)).node();
  fake.backend->pause();
  const std::vector<Run> others = fake.engine.expand({&root, 1}, 8, {});
  fake.settle();
  const Run append = root.append(some_tokens(4096, 1));
  const Run short_append = root.append(some_tokens(20, 2));
  std::size_t steps = 0;
  while (!ended(append)) {
    fake.step();
    ++steps;
    for (const Run& run : others) REQUIRE(run.output().tokens.size() == steps);
    if (steps == 3) CHECK(ended(short_append));
  }
  CHECK(steps >= 4096 / 128);
  CHECK(steps <= 4096 / 128 + 3);
}

TEST_CASE("33 children finish in waves when a batch holds 4, and 0 children is an error") {
  FakeEngine fake(4096, batches_of(4));
  FakeEngine roomy;
  fake.backend->on_step = [](const Step& step) { CHECK(step.samples.size() <= 4); };
  const Tokens prompt = some_tokens(40);
  const Node root = fake.engine.open_tree(prompt).node();
  const std::vector<Node> children = expand(fake.engine, root, 33, for_tokens(6));
  REQUIRE(children.size() == 33);
  for (std::size_t i = 0; i < children.size(); ++i) {
    CHECK(children[i].output().tokens == generate(roomy.engine, prompt, for_tokens(6), i).tokens);
  }
  CHECK(error_of([&] { expand(fake.engine, root, 0, {}); }) == ErrorCode::kArgument);
}

TEST_CASE("eight runs of 40 pages finish in a pool of 64, without thrashing") {
  constexpr int kLength = 40 * kPageTokens;
  FakeEngine tight(64);
  FakeEngine roomy;
  std::vector<Prompt> prompts;
  for (Token i = 0; i < 8; ++i) prompts.push_back({{i}});
  const std::vector<Run> runs = tight.engine.generate(prompts, for_tokens(kLength));
  const std::vector<Run> expected = roomy.engine.generate(prompts, for_tokens(kLength));
  for (int i = 0; i < 8; ++i)
    CHECK(runs[i].node().output().logprobs == expected[i].node().output().logprobs);
  const Stats stats = tight.engine.stats();
  CHECK(stats.suspensions > 0);
  CHECK(stats.suspensions < 40);
  CHECK(stats.tokens_recomputed > 0);
  CHECK(stats.tokens_recomputed < 8 * kLength);
  CHECK(stats.tokens_computed - stats.tokens_recomputed == 8 * kLength);
  CHECK(stats.pages_live == 0);
}

TEST_CASE("what can never fit is refused, and what outgrows its room returns what it has") {
  FakeEngine small_pool(2);
  CHECK_THROWS_WITH(submit(small_pool.engine, some_tokens(65), {}),
                    doctest::Contains("65 tokens, but the whole KV cache holds 64"));
  const Output full = generate(small_pool.engine, some_tokens(60), {});
  CHECK(full.finish_reason == FinishReason::kCapacity);
  CHECK(full.tokens.size() == 5);

  FakeEngine short_context(64, {}, byte_vocabulary(), 50);
  CHECK(error_of([&] { submit(short_context.engine, some_tokens(51), {}); }) ==
        ErrorCode::kCapacity);
  const Output last = generate(short_context.engine, some_tokens(44), {});
  CHECK(last.finish_reason == FinishReason::kLength);
  CHECK(last.tokens.size() == 6);
}

TEST_CASE("cancelling while queued, prefilling or decoding leaves no page live") {
  for (const int steps : {0, 2, 12}) {
    FakeEngine fake(4096, batches_of(1));
    const Node root = fake.engine.open_tree(some_tokens(40)).node();
    const std::int64_t before = fake.engine.stats().pages_live;
    fake.backend->pause();
    const Run request = submit(fake.engine, some_tokens(600, 1), {});
    const Run branch = start(fake.engine, root, {});
    for (int i = 0; i < steps; ++i) fake.step();
    request.cancel();
    for (int i = 0; i < 5 * steps; ++i) fake.step();
    branch.cancel();
    CHECK(request.output().finish_reason == FinishReason::kCancelled);
    CHECK(request.output().tokens.empty() == (steps < 12));
    CHECK(fake.engine.stats().pages_live == before);
    fake.backend->resume();
    const Node resumed = expand(fake.engine, branch.node(), 1, for_tokens(1))[0];
    CHECK(resumed.output().tokens[0] ==
          FakeBackend::expected_token(branch.node().path_tokens(), 7, 0, 256));
  }
}

TEST_CASE("priority goes first, but not for ever") {
  FakeEngine fake(4096, batches_of(1));
  fake.backend->pause();
  const Run patient = submit(fake.engine, {1}, for_tokens(5));
  fake.settle();
  RunOptions urgent = for_tokens(100);
  urgent.priority = 1;
  int overtaken = 0;
  for (; !ended(patient); ++overtaken) {
    REQUIRE(overtaken < 20);
    const Run run = submit(fake.engine, {2}, urgent);
    while (!run.wait(milliseconds(0), 98)) fake.step();
  }
  CHECK(overtaken > 5);
}

TEST_CASE("a tree's priority covers all of its work") {
  FakeEngine fake(4096, batches_of(1));
  fake.backend->pause();
  const Run ordinary = submit(fake.engine, {1}, for_tokens(500));
  const auto finish = [&](const Run& run) {
    while (!ended(run)) fake.step();
    return run;
  };
  const Node root = finish(fake.engine.open_tree(some_tokens(9), "", 1)).node();
  finish(root.append(some_tokens(9)));
  finish(root.score(some_tokens(9)));
  finish(root.next_logprobs());
  CHECK(!ended(ordinary));
}

TEST_CASE("a step that fails ends its runs with an error, and its KV is never used") {
  FakeEngine fake;
  const Tokens prompt = some_tokens(100);
  const Node root = fake.engine.open_tree(prompt).node();
  int steps = 0;
  fake.backend->on_step = [&](const Step&) {
    if (++steps == 4) throw std::bad_alloc();
  };
  const Run run = start(fake.engine, root, for_tokens(10));
  CHECK(error_of([&] { run.node(); }) == ErrorCode::kInternal);
  CHECK(run.output().tokens.size() == 3);
  FakeEngine fresh;
  CHECK(expand(fake.engine, root, 1, for_tokens(10))[0].output().logprobs ==
        generate(fresh.engine, prompt, for_tokens(10)).logprobs);
  fake.check_integrity();
}

}  // namespace
}  // namespace reasoning_core::test
