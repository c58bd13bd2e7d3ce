// Each governor on a script where it must fire, and on one where it must not.
#include <cmath>
#include <set>

#include "base/fail.h"
#include "decode/loop_detector.h"
#include "decode/probe_answer.h"
#include "thinker.h"

namespace reasoning_core::test {
namespace {

std::string letters(int count, unsigned seed = 0) {
  std::mt19937 random(seed);
  std::string text;
  for (const Token token : random_tokens(random, count, 26)) text += static_cast<char>('a' + token);
  return text;
}

// Steps of ten tokens.
std::string steps(int count) {
  std::string text;
  for (int step = 0; step < count; ++step) text += letters(8, step) + "\n\n";
  return text;
}

void check_lands(const Output& output, int tokens, ThinkingEnd end, GovernorKind governor) {
  CHECK(output.usage.reasoning_tokens == tokens);
  CHECK(output.thinking_end == end);
  CHECK(output.governor == governor);
  CHECK(output.text == "OK");
}

void check_left_alone(Script script, const Governor& governor) {
  script.text += "]";
  const Output output = in_every_way(script, governed({governor}));
  CHECK(spelling(output.tokens) == script.text + "OK$");
  CHECK(!output.governor);
}

TEST_CASE("cycles and a frame with a changing phrase close as loops") {
  for (const int period : {1, 7, 300}) {
    const std::string text = repeated(letters(period), 1500 / period);
    // After one period and one sequence, every position repeats.
    const int tokens = period + 15 + 512;
    CHECK(find_loop({}, ids_of("0123456789" + text)).value_or(9999) < 10U + tokens + 256);
    check_lands(in_every_way({text}, governed({LoopGovernor{}})), tokens, ThinkingEnd::kLoop,
                GovernorKind::kLoop);
    CHECK(find_loop({}, ids_of(text)) == tokens - 1);
  }
  std::string frames;
  for (int i = 0; i < 40; ++i)
    frames +=
        "But wait, perhaps the missing value is " + letters(6, i) + ", so let me look again. ";
  const auto index = static_cast<int>(find_loop({}, ids_of(frames)).value_or(0));
  check_lands(in_every_way({frames}, governed({LoopGovernor{}})), index + 1, ThinkingEnd::kLoop,
              GovernorKind::kLoop);
}

TEST_CASE("counting, a zero matrix and a formula stated twice are not loops") {
  std::string counting;
  for (int i = 1; i <= 500; ++i) counting += concat(i, ", ");
  const std::string formula =
      "x is (-b + sqrt(b^2 - 4ac)) / (2a), or (-b - sqrt(b^2 - 4ac)) / (2a)";
  for (const std::string& text : {counting, repeated(repeated("0 & ", 9) + "0 \\\\\n", 10),
                                  formula + " and again " + formula})
    check_left_alone({text}, LoopGovernor{});
}

TEST_CASE("data that is meant to repeat is not a loop, until it has gone on for eight windows") {
  for (const std::string separator : {" ", ", ", " & ", ""}) {
    for (const int columns : {10, 30, 64}) {
      std::string grid;
      for (int row = 0; grid.size() < 3000; ++row) {
        for (int column = 0; column < columns; ++column)
          grid += (row % 7 == 3 && column % 4 == 1 ? "5" : "0") + separator;
        grid += "\n";
      }
      INFO(columns, " columns with '", separator, "'");
      CHECK(!find_loop({}, ids_of(letters(200, 1) + grid + letters(600, 2))));
    }
  }
  const std::string row = "0 0 0 5 0 0 0 0 5 0\n";
  CHECK(find_loop({}, ids_of(repeated(row, 500))).value_or(0) / 1024 == 8);
  check_left_alone({repeated(row, 90)}, LoopGovernor{});
}

TEST_CASE("a loop outside thinking stops the run, and an answer may repeat its thought") {
  const LoopGovernor loop{.ngram = 4, .window = 32};
  const Output stopped = in_every_way({repeated("ab", 100), "?"}, governed({loop}));
  CHECK(stopped.tokens.size() == 2 + 3 + 16);
  CHECK(stopped.finish_reason == FinishReason::kStop);
  CHECK(stopped.governor == GovernorKind::kLoop);
  CHECK(!in_every_way({.text = letters(60) + "]" + letters(60), .replies = {}}, governed({loop}))
             .governor);

  // Its node goes on like any other.
  Thinker thinker({repeated("ab", 100), "?"});
  const Node node = start(thinker.engine, thinker.root(), governed({loop})).node();
  CHECK(start(thinker.engine, node, for_tokens(1)).node().output().logprobs.front() ==
        FakeBackend::expected_logprob(node.path_tokens(), 'b'));
}

TEST_CASE("a branch sees its ancestors' text, even from ungoverned runs, and not its siblings'") {
  const LoopGovernor loop{.ngram = 4, .window = 32};
  Thinker thinker({repeated(letters(50), 4)});
  const Node parent = start(thinker.engine, thinker.root(), for_tokens(45)).node();
  for (int round = 0; round < 2; ++round) {
    for (const Node& child : expand(thinker.engine, parent, 3, governed({loop})))
      CHECK(child.output().usage.reasoning_tokens == 50 + 3 + 16 - 45);
  }
}

TEST_CASE("copies of a shared set do not see each other's changes") {
  std::mt19937_64 random(1);
  std::vector<std::pair<SharedHashSet, std::set<std::uint64_t>>> sets(1);
  for (int i = 0; i < 30'000; ++i) {
    if (i % 1000 == 999) sets.push_back(sets[random() % sets.size()]);
    auto& [ours, plain] = sets[random() % sets.size()];
    // Half of them differ only in their high bits, and so go deep.
    const std::uint64_t hash = random() % 4096 << (i % 2 * 52);
    REQUIRE(ours.insert(hash) == plain.insert(hash).second);
  }
}

TEST_CASE("confidence is judged over a window, at the end of a step") {
  // The fake's confidence is 0.005 + 0.95 * (4 - entropy).
  const auto falling = [](int at) { return at < 43 ? 2.0F : 0.0F; };
  const auto rising = [](int at) { return at < 43 ? 0.0F : 2.0F; };
  const auto fires_at = [](int tokens, const std::function<float(int)>& entropy,
                           ConfidenceGovernor governor) {
    governor.window = 16;
    check_lands(in_every_way({.text = steps(12), .entropy = entropy}, governed({governor})), tokens,
                ThinkingEnd::kConverged, GovernorKind::kConfidence);
    check_left_alone({.text = steps(12), .entropy = [](int /*at*/) { return 1.0F; }}, governor);
  };
  fires_at(60, falling, {.entropy_below = 0.1});
  fires_at(59, falling, {.entropy_below = 0.1, .step = ""});
  fires_at(44, falling, {.entropy_trend_below = -0.1, .step = ""});
  fires_at(60, falling, {.confidence_above = 3.7});
  fires_at(60, rising, {.confidence_below = 2});
  fires_at(50, rising, {.confidence_trend_below = -0.5});
  fires_at(20, rising, {.entropy_below = 0.1});
  fires_at(40, rising, {.entropy_below = 0.1, .entropy_trend_below = 0.01});
}

TEST_CASE("a governor can prune, and respects the minimum") {
  Script script{.text = steps(12), .entropy = [](int /*at*/) { return 0.0F; }};
  ConfidenceGovernor governor{.window = 16, .entropy_below = 0.1};
  RunOptions options = governed({governor});
  options.thinking.minimum = 35;
  CHECK(in_every_way(script, options).usage.reasoning_tokens == 40);

  governor.action = GovernorAction::kPrune;
  for (const char* prompt : {"?[", "?"}) {
    script.prompt = prompt;
    const Output output = in_every_way(script, governed({governor}));
    CHECK(output.tokens.size() == 20);
    CHECK(output.finish_reason == FinishReason::kPruned);
    CHECK(output.governor == GovernorKind::kConfidence);
  }
  Thinker thinker(script);
  const Node root = thinker.root();
  const auto live = thinker.engine.stats().pages_live;
  CHECK(start(thinker.engine, root, governed({governor})).node().pruned());
  CHECK(thinker.engine.stats().pages_live == live);
  // An answer that follows a thought is not judged.
  CHECK(!in_every_way({.text = "ab]" + steps(5), .replies = {}, .entropy = script.entropy},
                      governed({governor}))
             .governor);
}

TEST_CASE("a value head reads the hidden state at the end of each step") {
  const Script script{.text = steps(12), .entropy = [](int at) { return static_cast<float>(at); }};
  const ValueHead head{.weights = {0.1F, 0, 0}, .bias = -4.5, .threshold = 0.5};
  check_lands(in_every_way(script, governed({head})), 50, ThinkingEnd::kConverged,
              GovernorKind::kValueHead);
  check_left_alone(script, ValueHead{.weights = {0.01F, 0, 0}, .bias = -4.5, .threshold = 0.5});
  const ValueHead falling{
      .weights = {-0.1F, 0, 0}, .bias = 2.5, .threshold = 0.5, .action = GovernorAction::kPrune};
  const Output pruned = in_every_way(script, governed({head, falling}));
  CHECK(pruned.tokens.size() == 30);
  CHECK(pruned.finish_reason == FinishReason::kPruned);
}

Script probed(std::function<Token(int)> answer) {
  Script script{.text = letters(600), .after_cue = std::move(answer)};
  for (const char digit : {'1', '2', '7'}) script.replies[digit] = '}';
  return script;
}

TEST_CASE("probes land a thought once its answer has settled, and leave no trace in it") {
  const AnswerProbe probe{.cue = ids_of("="), .every = 45, .agree = 3, .certainty = 0};
  const Script script = probed([](int at) { return at < 400 ? '1' + at / 45 % 2 : '7'; });
  const Output output = in_every_way(script, governed({probe}));
  check_lands(output, 495, ThinkingEnd::kConverged, GovernorKind::kAnswerProbe);
  CHECK(output.reasoning == script.text.substr(0, 495));
  CHECK(output.usage.probe_tokens == 11 * 2);
  check_left_alone(probed([](int at) { return '1' + at / 45 % 2; }), probe);
  check_left_alone(probed([](int /*at*/) { return '}'; }), probe);

  // Each probe computes its closer, its cue and its digit, and nothing of the thought again. The
  // landing finds the last one's closer.
  Thinker thinker(script);
  thinker.request(governed({probe}));
  CHECK(thinker.engine.stats().tokens_computed == 2 + count_of(output.tokens) - 1 + 11 * 3 - 1);
}

TEST_CASE(
    "a run that is cancelled, pruned or landed at any step of a probe leaves nothing behind") {
  const RunOptions options =
      governed({AnswerProbe{.cue = ids_of("="), .every = 28, .agree = 9, .certainty = 0}});
  for (int steps = 26; steps < 36; ++steps) {
    for (const int way : {0, 1, 2}) {
      Thinker thinker(probed([](int /*at*/) { return '7'; }));
      const Node root = thinker.root();
      thinker.backend->pause();
      const Run run = start(thinker.engine, root, options);
      for (int i = 0; i < steps; ++i) thinker.step();
      if (way == 0) run.cancel();
      if (way == 1) root.prune();
      if (way == 2) run.land();
      thinker.backend->resume();
      const Output output = run.node().output();
      CHECK(letters(600).starts_with(output.reasoning));
      CHECK(output.text == (way == 2 ? "OK" : ""));
      if (way == 0) {
        const Output rest = start(thinker.engine, run.node(), options).node().output();
        CHECK(output.usage.reasoning_tokens + rest.usage.reasoning_tokens == 9 * 28);
      }
      root.close_tree();
      CHECK(thinker.engine.stats().pages_live == 0);
      thinker.check_integrity();
    }
  }
}

TEST_CASE("a probe's answer is its first line, up to an unmatched brace") {
  const auto hash_of = [](const char* text) {
    ProbeAnswer answer;
    answer.add(text, 0);
    return answer.hash(1);
  };
  CHECK(hash_of("\n 4 2.\nbecause") == hash_of("42} so"));
  CHECK(hash_of("4.2") != hash_of("42"));
  CHECK(hash_of("\\frac{1}{2}}") != hash_of("\\frac{1}{3}}"));
  CHECK(hash_of(" }1") == 0);
}

TEST_CASE("a probe's answer counts only if the model was sure of its tokens") {
  const auto counts = [](const std::vector<std::pair<const char*, float>>& tokens) {
    ProbeAnswer answer;
    for (const auto& [text, probability] : tokens) answer.add(text, std::log(probability));
    return answer.hash(0.9) != 0;
  };
  CHECK(counts({{"4", 0.96F}, {"2", 0.96F}, {"}", 1.0F}}));
  CHECK(!counts({{"4", 0.94F}, {"2", 0.94F}, {"}", 1.0F}}));
  CHECK(counts({{"42", 1.0F}, {"}.", 0.5F}}));
  CHECK(!counts({{"42}", 0.5F}}));
}

TEST_CASE("by default, probes come further apart as the thought grows") {
  Script script = probed([](int /*at*/) { return '7'; });
  script.text = letters(1900);
  // Sixteen probes are 64 tokens apart. The gap is then 128 up to 1,536 tokens, and then 192.
  const AnswerProbe probe{.cue = ids_of("="), .agree = 21, .certainty = 0};
  check_lands(in_every_way(script, governed({probe})), 1728, ThinkingEnd::kConverged,
              GovernorKind::kAnswerProbe);
}

TEST_CASE("wrong governors are refused") {
  Thinker thinker({"abc"});
  for (const auto& wrong :
       std::vector<std::vector<Governor>>{{LoopGovernor{.ngram = 0}},
                                          {LoopGovernor{.threshold = NAN}},
                                          {LoopGovernor{}, LoopGovernor{}},
                                          {ConfidenceGovernor{}},
                                          {ConfidenceGovernor{.window = 0, .entropy_below = 1}},
                                          {AnswerProbe{.every = 0}},
                                          {AnswerProbe{.cue = {-1}}},
                                          {AnswerProbe{.certainty = NAN}},
                                          {AnswerProbe{.certainty = 1.5}},
                                          {ValueHead{.weights = {1}}},
                                          {ValueHead{.weights = {1, 1, NAN}}},
                                          {ValueHead{.weights = {1, 1, 1}, .layer = 4}}}) {
    CHECK(error_of([&] { thinker.request(governed(wrong)); }) == ErrorCode::kArgument);
  }
}

}  // namespace
}  // namespace reasoning_core::test
