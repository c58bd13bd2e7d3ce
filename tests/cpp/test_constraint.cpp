// Constrained answers, and the scores of a prompt.
#include "thinker.h"

namespace reasoning_core::test {
namespace {

// Allows one text and then the end. At '!' it allows nothing, and at '?' it throws.
class Exactly final : public Constraint {
 public:
  explicit Exactly(std::string text) : rest_(std::move(text) + static_cast<char>(kEnd)) {}

  std::unique_ptr<Constraint> clone() const override { return std::make_unique<Exactly>(*this); }
  void allowed(std::span<std::uint32_t> mask) override {
    if (rest_[0] == '?') throw std::runtime_error("too complex");
    if (rest_[0] != '!') mask[rest_[0] / 32] |= 1U << (rest_[0] % 32);
  }
  void accept(Token token) override {
    if (token != rest_[0]) throw std::runtime_error("not allowed");
    if (token != kEnd) rest_.erase(0, 1);
  }

 private:
  std::string rest_;
};

RunOptions held_to(const std::string& text, Thinking settings = {}) {
  RunOptions options = thinking(std::move(settings));
  options.constraint = std::make_shared<Exactly>(text);
  return options;
}

const std::string kThought = "first this and then that";

TEST_CASE("a constraint holds the answer and leaves the thinking free") {
  const Script script{kThought + "]"};
  CHECK(Thinker(script).request(thinking({})).text == "OK");
  const Output output = in_every_way(script, held_to("yes, 42"));
  CHECK(output.reasoning == kThought);
  CHECK(output.text == "yes, 42");
  CHECK(output.finish_reason == FinishReason::kEos);
}

TEST_CASE("a constrained answer follows a budget, and a thought that would end the turn") {
  const Output landed = in_every_way({kThought}, held_to("42", {.budget = 10}));
  CHECK(spelling(landed.tokens) == kThought.substr(0, 10) + "]42$");
  const Output ended = in_every_way({kThought + "$"}, held_to("42"));
  CHECK(spelling(ended.tokens) == kThought + "]42$");
  CHECK(ended.thinking_end == ThinkingEnd::kNatural);
  CHECK(!ended.governor);
}

TEST_CASE("a constrained model may open its thinking, once and at the start") {
  const Script opens{"[" + kThought + "]", "?", {{']', '['}}};
  CHECK(spelling(in_every_way(opens, held_to("42")).tokens) == "[" + kThought + "]42$");
  CHECK(spelling(Thinker({"4[x]", "?"}).request(held_to("42")).tokens) == "42$");
}

// Its markers take several tokens, and one token, "}", both ends the closer and begins the answer.
Script spelling_its_markers(const std::string& text) {
  Script script{.text = text, .prompt = "?", .replies = {}};
  script.vocabulary.pieces[kOpener] = {"[", TokenKind::kText};
  script.vocabulary.pieces[kCloser] = {"]", TokenKind::kText};
  script.vocabulary.pieces['}'] = {">4", TokenKind::kText};
  script.vocabulary.finish();
  return script;
}

TEST_CASE("markers of several tokens open and close a thought as they do without a constraint") {
  for (const char* closer : {"</think>", "</think}"}) {
    for (const char* answer : {"42", "<tool>", "<think>"}) {
      const std::string wanted = answer;
      const Output output =
          in_every_way(spelling_its_markers("<think>" + kThought + closer), held_to(wanted));
      CHECK(output.raw_text == "<think>" + kThought + "</think>" + wanted + "$");
      CHECK(output.reasoning == kThought);
      CHECK(output.text == wanted);
    }
  }
}

TEST_CASE("what only begins like the opener is the answer's start, if the constraint allows it") {
  CHECK(in_every_way(spelling_its_markers("<tool>"), held_to("<tool>")).text == "<tool>");
  CHECK(in_every_way(spelling_its_markers("<tx"), held_to("<tool>")).text == "<tool>");
  for (const char* text : {"\n42", "\xC3\xA9", "</think>"})
    CHECK(Thinker(spelling_its_markers(text)).request(held_to("42")).text == "42");
  const Output strayed = in_every_way(spelling_its_markers("<table>"), held_to("42"));
  CHECK(strayed.raw_text == "<t42$");
  CHECK(strayed.text == "42");
  CHECK(Thinker(spelling_its_markers("<thy")).request(held_to("<t>")).text == "<t>");
}

TEST_CASE("an answer that keeps to its constraint may repeat itself") {
  RunOptions options = held_to(repeated("ab", 60));
  options.governors = {LoopGovernor{.ngram = 4, .window = 32}};
  CHECK(Thinker({"", "?"}).request(options).finish_reason == FinishReason::kEos);
}

TEST_CASE("markers within a constrained answer are text, until text is given") {
  const Script script{kThought + "]"};
  const Output output = in_every_way(script, held_to("a[b]c"));
  CHECK(output.text == "a<think>b</think>c");
  CHECK(output.reasoning == kThought);

  Thinker thinker(script);
  RunOptions options = held_to("a[b]c");
  options.max_tokens = count_of(kThought) + 4;
  const Node begun = start(thinker.engine, thinker.root(), options).node();
  CHECK(error_of([&] { start(thinker.engine, begun, held_to("other")); }) == ErrorCode::kArgument);
  const Node given = begun.append(ids_of("[x]")).node();
  CHECK(given.output().reasoning == "x");
  CHECK(start(thinker.engine, given, held_to("other")).node().output().text == "other");
}

TEST_CASE("a constraint that fails ends its own run, and no other") {
  Thinker thinker({kThought + "]"});
  for (const char* text : {"!", "?"})
    CHECK(error_of([&] { submit(thinker.engine, thinker.prompt, held_to(text)); }) ==
          ErrorCode::kArgument);
  thinker.backend->pause();
  const Run stuck = submit(thinker.engine, thinker.prompt, held_to("ab!"));
  const Run thrown = submit(thinker.engine, thinker.prompt, held_to("ab?"));
  const Run sound = submit(thinker.engine, thinker.prompt, held_to("abc"));
  thinker.backend->resume();
  CHECK(error_of([&] { stuck.node(); }) == ErrorCode::kArgument);
  CHECK(error_of([&] { thrown.node(); }) == ErrorCode::kArgument);
  CHECK(thrown.output().text == "ab");
  CHECK(sound.node().output().text == "abc");
  CHECK(thinker.engine.stats().pages_live == 0);
  thinker.check_integrity();
}

TEST_CASE("a request scores its prompt in the pass that computes it") {
  for (const int length : {1, 2, 32, 33, 300}) {
    for (const int max_tokens : {0, 1, 5}) {
      Thinker thinker({kThought}, {.model = FakeDrafting::Model::kSmall});
      const Tokens prompt = some_tokens(length);
      RunOptions options = thinking({}, max_tokens);
      options.ignore_eos = true;
      options.prompt_logprobs = 0;
      const Output scored = generate(thinker.engine, prompt, options);
      CHECK(thinker.engine.stats().tokens_computed == length - 1 + max_tokens);
      REQUIRE(count_of(scored.prompt_logprobs) == length - 1);
      for (int i = 1; i < length; ++i) {
        const TokenLogprob own = scored.prompt_logprobs[i - 1].at(0);
        CHECK(own.token == prompt[i]);
        CHECK(own.logprob ==
              FakeBackend::expected_logprob({prompt.begin(), prompt.begin() + i}, prompt[i]));
      }
      CHECK(generate(thinker.engine, prompt, options).prompt_logprobs.size() ==
            scored.prompt_logprobs.size());
      options.prompt_logprobs.reset();
      check_alike(scored, generate(thinker.engine, prompt, options));
      CHECK(thinker.engine.stats().pages_live == 0);
    }
  }
}

}  // namespace
}  // namespace reasoning_core::test
