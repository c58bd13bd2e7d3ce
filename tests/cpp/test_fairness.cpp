// What one namespace can and cannot do to another.
#include <future>

#include "fake_backend.h"

namespace reasoning_core::test {
namespace {

std::vector<Run> submit_many(FakeEngine& fake, int count, const RunOptions& options,
                             const std::string& name, int prompt_tokens = 1) {
  std::vector<Prompt> prompts;
  for (int i = 0; i < count; ++i) prompts.push_back({some_tokens(prompt_tokens, i), 1ULL * i});
  return fake.engine.generate(prompts, options, name);
}

int steps_to_first_token(FakeEngine& fake, const Run& run) {
  int steps = 0;
  for (; run.tokens() == 0; ++steps) {
    REQUIRE(steps < 2 * kStepsBeforeTurn);
    fake.step();
  }
  return steps;
}

void take_steps(FakeEngine& fake, int steps) {
  for (int i = 0; i < steps; ++i) fake.step();
}

TEST_CASE("a newcomer starts within a few steps, whatever another namespace has filled") {
  struct Crowd {
    int pages, max_batch, runs, prompt_tokens, priority;
  };
  for (const Crowd crowd : {Crowd{4096, 32, 64, 1, 0}, Crowd{4096, 32, 64, 1, 1000},
                            Crowd{4096, 1, 3, 1, 0}, Crowd{64, 256, 40, 90, 0},
                            Crowd{64, 256, 1, 62 * kPageTokens, 5}, Crowd{4096, 256, 250, 90, 0}}) {
    CAPTURE(crowd.pages);
    CAPTURE(crowd.runs);
    FakeEngine fake(crowd.pages, {.max_batch = crowd.max_batch});
    fake.backend->pause();
    RunOptions options = for_tokens(60);
    options.priority = crowd.priority;
    const std::vector<Run> runs = submit_many(fake, crowd.runs, options, "a", crowd.prompt_tokens);
    take_steps(fake, 20);
    const Run modest = submit(fake.engine, some_tokens(100, 999), for_tokens(1), 0, "b");
    CHECK(steps_to_first_token(fake, modest) <= 3);
    fake.check_integrity();

    fake.backend->resume();
    FakeEngine alone;
    const std::vector<Run> plain = submit_many(alone, crowd.runs, options, "", crowd.prompt_tokens);
    for (int i = 0; i < crowd.runs; ++i)
      check_same(runs[i].node().output(), plain[i].node().output());
  }
}

TEST_CASE("namespaces that want more than there is get equal shares, which salts do not multiply") {
  for (const int pages : {4096, 96}) {
    FakeEngine fake(pages, {.max_batch = 24});
    fake.backend->pause();
    std::vector<Run> salted;
    for (int salt = 0; salt < 40; ++salt) {
      const std::string name = std::string("a") + '\0' + std::to_string(salt);
      salted.push_back(submit(fake.engine, {1}, for_tokens(400), salt, name));
    }
    take_steps(fake, 100);
    const auto sum = [](const std::vector<Run>& runs) {
      double tokens = 0;
      for (const Run& run : runs) tokens += static_cast<double>(run.tokens());
      return tokens;
    };
    const double before = sum(salted);
    const std::vector<Run> later = submit_many(fake, 40, for_tokens(400), "b");
    take_steps(fake, 900);
    CHECK(sum(later) / (sum(salted) - before) == doctest::Approx(1).epsilon(0.2));
  }
}

TEST_CASE("a salt divides the cache, and not the quota") {
  FakeEngine fake;
  const auto cached = [&](const char* salt) {
    return generate(fake.engine, some_tokens(100), for_tokens(2), 0, std::string("a") + '\0' + salt)
               .usage.cached_tokens > 0;
  };
  fake.engine.set_quota("a", 10);
  CHECK(std::vector{cached("x"), cached("y"), cached("x")} == std::vector{false, false, true});
  CHECK(fake.engine.quota("a") == 4);
}

TEST_CASE("a run that needs most of the pool gets its turn beside endless small ones") {
  FakeEngine fake(32);
  fake.backend->pause();
  const std::vector<Run> small = submit_many(fake, 2000, for_tokens(70), "small");
  take_steps(fake, 50);
  const Run large = submit(fake.engine, some_tokens(29 * kPageTokens), for_tokens(20), 0, "large");
  const int steps = steps_to_first_token(fake, large);
  CHECK(steps > kStepsBeforeTurn / 2);
  CHECK(steps < kStepsBeforeTurn + 50);
  take_steps(fake, 20);
  CHECK(ended(large));
  CHECK(!ended(small.back()));
}

TEST_CASE("two runs that cannot share the pool do not take it from each other at every page") {
  FakeEngine fake(100);
  const Run one = submit(fake.engine, some_tokens(55 * kPageTokens), for_tokens(1200), 0, "a");
  const Run other = submit(fake.engine, some_tokens(55 * kPageTokens), for_tokens(1200), 0, "b");
  one.node();
  other.node();
  CHECK(fake.engine.stats().suspensions <= 3);
}

TEST_CASE("a namespace with a stream or two is not held back by another's long runs") {
  FakeEngine fake(256);
  for (const Run& run : submit_many(fake, 2, for_tokens(3000), "a")) run.node();
  fake.backend->pause();
  const std::vector<Run> crowd = submit_many(fake, 64, for_tokens(3000), "a");
  std::vector<Run> streams;
  for (Token i = 0; i < 8; ++i) {
    take_steps(fake, 20);
    streams.push_back(submit(fake.engine, {i}, {}, 0, "b"));
    CHECK(steps_to_first_token(fake, streams.back()) <= 3);
  }
}

TEST_CASE("a long stream is not suspended for a crowd that has most of its share without it") {
  FakeEngine fake(200);
  fake.backend->pause();
  const Run stream = submit(fake.engine, some_tokens(110 * kPageTokens), for_tokens(800), 0, "b");
  steps_to_first_token(fake, stream);
  const std::vector<Run> crowd = submit_many(fake, 1000, for_tokens(100), "a", 20);
  take_steps(fake, 800);
  CHECK(ended(stream));
  CHECK(ended(crowd[100]));
}

TEST_CASE("nobody is suspended for a claim that a turn rules out") {
  FakeEngine fake(200);
  fake.backend->pause();
  const Run first = submit(fake.engine, some_tokens(90 * kPageTokens), for_tokens(1200), 0, "b");
  take_steps(fake, 50);
  const Run large =
      submit(fake.engine, some_tokens(130 * kPageTokens), for_tokens(200), 0, "large");
  steps_to_first_token(fake, large);
  const Run sibling = submit(fake.engine, {1}, for_tokens(200), 0, "large");
  const std::vector<Run> small = submit_many(fake, 4, for_tokens(200), "small");
  const std::int64_t before = fake.engine.stats().suspensions;
  take_steps(fake, 100);
  CHECK(fake.engine.stats().suspensions == before);
}

TEST_CASE("with more namespaces than places, they go round") {
  FakeEngine fake(4096, {.max_batch = 4});
  fake.backend->pause();
  std::vector<Run> runs;
  for (int i = 0; i < 6; ++i) runs.push_back(submit(fake.engine, {1}, {}, 0, std::to_string(i)));
  take_steps(fake, 12 * kStepsInSlice);
  for (const Run& run : runs) CHECK(run.tokens() > 6 * kStepsInSlice);
  CHECK(fake.engine.stats().suspensions < 40);
}

TEST_CASE("any mix of namespaces, priorities and sizes ends, with the same bits") {
  for (int seed = 0; seed < seed_count(20); ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    const int pages = 8 + below(random, 24);
    FakeEngine fake(pages,
                    {.prefill_chunk = 1 + below(random, 64), .max_batch = 1 + below(random, 6)});
    FakeEngine roomy;
    fake.backend->pause();
    std::vector<std::pair<Run, Run>> runs;
    for (int i = 0; i < 16; ++i) {
      const int length = 2 + below(random, pages * kPageTokens / (1 + below(random, 4)) - 2);
      const Tokens prompt = random_tokens(random, 1 + below(random, length - 1));
      RunOptions options = for_tokens(length - count_of(prompt));
      options.priority = below(random, 3);
      const std::string name(1, static_cast<char>('a' + below(random, 5)));
      runs.emplace_back(submit(fake.engine, prompt, options, 0, name),
                        submit(roomy.engine, prompt, options));
      take_steps(fake, below(random, 30));
      fake.check_integrity();
    }
    fake.backend->resume();
    for (const auto& [run, plain] : runs) check_same(run.node().output(), plain.node().output());
  }
}

TEST_CASE("the first tokens of a wide request on a long prompt are spread over steps") {
  FakeEngine fake;
  std::size_t most_first_samples = 0;
  fake.backend->on_step = [&](const Step& step) {
    most_first_samples = std::max(most_first_samples, step.samples.size());
  };
  const std::vector<Prompt> prompts(32, {some_tokens(4096)});
  for (const Run& run : fake.engine.generate(prompts, for_tokens(1))) run.node();
  CHECK(most_first_samples == 8);
}

// It allows every token, but makes no mask after the first until the gate opens.
class Slow final : public Constraint {
 public:
  explicit Slow(std::shared_future<void> gate) : gate_(std::move(gate)) {}

