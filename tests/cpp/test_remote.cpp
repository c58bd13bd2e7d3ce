// The remote tier, on real threads, with a store in memory and a clock that the test moves.
#include <atomic>
#include <fstream>
#include <thread>

#include "manual_tiers.h"
#include "memory_store.h"

namespace reasoning_core::test {
namespace {

using Call = MemoryStore::Call;
using Values = MemoryStore::Values;

constexpr double kTimeout = 1000;  // So that no real delay spends it.

struct Cluster {
  FakeEngine start(int pool = 256, int host_pages = 0, int disk_pages = 0) {
    auto backend = std::make_unique<FakeBackend>(pool, host_pages);
    auto storage = std::make_unique<Storage>(kPageAlignment);
    const Warn warn = [this](const std::string&) { ++warnings; };
    if (disk_pages > 0) {
      storage->connect_disk(
          *backend,
          std::make_unique<DiskStore>(folder.path, disk_pages * 2 * kPageAlignment, kPageAlignment,
                                      std::make_shared<FileSystem>(), [](const std::string&) {}),
          {});
    }
    storage->connect_remote(*backend, store, {},
                            {kTimeout, 1, [this] { return time.load(); }, warn}, warn);
    storage->connect_host(*backend);
    return {backend.release(), std::move(storage)};
  }

  int publish(const Tokens& prompt) { return start().engine.prefill(prompt).published_tokens(); }

  // On a new worker. Gives the cached tokens.
  int serve(const Tokens& prompt, const std::string& cache_namespace = {}) {
    FakeEngine worker = start();
    const Output output = generate(worker.engine, prompt, for_tokens(2), 0, cache_namespace);
    check_output(prompt, output);
    return output.usage.cached_tokens;
  }

  void freeze(std::optional<Call> frozen) {
    store->change([&](Values&) { store->freezes = [=](Call call) { return call == frozen; }; });
  }

