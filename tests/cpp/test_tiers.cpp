// Where pages go and who runs, with transfers that the test ends by hand.
#include "manual_tiers.h"

namespace reasoning_core::test {
namespace {

struct Below {
  int host_pages, disk_pages;
};
constexpr Below kTiers[] = {{400, 0}, {0, 400}, {10, 400}};

Tokens pages_of_tokens(int pages, unsigned seed = 0) {
  return some_tokens(pages * kPageTokens, seed);
}

std::int64_t on_device(ManualTiers& fake) {
  fake.finish_all_transfers();
  return fake.engine.stats().device_bytes / kPageAlignment;
}

TEST_CASE("eight runs of 40 pages finish in a pool of 64, and nothing is computed twice") {
  for (const auto [host_pages, disk_pages] : kTiers) {
    ManualTiers fake(64, host_pages, disk_pages);
    std::vector<Prompt> prompts;
    for (Token i = 0; i < 8; ++i) prompts.push_back({{i}});
    const std::vector<Run> runs = fake.engine.generate(prompts, for_tokens(40 * kPageTokens));
    for (Token i = 0; i < 8; ++i) check_output({i}, fake.finish(runs[i]).output());
    fake.finish_all_transfers();
    const Stats stats = fake.engine.stats();
    CHECK(stats.suspensions > 0);
    CHECK(stats.suspensions < 40);
    CHECK(stats.host_hits + stats.disk_hits > 0);
    CHECK(stats.tokens_computed == 8 * 40 * kPageTokens);
    CHECK(stats.pages_live + stats.transfers_pending == 0);
  }
}

TEST_CASE("a branch goes on past the device with its recent pages there, and ends past the host") {
  for (const int device_pages : {1, 16}) {
    ManualTiers fake(device_pages, 2 * device_pages + 1, 0);
    const int capacity = (3 * device_pages + 1) * kPageTokens;
    int reads_on_host = 0;
    fake.backend->on_step = [&](const Step& step) {
      for (const Row& row : step.rows) CHECK(step.pages[row.page].slot < device_pages);
      reads_on_host +=
          std::ranges::max(step.pages, {}, &StepPage::slot).slot >= device_pages ? 1 : 0;
    };
    const Tokens prompt = pages_of_tokens(device_pages + 1);
    const Output output = fake.finish(submit(fake.engine, prompt, {})).output();
    check_output(prompt, output);
    CHECK(output.finish_reason == FinishReason::kCapacity);
    CHECK(count_of(prompt) + count_of(output.tokens) == capacity + 1);
    CHECK(reads_on_host >= count_of(output.tokens));
    CHECK(fake.engine.stats().tokens_recomputed == 0);
    CHECK(error_of([&] { submit(fake.engine, some_tokens(capacity + 1), {}); }) ==
          ErrorCode::kCapacity);
  }
}

TEST_CASE("branches under a prompt longer than the device share their steps") {
  ManualTiers fake(64, 100, 0);
  const Node root = fake.finish(fake.engine.open_tree(pages_of_tokens(90)));
  const std::int64_t before = fake.engine.stats().steps;
  for (const Run& run : fake.engine.expand({&root, 1}, 3, for_tokens(20))) fake.finish(run);
  CHECK(fake.engine.stats().steps - before < 30);
}

TEST_CASE("a step does not wait for another run's restore, and an urgent request gets its room") {
  for (const auto [host_pages, disk_pages] : kTiers) {
    ManualTiers fake(32, host_pages, disk_pages);
    const Node parked = fake.finish(fake.engine.open_tree(pages_of_tokens(20)));
    parked.offload();
    REQUIRE(on_device(fake) == 0);

    const auto carry = std::exchange(fake.while_settling, [] {});
    const Run slow = start(fake.engine, parked, for_tokens(3));
    fake.finish(submit(fake.engine, {1}, for_tokens(40)));
    CHECK(fake.transfers_under_way(Route::kToDevice) + fake.transfers_under_way(Route::kFromDisk) ==
          20);
    CHECK(slow.output().tokens.empty());

    RunOptions urgent = for_tokens(5);
    urgent.priority = 1;
    const Run large = submit(fake.engine, pages_of_tokens(30, 1), urgent);
    fake.while_settling = carry;
    check_output(pages_of_tokens(30, 1), fake.finish(large).output());
    check_output(parked.path_tokens(), fake.finish(slow).output());
    CHECK(fake.engine.stats().tokens_recomputed == 0);
  }
}

TEST_CASE("a fork in the middle of a page that has gone down computes only its own tokens") {
  for (const auto [host_pages, disk_pages] : kTiers) {
    ManualTiers fake(8, host_pages, disk_pages);
    Tokens prompt = some_tokens(2 * kPageTokens + 25);
    const Node parked = fake.finish(fake.engine.open_tree(prompt));
    parked.offload();
    REQUIRE(on_device(fake) == 0);
    const std::int64_t before = fake.engine.stats().tokens_computed;
    prompt.resize(2 * kPageTokens + 21);
    prompt.back() ^= 1;
    check_output(prompt, fake.finish(submit(fake.engine, prompt, for_tokens(1))).output());
    CHECK(fake.engine.stats().tokens_computed - before == 1);
  }
}

TEST_CASE("a page that is pruned during its read does not lend its slot until the read ends") {
  for (const auto [host_pages, disk_pages] : kTiers) {
    ManualTiers fake(8, host_pages, disk_pages);
    const Node doomed = fake.finish(fake.engine.open_tree(pages_of_tokens(4)));
    doomed.offload();
    fake.finish_all_transfers();
    const auto carry = std::exchange(fake.while_settling, [] {});
    const Run restore = start(fake.engine, doomed, {});
    await_condition([&] {
      return fake.transfers_under_way(Route::kToDevice) +
                 fake.transfers_under_way(Route::kFromDisk) >=
             4;
    });
    fake.check_integrity();
    doomed.prune();
    fake.check_integrity();
    const Run next = submit(fake.engine, some_tokens(9, 1), for_tokens(200));
    for (int step = 0; step < 100; ++step) fake.step();
    fake.while_settling = carry;
    check_output(some_tokens(9, 1), fake.finish(next).output());
    fake.check_integrity();
  }
}

TEST_CASE("cancelling at any moment, moving or suspended, leaves no page live and no transfer") {
  for (const auto [host_pages, disk_pages] : kTiers) {
    std::int64_t suspensions = 0;
    for (int steps = 0; steps < 400; steps += 23) {
      ManualTiers fake(12, host_pages, disk_pages, {}, steps);
      std::vector<Run> runs;
      for (int i = 0; i < 4; ++i)
        runs.push_back(submit(fake.engine, some_tokens(40, i), for_tokens(150)));
      for (int step = 0; step < steps; ++step) fake.step();
      for (const Run& run : runs) run.cancel();
      CHECK(fake.engine.stats().pages_live == 0);
      fake.backend->resume();
      fake.finish_all_transfers();
      fake.check_integrity();
      suspensions += fake.engine.stats().suspensions;
    }
    CHECK(suspensions > 0);
  }
}

TEST_CASE("one prompt in namespaces A, B, A is a miss, a miss and a hit, in every tier") {
  for (const auto [host_pages, disk_pages] : {Below{0, 0}, kTiers[0], kTiers[1]}) {
    const bool tiered = host_pages + disk_pages > 0;
    ManualTiers fake(tiered ? 6 : 64, host_pages, disk_pages);
    std::vector<int> cached;
    for (const char* name : {"A", "B", "A"}) {
      const Run run = submit(fake.engine, pages_of_tokens(5), for_tokens(1), 0, name);
      cached.push_back(fake.finish(run).output().usage.cached_tokens);
      fake.finish_all_transfers();
    }
    CHECK(cached == std::vector{0, 0, 5 * kPageTokens});
    const Stats stats = fake.engine.stats();
    CHECK((host_pages > 0   ? stats.host_hits
           : disk_pages > 0 ? stats.disk_hits
                            : stats.device_hits) > 0);
  }
}

TEST_CASE("idle branches sink before their shared prefix, and pinned ones last") {
  ManualTiers fake(32, 100, 0, {.prefill_chunk = 32});
  const Node root = fake.finish(fake.engine.open_tree(pages_of_tokens(8)));
  const Node kept = fake.finish(root.append(pages_of_tokens(6, 1)));
  kept.pin();
  for (int i = 2; i < 9; ++i) fake.finish(root.append(pages_of_tokens(6, i)));
  fake.finish(submit(fake.engine, pages_of_tokens(14, 9), for_tokens(1)));
  CHECK(fake.engine.stats().host_bytes > 0);
  const std::int64_t hits = fake.engine.stats().host_hits;
  fake.finish(start(fake.engine, kept, for_tokens(1)));
  CHECK(fake.engine.stats().host_hits == hits);
}

TEST_CASE("offload sends down only a branch's own pages, and prefetch brings them back") {
  for (const auto [host_pages, disk_pages] : kTiers) {
    ManualTiers fake(64, host_pages, disk_pages);
    const Node root = fake.finish(fake.engine.open_tree(joined(pages_of_tokens(8), {1})));
    const Node first = fake.finish(root.append(pages_of_tokens(6, 1)));
    fake.finish(root.append(pages_of_tokens(6, 2)));
    const std::int64_t live = fake.engine.stats().pages_live;
    first.offload();
    CHECK(on_device(fake) == 8 + 6);
    CHECK(fake.engine.stats().pages_live == live);
    first.prefetch();
    CHECK(on_device(fake) == 8 + 12);
  }
}

TEST_CASE("the next run's pages are fetched while it waits for a place in the batch") {
  ManualTiers fake(64, 100, 0, {.max_batch = 1});
  const Node parked = fake.finish(fake.engine.open_tree(pages_of_tokens(10)));
  parked.offload();
  fake.finish_all_transfers();
  const Run first = submit(fake.engine, {1}, for_tokens(20));
  const Run second = start(fake.engine, parked, for_tokens(1));
  while (fake.step() && !first.wait({})) fake.finish_some_transfers();
  fake.finish(second);
  CHECK(fake.engine.stats().host_hits == 0);
}

TEST_CASE("two branches change places through a tier that is nearly full, and lose nothing") {
  for (const auto [host_pages, disk_pages] : {Below{48, 0}, Below{0, 48}}) {
    ManualTiers fake(64, host_pages, disk_pages, {.prefill_chunk = 32});
    const Node first = fake.finish(fake.engine.open_tree(pages_of_tokens(40)));
    const Node second = fake.finish(fake.engine.open_tree(pages_of_tokens(56, 1)));
    for (const Node& node : {first, second, first})
      fake.finish(start(fake.engine, node, for_tokens(1))).prune();
    CHECK(fake.engine.stats().tokens_recomputed == 0);
  }
}

TEST_CASE("offloads of many branches go to the disk together") {
  ManualTiers fake(64, 0, 100);
  const Node root = fake.finish(fake.engine.open_tree(Tokens{1}));
  std::vector<Node> leaves;
  for (Token token = 0; token < 10; ++token)
    leaves.push_back(fake.finish(root.append(Tokens{token, 1})));
  for (const Node& leaf : leaves) leaf.offload();
  for (int tries = 0; tries < 10'000 && fake.transfers_under_way(Route::kToDisk) < 10; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  CHECK(fake.transfers_under_way(Route::kToDisk) == 10);
}

TEST_CASE("the last hint wins, even if the one before has begun") {
  for (const auto [host_pages, disk_pages] : kTiers) {
    ManualTiers fake(64, host_pages, disk_pages);
    const Node node = fake.finish(fake.engine.open_tree(pages_of_tokens(6)));
    for (const bool down_last : {false, true, false, true}) {
      down_last ? node.prefetch() : node.offload();
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      down_last ? node.offload() : node.prefetch();
      CHECK(on_device(fake) == (down_last ? 0 : 6));
    }
  }
}

TEST_CASE("cancelling a run that waits for a restore lets the next one start") {
  ManualTiers fake(64, 100, 0, {.max_batch = 1});
  const Node parked = fake.finish(fake.engine.open_tree(pages_of_tokens(4)));
  parked.offload();
  fake.finish_all_transfers();
  fake.while_settling = [] {};
  const Run stalled = start(fake.engine, parked, {});
  const Run next = submit(fake.engine, {1}, for_tokens(3));
  await_condition([&] { return fake.transfers_under_way(Route::kToDevice) >= 4; });
  stalled.cancel();
  check_output({1}, fake.finish(next).output());
}

TEST_CASE("a namespace whose runs are suspended does not shut out another") {
  ManualTiers fake(32, 400, 0);
  std::vector<Prompt> prompts;
  for (Token i = 0; i < 12; ++i) prompts.push_back({{i}});
  const std::vector<Run> runs =
      fake.engine.generate(prompts, for_tokens(10 * kPageTokens), "greedy");
  while (fake.engine.stats().runs_waiting < 8 || fake.engine.stats().steps < 10) fake.step();
  fake.finish(submit(fake.engine, {1}, for_tokens(5), 0, "modest"));
  CHECK(std::ranges::count_if(runs, [](const Run& run) { return run.wait({}); }) <= 4);
}

TEST_CASE("restores go before write-backs") {
  Mover mover(8);
  for (const Route route : {Route::kToDisk, Route::kFromDisk, Route::kToDisk})
    mover.add({route, nullptr});
  mover.dispatch();
  CHECK(mover.room(Route::kToDisk) == 6);
  CHECK(mover.take(Lane::kDisk, 8).at(0)->route == Route::kFromDisk);
  CHECK(mover.take(Lane::kDisk, 8).size() == 2);
}

TEST_CASE("once it has seen how long runs last, admission stops overfilling the pool") {
  constexpr int kLength = 10 * kPageTokens;
  FakeEngine fake(45);
  fake.backend->script = [](int position) { return position < kLength ? 1 : 2; };
  RunOptions options;
  options.stop_token_ids = {2};
  const auto suspensions_in_wave = [&](Token first) {
    const std::int64_t before = fake.engine.stats().suspensions;
    std::vector<Prompt> prompts;
    for (Token i = 0; i < 16; ++i) prompts.push_back({{first + i}});
    for (const Run& run : fake.engine.generate(prompts, options)) run.node();
    return fake.engine.stats().suspensions - before;
  };
  CHECK(suspensions_in_wave(10) > 0);
  CHECK(suspensions_in_wave(50) == 0);

  // A prompt of 30 pages counts once, so four branches of it still fit together.
  fake.backend->script = nullptr;
  const Node root = fake.engine.open_tree(pages_of_tokens(30)).node();
  const std::int64_t before = fake.engine.stats().steps;
  expand(fake.engine, root, 4, for_tokens(2 * kPageTokens));
  CHECK(fake.engine.stats().steps - before <= 2 * kPageTokens + 2);
}

TEST_CASE("a namespace with a long backlog does not keep another waiting") {
  ManualTiers fake(4096, 0, 0, {.max_batch = 4});
  const auto submit_many = [&](int count, const char* name) {
    std::vector<Prompt> prompts;
    for (Token i = 0; i < count; ++i) prompts.push_back({{i}});
    return fake.engine.generate(prompts, for_tokens(50), name);
  };
  const std::vector<Run> backlog = submit_many(200, "greedy");
  fake.finish(backlog[99]);
  fake.finish(submit_many(20, "modest").back());
  const auto done = std::ranges::count_if(backlog, [](const Run& run) { return run.wait({}); });
  CHECK(done >= 100 + 16);
  CHECK(done <= 100 + 28);
}

TEST_CASE("a full queue refuses a whole call, and takes it later") {
  ManualTiers fake(4096, 0, 0, {.max_batch = 1, .max_queue = 5});
  const Node root = fake.finish(fake.engine.open_tree(Tokens{1, 2}));
  const std::vector<Run> runs = fake.engine.expand({&root, 1}, 5, for_tokens(3));
  fake.settle();
  CHECK(error_of([&] { fake.engine.expand({&root, 1}, 2, {}); }) == ErrorCode::kBusy);
  CHECK(error_of([&] { fake.engine.expand({&root, 1}, 6, {}); }) == ErrorCode::kCapacity);
  CHECK(fake.engine.stats().runs_waiting == 4);
  fake.finish(runs[1]);
  CHECK_NOTHROW(fake.engine.expand({&root, 1}, 2, {}));
}

}  // namespace
}  // namespace reasoning_core::test