  std::unique_ptr<Constraint> clone() const override { return std::make_unique<Slow>(*this); }
  void allowed(std::span<std::uint32_t> mask) override {
    if (has_token_) gate_.wait();
    mask[3] = ~0U;
  }
  void accept(Token /*token*/) override { has_token_ = true; }

 private:
  std::shared_future<void> gate_;
  bool has_token_ = false;
};

TEST_CASE("a mask that takes long holds up neither other runs nor other namespaces' masks") {
  Vocabulary vocabulary = byte_vocabulary();
  vocabulary.eos = {0};
  FakeEngine fake(4096, {}, vocabulary);
  fake.backend->script = [](int /*position*/) { return 'a'; };
  std::promise<void> closed;
  std::promise<void> open;
  open.set_value();
  const auto held_by = [](std::promise<void>& gate) {
    RunOptions options = for_tokens(20);
    options.constraint = std::make_shared<Slow>(gate.get_future().share());
    return options;
  };
  const std::vector<Run> slow = submit_many(fake, 3, held_by(closed), "a");
  REQUIRE(slow[0].wait(std::chrono::minutes(1), 0));
  CHECK(generate(fake.engine, {1}, for_tokens(20), 0, "a").tokens.size() == 20);
  CHECK(generate(fake.engine, {1}, held_by(open), 0, "b").tokens.size() == 20);
  CHECK(slow[0].tokens() == 1);
  slow[0].cancel();
  closed.set_value();
  CHECK(slow[2].node().output().tokens.size() == 20);
  slow[1].node();
  CHECK(fake.engine.stats().pages_live == 0);
}

TEST_CASE("a node keeps its stops, and none of the other options that it was sampled with") {
  FakeEngine fake;
  RunOptions options = for_tokens(3);
  options.sampling.logit_bias = {{1, 1.0F}};
  options.stop_token_ids.assign(100'000, 5);
  const RunRules rules(options, fake.core->model().vocabulary);
  CHECK(rules.stop_options()->sampling.logit_bias.empty());
  CHECK(rules.stop_options()->stop_token_ids.capacity() == 1);
}

}  // namespace
}  // namespace reasoning_core::test