  // Time passes in steps, until it is so.
  template <class Condition>
  void pass_time_until(const Condition& is_met, double step = kTimeout / 8) {
    while (!is_met()) {
      time += step;
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }

  std::shared_ptr<MemoryStore> store = std::make_shared<MemoryStore>();
  TemporaryFolder folder;
  std::atomic<double> time = 0;
  std::atomic<int> warnings = 0;
};

template <class Condition>
void await(const Condition& is_met) {
  while (!is_met()) std::this_thread::yield();
}

bool is_page(const std::string& key) { return key.find("model") == std::string::npos; }

constexpr int kPages = 100;
const Tokens& long_prompt() {
  static const Tokens prompt = some_tokens(kPages * kPageTokens + 9);
  return prompt;
}

TEST_CASE("another worker computes only the last page, in its namespace alone") {
  Cluster cluster;
  CHECK(cluster.publish(long_prompt()) == kPages * kPageTokens);
  for (const int host_pages : {0, 200}) {
    FakeEngine worker = cluster.start(host_pages > 0 ? 32 : 128, host_pages);
    check_output(long_prompt(), generate(worker.engine, long_prompt(), for_tokens(1)));
    const Stats stats = worker.engine.stats();
    CHECK(stats.tokens_computed == 9);
    CHECK(stats.remote_hits == kPages);
    CHECK(stats.remote_bytes_written == 0);
  }
  CHECK(cluster.serve(long_prompt(), "other") == 0);
  CHECK(cluster.warnings == 0);
}

TEST_CASE("pages are published while later chunks are still to be computed") {
  Cluster cluster;
  FakeEngine worker = cluster.start();
  worker.backend->pause();
  const Run run = worker.engine.prefill(long_prompt());
  await([&] { return worker.backend->in_flight(); });
  worker.backend->finish_step();
  await([&] {
    std::size_t values = 0;
    cluster.store->change([&](Values& all) { values = all.size(); });
    return values > 1;
  });
  CHECK(!run.wait({}));
  worker.backend->resume();
  CHECK(run.values().at(0) == kPages * kPageTokens);
}

TEST_CASE("a prefill publishes again what the store has lost") {
  Cluster cluster;
  FakeEngine worker = cluster.start();
  worker.engine.prefill(long_prompt()).values();
  cluster.store->change([](Values& values) { values.clear(); });
  cluster.time += 1;
  CHECK(worker.engine.prefill(long_prompt()).published_tokens() == kPages * kPageTokens);
  CHECK(worker.engine.stats().tokens_computed == count_of(long_prompt()));
  CHECK(cluster.serve(long_prompt()) == kPages * kPageTokens);
}

TEST_CASE("a value that is altered, cut, swapped or lost is computed and replaced") {
  for (int kind = 0; kind < 5; ++kind) {
    Cluster cluster;
    cluster.publish(long_prompt());
    cluster.store->change([&](Values& values) {
      auto& value = values.begin()->second;
      if (kind == 0) value[100] ^= std::byte{1};
      if (kind == 1) value.back() ^= std::byte{1};
      if (kind == 2) value = std::next(values.begin())->second;
      if (kind == 3) value.pop_back();
      if (kind == 4) values.erase(values.begin());
    });
    CHECK(cluster.serve(long_prompt()) == (kPages - 1) * kPageTokens);
    CHECK(cluster.serve(long_prompt()) == kPages * kPageTokens);
    CHECK(cluster.warnings == (kind < 3 ? 1 : 0));
  }
}

TEST_CASE("a store that claims to have everything, or is full, costs no token") {
  Cluster cluster;
  cluster.store->claims_all = true;
  CHECK(cluster.serve(long_prompt()) == 0);
  cluster.store->claims_all = false;
  cluster.store->capacity = 11;
  CHECK(cluster.publish(long_prompt()) == 10 * kPageTokens);
  CHECK(cluster.warnings == 1);
  CHECK(cluster.serve(long_prompt()) == 10 * kPageTokens);
}

TEST_CASE("a frozen store holds up one prompt until the timeout, and no other run") {
  for (const Call frozen : {Call::kExists, Call::kGet}) {
    Cluster cluster;
    cluster.publish(long_prompt());
    FakeEngine worker = cluster.start();
    cluster.freeze(frozen);
    const Run held_up = submit(worker.engine, long_prompt(), for_tokens(2));
    check_output({1}, generate(worker.engine, {1}, for_tokens(100)));
    await([&] { return worker.engine.stats().transfers_pending > 0; });
    CHECK(!held_up.wait({}));
    cluster.pass_time_until([&] { return held_up.wait({}); });
    check_output(long_prompt(), held_up.output());
    CHECK(worker.engine.prefill(some_tokens(64, 1)).published_tokens() == 0);
    CHECK(cluster.warnings == 1);

    // The reads that were given up now write into their slots.
    cluster.freeze(std::nullopt);
    cluster.pass_time_until([&] { return worker.engine.stats().remote_available == 1; }, 1);
    check_output(long_prompt(), generate(worker.engine, long_prompt(), for_tokens(2)));
    const Tokens later = some_tokens(65, 2);
    cluster.publish(later);
    CHECK(generate(worker.engine, later, for_tokens(1)).usage.cached_tokens == 64);
    await([&] { return worker.engine.stats().transfers_pending == 0; });
    worker.check_integrity();
    worker.engine.close();
    CHECK(cluster.serve(some_tokens(65, 1)) >= 32);  // What it computed meanwhile was caught up on.
  }
}

TEST_CASE("a store that is dead at the start is used once it comes up") {
  Cluster cluster;
  cluster.publish(long_prompt());
  cluster.store->fails = [](Call) { return true; };
  FakeEngine worker = cluster.start();
  for (unsigned seed = 1; seed < 4; ++seed) {
    cluster.time += 10;
    check_output(some_tokens(99, seed),
                 generate(worker.engine, some_tokens(99, seed), for_tokens(2)));
  }
  cluster.store->change([&](Values&) { cluster.store->fails = [](Call) { return false; }; });
  cluster.pass_time_until([&] { return worker.engine.stats().remote_available == 1; }, 0.25);
  CHECK(generate(worker.engine, long_prompt(), for_tokens(1)).usage.cached_tokens ==
        kPages * kPageTokens);
  CHECK(cluster.warnings == 1);
}

TEST_CASE("reads pause while they cost more than computing, and are tried again") {
  double time = 0;
  int warnings = 0;
  RemoteHealth health(2, 0.1, [&] { return time; }, [&](const std::string&) { ++warnings; });
  for (int page = 0; page < 1000; ++page) health.note_read(true, 0.09);
  CHECK(health.is_worth_reading());
  for (int step = 0; step < 50; ++step) health.note_prefill(128, 0.04);  // A page in 0.01 s.
  int pages = 0;
  for (; health.is_worth_reading(); ++pages) health.note_read(true, 0.09);
  CHECK(pages == doctest::Approx(2 / 0.08).epsilon(0.05));
  for (; !health.is_worth_reading(); health.tick()) ++time;
  CHECK(time == doctest::Approx(20).epsilon(0.06));
  health.note_read(false, 5);
  CHECK((!health.is_worth_reading() && warnings == 1));
}

TEST_CASE("runs in a tight pool keep their tokens, whatever the store does") {
  for (int seed = 0; seed < seed_count(12); ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    Cluster cluster;
    const auto prompt_of = [&] {
      return joined(some_tokens(below(random, 8) * 40, below(random, 2)),
                    random_tokens(random, 1 + below(random, 70), 2));
    };
    for (int i = 0; i < 4; ++i) cluster.publish(prompt_of());
    FakeEngine worker = cluster.start(20, seed % 3 == 1 ? 10 : 0, seed % 3 == 2 ? 10 : 0);
    std::vector<std::pair<Tokens, Run>> runs;
    for (int turn = 0; turn < 60; ++turn) {
      const Tokens prompt = prompt_of();
      runs.emplace_back(prompt, submit(worker.engine, prompt, for_tokens(1 + below(random, 90))));
      if (below(random, 4) == 0) runs[below(random, count_of(runs))].second.cancel();
      if (below(random, 4) == 0) worker.engine.prefill(prompt_of());
      if (below(random, 8) == 0) worker.engine.clear_cache();
      cluster.time += below(random, 6) == 0 ? 2 * kTimeout : 5;
      cluster.freeze(static_cast<Call>(below(random, 12)));
      cluster.store->change([&](Values& values) {
        cluster.store->fails = [bad = below(random, 20)](Call call) { return Call(bad) == call; };
        auto& [key, value] = *std::next(values.begin(), below(random, count_of(values) + 1) / 2);
        if (is_page(key)) value[below(random, 4000)] ^= std::byte{1};
      });
      std::this_thread::sleep_for(std::chrono::microseconds(below(random, 600)));
    }
    cluster.freeze(std::nullopt);
    for (const auto& [prompt, run] : runs) {
      const Output output = run.node().output();
      if (!output.tokens.empty()) check_output(prompt, output);
    }
    await([&] { return worker.engine.stats().transfers_pending == 0; });
    worker.check_integrity();
    CHECK(worker.engine.stats().pages_live == 0);
  }
}

TEST_CASE("a value of format 1 is read") {
  Cluster cluster;
  std::ifstream file(FIXTURES "/remote_page_1", std::ios::binary);
  std::string key;
  std::getline(file, key);
  std::vector<std::byte> value(kPageAlignment + 8);
  file.read(reinterpret_cast<char*>(value.data()), count_of(value));
  cluster.store->change([&](Values& values) { values[key] = value; });
  CHECK(cluster.serve(Tokens(33, 5)) == kPageTokens);
}

}  // namespace
}  // namespace reasoning_core::test
