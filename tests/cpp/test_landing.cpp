// What a landing feeds. In a script, "[" opens thinking and "]" closes it.
#include <numeric>

#include "thinker.h"

namespace reasoning_core::test {
namespace {

const std::string kEndlessThought = repeated("abcdefghij", 60);
const std::string kLanding = "\n\nEnd.\n]\n";

// Its default landing is kLanding, and it answers "OK" after that or after a bare closer.
Script warned(const std::string& text = kEndlessThought) {
  return {.text = text,
          .replies = {{']', 'O'}, {'\n', 'O'}, {'O', 'K'}, {'K', '$'}},
          .vocabulary = thinking_vocabulary("\n\nEnd.\n", "\n")};
}

std::string written(const RunOptions& options) {
  return spelling(in_every_way(warned(), options).tokens);
}

TEST_CASE("a wrap-up comes before the closer, is listed as forced, and is outside the budget") {
  const Output output = in_every_way(warned(), thinking({.budget = 5}));
  CHECK(spelling(output.tokens) == "abcde" + kLanding + "OK$");
  std::vector<int> forced(kLanding.size());
  std::iota(forced.begin(), forced.end(), 5);
  CHECK(output.forced_indices == forced);
  CHECK(output.usage.reasoning_tokens == 5);
  CHECK(output.reasoning == "abcde\n\nEnd.\n");
  CHECK(output.text == "\nOK");
  CHECK(output.thinking_end == ThinkingEnd::kBudget);
}

TEST_CASE("every cause of a landing feeds the wrap-up") {
  const auto lands = [](const Output& output) {
    return spelling(output.tokens).ends_with(kLanding + "OK$");
  };
  CHECK(lands(in_every_way(warned(), governed({LoopGovernor{.ngram = 4, .window = 32}}))));
  CHECK(lands(in_every_way(
      warned(), governed({ConfidenceGovernor{.window = 4, .entropy_below = 99, .step = ""}}))));
  CHECK(lands(in_every_way(warned(), thinking({.answer_tokens = 3}, 40))));

  Thinker thinker(warned());
  thinker.backend->pause();
  const Run run = submit(thinker.engine, thinker.prompt, thinking({}));
  thinker.step();
  run.land();
  thinker.backend->resume();
  CHECK(lands(run.node().output()));

  thinker.engine.set_quota("", 40);
  const Output limited = thinker.request(thinking({}));
  CHECK(lands(limited));
  CHECK(limited.usage.reasoning_tokens == 40 - 10 - count_of(kLanding));
}

TEST_CASE(
    "a caller's wrap-up gets the model's white space, and a lead-in takes the place of some") {
  CHECK(written(thinking({.budget = 2, .wrap_up = ids_of("So")})) == "abSo\n]\nOK$");
  CHECK(written(thinking({.budget = 2, .wrap_up = ids_of("So\n")})) == "abSo\n]\nOK$");
  CHECK(written(thinking({.budget = 2, .lead_in = ids_of("O")})) == "ab\n\nEnd.\n]OK$");
  CHECK(written(thinking({.budget = 2, .close = ids_of("]"), .wrap_up = ids_of("So")})) ==
        "abSo]OK$");
}

TEST_CASE("a budget of 0, a caller's markers and an empty wrap-up feed only the closer") {
  CHECK(written(thinking({.budget = 0})) == "]OK$");
  CHECK(written(thinking({.budget = 0, .wrap_up = ids_of("So")})) == "]OK$");
  CHECK(written(thinking({.budget = 2, .wrap_up = Tokens{}})) == "ab]OK$");
  CHECK(written(thinking({.budget = 2, .close = ids_of("]")})) == "ab]OK$");
  CHECK(written(thinking({.budget = 2, .open = Tokens{}})) == "ab]OK$");
}

TEST_CASE("a wrap-up counts towards max_tokens, and never takes the answer's place") {
  Thinker thinker(warned());
  for (int limit = 2; limit < 60; ++limit) {
    for (const Thinking& settings :
         {Thinking{.budget = 6}, Thinking{.budget = 100}, Thinking{.answer_tokens = 2}}) {
      CAPTURE(limit);
      const Output output = thinker.request(thinking(settings, limit));
      CHECK(count_of(output.tokens) <= limit);
      CHECK(output.text.find('O') != std::string::npos);
      if (limit >= 24) CHECK(output.reasoning.ends_with("End.\n"));
    }
  }
}

TEST_CASE("a wrap-up trips no stop, and the closer after it can") {
  RunOptions options = thinking({.budget = 2});
  options.stop_scope = StopScope::kAll;
  options.stop = {"\n", "End"};
  options.stop_token_ids = {'.'};
  CHECK(written(options) == "ab" + kLanding + "OK$");
  options.stop = {"</think>"};
  CHECK(written(options) == "ab\n\nEnd.\n]");
}

TEST_CASE("a turn that would end within its thought lands, and an answer follows") {
  for (const std::optional<int> budget : {std::optional<int>(), std::optional(50)}) {
    const Output output = in_every_way(warned("It is 42.$"), thinking({.budget = budget}));
    CHECK(spelling(output.tokens) == "It is 42." + kLanding + "OK$");
    CHECK(output.thinking_end == ThinkingEnd::kNatural);
    CHECK(!output.governor);
  }
  // The fake takes the next id in place of a banned one.
  const Script silent{.text = "42$", .replies = {{']', '$'}}};
  CHECK(in_every_way(silent, thinking({})).text == "%");
  CHECK(in_every_way(silent, thinking({.lead_in = ids_of("No")})).text == "No");
}

TEST_CASE("after its own closer too, a model neither ends its turn nor begins another unanswered") {
  for (const char next : {'$', '@'}) {
    Script script{.text = repeated("so ", 9) + "] " + next + "@", .prompt = "$@?[", .replies = {}};
    script.vocabulary.pieces['@'].kind = TokenKind::kSpecial;
    CHECK(in_every_way(script, thinking({})).raw_text.ends_with(next == '$' ? "> %@$" : "> A@$"));
  }
}

TEST_CASE("the steps of a path land where a request with the path's limit would") {
  Thinker thinker(warned());
  for (const int limit : {12, 40, 100}) {
    const Output plain = thinker.request(thinking({.answer_tokens = limit / 4}, limit));
    for (const int length : {1, 7}) {
      Output whole;
      for (Node node = thinker.root(); whole.finish_reason != FinishReason::kEos;) {
        RunOptions options = thinking({}, length);
        options.step = {limit, count_of(whole.tokens)};
        node = start(thinker.engine, node, options).node();
        extend(whole, node.output());
      }
      check_alike(whole, plain);
    }
  }
}

TEST_CASE("a step's end stops it only once it is long enough, in a loaded tree too") {
  Thinker thinker({kEndlessThought});
  RunOptions options = thinking({});
  options.stop_scope = StopScope::kAll;
  options.step = {.path_limit = 500, .end = "c", .min_tokens = 5};
  const Node step = start(thinker.engine, thinker.root(), options).node();
  CHECK(step.output().reasoning == "abcdefghijab");
  const TemporaryFolder folder;
  step.save_tree(folder.path / "tree");
  check_same(thinker.engine.load_tree(folder.path / "tree").root.children().front().output(),
             step.output());
  options.stop = {"b"};
  CHECK(start(thinker.engine, thinker.root(), options).node().output().reasoning == "a");
}

}  // namespace
}  // namespace reasoning_core::test
