// Pausing, sleeping and failed updates, as the engine's thread sees them.
#include <future>

#include "fake_backend.h"
#include "wrapped_backend.h"

namespace reasoning_core::test {
namespace {

struct Unreliable final : WrappedBackend {
  Unreliable() : WrappedBackend(std::make_unique<FakeBackend>(64)) {}

  void check_room(const Weights& /*weights*/, Precision /*precision*/) const override {
    if (lacks_room) throw Error(ErrorCode::kCapacity, "no room");
  }
  void replace_weights(const Weights& /*weights*/, Precision /*precision*/) override {
    if (fails_midway) throw Error(ErrorCode::kModel, "the file shrank");
  }
  void wake() override { check_room({}, {}); }

  bool lacks_room = false;
  bool fails_midway = false;
};

Weights no_weights() {
  Weights weights;
  weights.final_norm.read = [](std::uint64_t /*offset*/, std::size_t /*bytes*/, void* /*out*/) {};
  return weights;
}

TEST_CASE("pause() waits for the step in flight, and none follows until resume()") {
  FakeEngine fake;
  fake.backend->pause();
  const Run run = submit(fake.engine, some_tokens(5), for_tokens(9));
  REQUIRE(fake.settle());
  auto paused = std::async(std::launch::async, [&] { fake.engine.pause(); });
  await_condition([&] { return fake.engine.stats().paused == 1; });
  CHECK(paused.wait_for(std::chrono::milliseconds(5)) == std::future_status::timeout);
  fake.backend->resume();
  paused.get();
  const Run later = submit(fake.engine, some_tokens(6), for_tokens(9));
  CHECK(!run.wait(std::chrono::milliseconds(20), 1));
  CHECK(run.tokens() == 1);
  later.cancel();
  CHECK(later.node().output().finish_reason == FinishReason::kCancelled);
  fake.engine.resume();
  check_same(run.node().output(), generate(fake.engine, some_tokens(5), for_tokens(9)));
}

TEST_CASE("an engine closes while it is paused or asleep, and its runs end") {
  FakeEngine fake(64, {.on_warning = [](const std::string&) {}});
  SUBCASE("paused") { fake.engine.pause(); }
  SUBCASE("asleep") { fake.engine.sleep(); }
  const Run run = submit(fake.engine, some_tokens(5), for_tokens(9));
  fake.engine.close();
  CHECK(run.node().output().finish_reason == FinishReason::kCancelled);
  CHECK(error_of([&] { fake.engine.wake(); }) == ErrorCode::kState);
}

TEST_CASE("after an update that fails, the engine has the old weights or serves nothing") {
  auto* backend = new Unreliable;
  ModelDescription model{.spec = {}, .vocabulary = byte_vocabulary(), .sampling_defaults = {}};
  model.spec.context_length = 1000;
  Engine engine(EngineCore::create(model, std::unique_ptr<Backend>(backend), {}));
  const Weights weights = no_weights();
  const auto update = [&] { core_of(engine).replace_weights({.weights = &weights}); };
  const Node root = engine.open_tree(some_tokens(40)).node();

  backend->lacks_room = true;
  CHECK(error_of(update) == ErrorCode::kCapacity);
  CHECK(start(engine, root, for_tokens(1)).node().output().weight_versions == std::vector{0});
  engine.sleep();
  CHECK(error_of([&] { engine.wake(); }) == ErrorCode::kCapacity);
  CHECK(engine.stats().asleep == 1);
  backend->lacks_room = false;
  engine.wake();

  backend->fails_midway = true;
  CHECK(message_of(update).ends_with("the file shrank"));
  const Run refused = start(engine, root, for_tokens(1));
  CHECK(error_of([&] { refused.node(); }) == ErrorCode::kState);
  CHECK(refused.tokens() == 0);
  engine.pause();
  const Run waiting = start(engine, root, for_tokens(1));
  backend->fails_midway = false;
  update();
  engine.resume();
  CHECK(waiting.node().output().weight_versions == std::vector{1});
}

}  // namespace
}  // namespace reasoning_core::test
