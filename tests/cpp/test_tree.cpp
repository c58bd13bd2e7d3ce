#include <poll.h>

#include <atomic>
#include <thread>

#include "fake_backend.h"

namespace reasoning_core::test {
namespace {

TEST_CASE("a fork before, at and after a page boundary equals a fresh run") {
  for (const int length :
       {2 * kPageTokens - 1, 2 * kPageTokens, 2 * kPageTokens + 1, 2 * kPageTokens + 2}) {
    FakeEngine fake;
    const Tokens prompt = some_tokens(length);
    const Node root = fake.engine.open_tree(prompt).node();
    const std::vector<Node> children = expand(fake.engine, root, 4, for_tokens(5));
    CHECK(fake.engine.stats().pages_copied <= 3);
    for (int i = 0; i < 3; ++i) children[i].prune();
    expand(fake.engine, root, 3, for_tokens(40, 99));  // Writes over the freed slots.
    const Node grandchild = start(fake.engine, children[3], for_tokens(40), 3).node();
    FakeEngine fresh;
    CHECK(grandchild.path_tokens() ==
          joined(prompt, generate(fresh.engine, prompt, for_tokens(45), 3).tokens));
  }
}

TEST_CASE("64 branches compute and store their prompt once, and pruning returns their pages") {
  FakeEngine fake;
  const Node root = fake.engine.open_tree(some_tokens(2000)).node();
  const Stats before = fake.engine.stats();
  CHECK(before.pages_live == pages_for(2000));
  const std::vector<Node> children = expand(fake.engine, root, 64, for_tokens(8));
  const Stats grown = fake.engine.stats();
  CHECK(grown.tokens_computed <= 2000 + 64 * 7);
  CHECK(grown.pages_live > before.pages_live + 50);
  CHECK(grown.pages_live < before.pages_live + 64);
  for (const Node& child : children) child.prune();
  CHECK(fake.engine.stats().pages_live == before.pages_live);
  CHECK(fake.engine.stats().pages_free == before.pages_free);
}

TEST_CASE("siblings that are equal so far share their row and their pages") {
  FakeEngine fake;
  fake.backend->alphabet = 1;
  const Node root = fake.engine.open_tree(some_tokens(10)).node();
  fake.backend->on_step = [](const Step& step) {
    CHECK(step.rows.size() == 1);
    CHECK(step.samples.size() == 16);
  };
  expand(fake.engine, root, 16, for_tokens(50));
  CHECK(fake.engine.stats().pages_live == 2);
  CHECK(fake.engine.stats().pages_copied == 0);
}

TEST_CASE("appends that arrive together compute what they share once, in either order") {
  for (const auto& [first, second] : {std::pair(3, 12), std::pair(12, 3)}) {
    for (const int chunk : {4, 128}) {
      FakeEngine fake(64, {.prefill_chunk = chunk});
      const Node root = fake.engine.open_tree(some_tokens(5)).node();
      const Tokens shared = some_tokens(8, 1);
      fake.engine.pause();
      // The first goes on in the root's own page, and the second in a copy of it.
      const Run runs[] = {root.append(joined(shared, some_tokens(first, 2))),
                          root.append(joined(shared, some_tokens(second, 3)))};
      const Run other = root.append(Tokens(2, 0));
      fake.engine.resume();
      other.node();
      for (const Run& run : runs) run.node();
      CHECK(fake.engine.stats().tokens_computed == 5 + 8 + (first - 1) + (second - 1) + 1);
      for (const Run& run : runs) {
        const Node node = run.node();
        CHECK(node.score(Tokens{1}).values().front() ==
              FakeBackend::expected_logprob(node.path_tokens(), 1));
      }
    }
  }
}

TEST_CASE("prompts that arrive together compute what they share once, to the token") {
  FakeEngine fake;
  std::vector<Prompt> prompts;
  for (Token i = 0; i < 10; ++i) prompts.push_back({joined(some_tokens(45), {i, i, i})});
  for (const Run& run : fake.engine.generate(prompts, for_tokens(1))) run.node();
  CHECK(fake.engine.stats().tokens_computed == 45 + 10 * 3);
}

TEST_CASE("prompts and output are reused within a namespace and not outside it") {
  FakeEngine fake;
  const Tokens prompt = some_tokens(70);
  const Output first = generate(fake.engine, prompt, for_tokens(30), 0, "a");
  CHECK(first.usage.cached_tokens == 0);
  CHECK(fake.engine.stats().pages_live == 0);
  CHECK(generate(fake.engine, prompt, for_tokens(30), 0, "b").usage.cached_tokens == 0);
  const Tokens longer = joined(joined(prompt, first.tokens), {1, 2});
  CHECK(generate(fake.engine, longer, for_tokens(1), 0, "a").usage.cached_tokens == 99);
  fake.engine.clear_cache();
  CHECK(fake.engine.stats().pages_free == 4096);
  CHECK(generate(fake.engine, prompt, for_tokens(1), 0, "a").usage.cached_tokens == 0);
}

TEST_CASE("eviction takes the least recently used, and idle nodes' pages last") {
  FakeEngine fake(8);
  const auto hits = [&](unsigned seed) {
    return generate(fake.engine, some_tokens(2 * kPageTokens, seed), for_tokens(1))
        .usage.cached_tokens;
  };
  const Node idle = fake.engine.open_tree(some_tokens(2 * kPageTokens, 100)).node();
  for (const unsigned seed : {1, 2, 3, 1, 4}) hits(seed);
  CHECK(hits(1) == 2 * kPageTokens);
  CHECK(hits(3) == 2 * kPageTokens);
  CHECK(hits(2) == 0);
  CHECK(fake.engine.stats().pages_live == 2);

  generate(fake.engine, some_tokens(8 * kPageTokens, 5), for_tokens(1));
  CHECK(fake.engine.stats().pages_live == 0);
  CHECK(expand(fake.engine, idle, 1, for_tokens(1))[0].output().tokens[0] ==
        FakeBackend::expected_token(idle.path_tokens(), 7, 0, 256));
  CHECK(fake.engine.stats().tokens_recomputed == 2 * kPageTokens - 1);
}

TEST_CASE("pruning leaves cached what another request has used") {
  FakeEngine fake;
  const Tokens prompt = some_tokens(100);
  generate(fake.engine, prompt, for_tokens(1));
  fake.engine.open_tree(joined(prompt, some_tokens(200, 1))).node().prune();
  CHECK(fake.engine.stats().pages_cached == pages_for(100));
  CHECK(generate(fake.engine, prompt, for_tokens(1)).usage.cached_tokens == 100);
}

TEST_CASE("pruning frees a run's pages however the run ended") {
  FakeEngine fake;
  const Node root = fake.engine.open_tree(some_tokens(kPageTokens + 1)).node();
  const Node middle = root.append(some_tokens(50, 1)).node();
  fake.backend->pause();
  const Run run = start(fake.engine, middle, for_tokens(200));
  for (int i = 0; i < 150; ++i) fake.step();
  SUBCASE("still running") {}
  SUBCASE("cancelled") { run.cancel(); }
  SUBCASE("cancelled and continued") {
    run.cancel();
    fake.backend->resume();
    expand(fake.engine, run.node(), 2, for_tokens(40));
  }
  SUBCASE("finished") {
    fake.backend->resume();
    run.node();
  }
  middle.prune();
  CHECK(fake.engine.stats().pages_free == 4096 - 1);
}

TEST_CASE("pruned and closed nodes can be read but not continued") {
  FakeEngine fake;
  const Node root = fake.engine.open_tree(some_tokens(5)).node();
  const Node child = expand(fake.engine, root, 1, for_tokens(3))[0];
  SUBCASE("pruned") { root.prune(); }
  SUBCASE("closed") { root.close_tree(); }
  SUBCASE("the engine closed") { fake.engine.close(); }
  child.prune();
  CHECK(child.path_tokens().size() == 8);
  const Tokens more{1};
  CHECK(error_of([&] { start(fake.engine, child, {}); }) == ErrorCode::kState);
  CHECK(error_of([&] { child.append(more); }) == ErrorCode::kState);
  CHECK(error_of([&] { child.score(more); }) == ErrorCode::kState);
  CHECK(error_of([&] { child.at(1); }) == ErrorCode::kState);
  CHECK(fake.engine.stats().pages_live == 0);
}

TEST_CASE("a deep chain is built, pruned and destroyed without recursion") {
  FakeEngine fake;
  const Node root = fake.engine.open_tree(Tokens{1}).node();
  Node leaf = root;
  for (int depth = 0; depth < 10'000; ++depth) leaf = leaf.append(Tokens{2}).node();
  CHECK(leaf.path_tokens().size() == 10'001);
  root.prune();
  CHECK(leaf.pruned());
  CHECK(fake.engine.stats().pages_free == 4096);
}

TEST_CASE("a notifier is readable when a run has moved on") {
  FakeEngine fake;
  fake.backend->pause();
  const auto notifier = std::make_shared<Notifier>();
  const auto readable = [&] {
    pollfd request{notifier->fd(), POLLIN, 0};
    return ::poll(&request, 1, 0) == 1;
  };
  const Run run = submit(fake.engine, {1}, for_tokens(2));
  run.notify(notifier, 10, 0);
  run.notify(notifier, 20);
  for (const std::uint64_t key : {10, 20}) {
    CHECK(!readable());
    fake.step();
    CHECK(readable());
    CHECK(notifier->take() == std::vector{key});
  }
}

TEST_CASE("a request's snapshot cannot be continued, which would end the request") {
  FakeEngine fake(24);
  fake.backend->pause();
  const Run run = submit(fake.engine, some_tokens(5), for_tokens(9), 0, {});
  const Node snapshot = run.snapshot();
  CHECK(error_of([&] { snapshot.score(some_tokens(2)); }) == ErrorCode::kState);
  CHECK(error_of([&] { fake.engine.expand({&snapshot, 1}, 1, for_tokens(1)); }) ==
        ErrorCode::kState);
  fake.backend->resume();
  CHECK(run.node().output().tokens.size() == 9);
}

TEST_CASE("threads share one engine, and it closes under them") {
  FakeEngine fake(24);
  std::atomic<int> rounds{0};
  const auto work = [&](unsigned seed) {
    while (true) {
      const Tokens prompt = some_tokens(50, seed % 2);
      const Node root = fake.engine.open_tree(prompt).node();
      const std::vector<Run> runs = fake.engine.expand({&root, 1}, 3, for_tokens(40, seed));
      runs[1].cancel();
      runs[2].snapshot().prune();
      const Output output = runs[0].node().output();
      if (output.finish_reason != FinishReason::kLength) continue;
      CHECK(output.logprobs[0] == FakeBackend::expected_logprob(prompt, output.tokens[0]));
      CHECK(root.score(output.tokens).values() == output.logprobs);
      ++rounds;
    }
  };
  std::vector<std::thread> threads;
  for (unsigned seed = 0; seed < 6; ++seed) {
    threads.emplace_back([&, seed] { CHECK(error_of([&] { work(seed); }) == ErrorCode::kState); });
  }
  while (rounds < 200) std::this_thread::yield();
  fake.engine.close();
  for (std::thread& thread : threads) thread.join();
  CHECK(fake.engine.stats().pages_free == 24);
}

}  // namespace
}  // namespace reasoning_core::test
