// Budgets, minimums, markers, quotas and load. In a script, "[" opens thinking and "]" closes it.
#include "thinker.h"

namespace reasoning_core::test {
namespace {

const std::string kEndless = repeated("abcdefghij", 60);

TEST_CASE("a budget gives exactly that many thinking tokens, the closer and an answer") {
  for (const int budget : {0, 1, 8, 31, 450}) {
    for (const bool opened_by_model : {false, true}) {
      const std::string opening = opened_by_model ? "[" : "";
      const Output output = in_every_way({opening + kEndless, opened_by_model ? "?" : "?["},
                                         thinking({.budget = budget}));
      CHECK(spelling(output.tokens) == opening + kEndless.substr(0, budget) + "]OK$");
      CHECK(output.usage.reasoning_tokens == budget);
      CHECK(output.forced_indices == std::vector{count_of(opening) + budget});
      CHECK(output.text == "OK");
      CHECK(output.thinking_end == ThinkingEnd::kBudget);
      CHECK(output.governor == GovernorKind::kBudget);
    }
  }
}

TEST_CASE("a thought within its budget, and a model that does not think, are left alone") {
  const Output output =
      in_every_way({"abcdefgh]"}, thinking({.budget = 8, .lead_in = ids_of("so ")}));
  CHECK(spelling(output.tokens) == "abcdefgh]OK$");
  CHECK(output.thinking_end == ThinkingEnd::kNatural);
  CHECK(!output.governor);
  CHECK(in_every_way({"abcdefgh", "?"}, thinking({.budget = 2})).text == "abcdefgh");
}

TEST_CASE("the budget is cumulative, and a marker just after a landing does not show") {
  const auto tokens_of = [](const std::string& text, const std::string& answer) {
    const Output output = in_every_way({.text = text, .replies = {}},
                                       thinking({.budget = 4, .lead_in = ids_of(":")}));
    CHECK(output.text == answer);
    CHECK(output.usage.reasoning_tokens == 4);
    CHECK(output.thinking_end == ThinkingEnd::kBudget);
    return spelling(output.tokens);
  };
  CHECK(tokens_of("abcdef [gyz", ": yz") == "abcd]: []yz$");
  CHECK(tokens_of("abcdef]y", ":y") == "abcd]:]y$");
  CHECK(tokens_of("abcdefx[g]", ":x<think>g</think>") == "abcd]:x[g]$");
}

TEST_CASE("a model that only ever reopens its thinking is made to answer") {
  // The fake takes the next id in place of a banned one.
  const Script stubborn{.text = kEndless, .replies = {{']', ' '}, {' ', '['}, {'\\', '$'}}};
  const Output output = in_every_way(stubborn, thinking({.budget = 2}));
  CHECK(spelling(output.tokens) == "ab] [] \\$");
}

TEST_CASE("markers of several tokens are fed whole, and count as no thinking") {
  Thinking settings{.budget = 12, .open = ids_of("<<"), .close = ids_of("end>")};
  Script script{.text = "<<abcdefghijklmnop", .prompt = "?", .replies = {{'>', 'O'}, {'O', '$'}}};
  Output output = in_every_way(script, thinking(settings));
  CHECK(spelling(output.tokens) == "<<abcdefghijklend>O$");
  CHECK(output.reasoning == "abcdefghijkl");
  CHECK(output.usage.reasoning_tokens == 12);

  script = {.text = "aenenend>", .prompt = "?<<", .replies = script.replies};
  output = in_every_way(script, thinking(settings));
  CHECK(output.reasoning == "aenen");
  CHECK(output.usage.reasoning_tokens == 5);
  CHECK(output.thinking_end == ThinkingEnd::kNatural);

  settings.minimum = 7;
  output = in_every_way({.text = "aend>...bend>", .prompt = "?<<", .replies = script.replies},
                        thinking(settings));
  CHECK(output.raw_text == "aendWaitbend>O$");
  CHECK(output.reasoning == "aWaitb");

  settings.open = Tokens{};
  script = {.text = kEndless, .prompt = "an example's end> ", .replies = script.replies};
  CHECK(spelling(in_every_way(script, thinking(settings)).tokens) == "abcdefghijabend>O$");
}

TEST_CASE("the markers are those that the vocabulary has") {
  Vocabulary vocabulary = byte_vocabulary();
  CHECK(vocabulary.markers->closer == ids_of("</think>"));
  vocabulary.pieces[1].bytes = "[THINK]";
  vocabulary.pieces[2].bytes = "[/THINK]";
  vocabulary.finish();
  FakeEngine fake(64, {}, vocabulary);
  fake.backend->script = [](int /*position*/) { return 'a'; };
  const Output output = generate(fake.engine, {1}, thinking({.budget = 2}, 4));
  CHECK(output.raw_text == "aa[/THINK]a");
  CHECK(output.text == "a");
}

TEST_CASE("before its minimum, a thought that would end waits") {
  for (const char ending : {']', '$'}) {
    const Script script{std::string("abc") + ending + "...de" + ending + "...fghi]"};
    const Output output = in_every_way(script, thinking({.minimum = 14}));
    CHECK(spelling(output.tokens) == "abcWaitdeWaitfghi]OK$");
    CHECK(output.thinking_end == ThinkingEnd::kNatural);
    CHECK(output.forced_indices == std::vector{3, 4, 5, 6, 9, 10, 11, 12});
    CHECK(spelling(in_every_way(script, thinking({.budget = 5, .minimum = 5})).tokens) ==
          "abcWa]OK$");
  }
  CHECK(spelling(in_every_way({"abc]"}, thinking({.minimum = 3})).tokens) == "abc]OK$");
}

TEST_CASE("tokens are kept for the answer") {
  const Script talker{.text = kEndless, .replies = {}};
  const auto lengths = [&](const Thinking& settings) {
    const Output output = in_every_way(talker, thinking(settings, 40));
    return std::pair(count_of(output.reasoning), count_of(output.text));
  };
  CHECK(lengths({.answer_tokens = 5}) == std::pair(34, 5));
  CHECK(lengths({.answer_tokens = 5, .lead_in = ids_of("so")}) == std::pair(32, 7));
  CHECK(lengths({.answer_tokens = 100}) == std::pair(0, 39));
  CHECK(lengths({.budget = 38}) == std::pair(38, 1));
  CHECK(lengths({.budget = 39}) == std::pair(29, 10));
  CHECK(lengths({}) == std::pair(40, 0));
}

TEST_CASE("a lead-in stops nothing, and a fed closer does") {
  RunOptions options = thinking({.budget = 2, .lead_in = ids_of("\n:")});
  options.stop = {"\n"};
  options.stop_token_ids = {':'};
  const Script script{.text = "abcdexy\nz", .replies = {}};
  CHECK(in_every_way(script, options).text == "\n:xy");
  options.stop = {"</think>"};
  options.stop_scope = StopScope::kAll;
  CHECK(spelling(in_every_way(script, options).tokens) == "ab]");
}

TEST_CASE("given text is not counted, and a new turn has a new budget") {
  Thinker thinker({kEndless});
  const Node first = start(thinker.engine, thinker.root(), thinking({}, 3)).node();
  const RunOptions options = thinking({.budget = 5});
  const Node observed = first.append(ids_of("12345678")).node();
  const Node answered = start(thinker.engine, observed, options).node();
  CHECK(answered.output().usage.reasoning_tokens == 2);
  const Node next = start(thinker.engine, answered.append(ids_of("q$[")).node(), options).node();
  CHECK(next.output().usage.reasoning_tokens == 5);
  CHECK(next.path_answer() == "OK");
  // Some templates put nothing between the model's end of a turn and its next thought.
  const Node again = start(thinker.engine, answered.append(ids_of("q[")).node(), options).node();
  CHECK(again.output().usage.reasoning_tokens == 5);
  CHECK(again.path_answer() == "OK");
  // From before the closer, a larger budget thinks on.
  CHECK(start(thinker.engine, answered.at(2), thinking({.budget = 9}))
            .node()
            .output()
            .usage.reasoning_tokens == 4);
}

TEST_CASE("land() closes the thought at the next token, even with drafts in flight") {
  for (const auto model : {FakeDrafting::Model::kNone, FakeDrafting::Model::kSmall}) {
    Thinker thinker({kEndless}, {.model = model});
    thinker.backend->pause();
    const Run run = submit(thinker.engine, thinker.prompt, thinking({.minimum = 500}));
    while (run.output().tokens.size() < 20) thinker.step();
    const std::size_t length = run.output().tokens.size();
    run.land();
    thinker.backend->resume();
    const Output output = run.node().output();
    CHECK(spelling(output.tokens) == kEndless.substr(0, length) + "]OK$");
    CHECK(output.thinking_end == ThinkingEnd::kRequested);
    run.land();
  }
}

TEST_CASE("a namespace's quota lands a run, and then refuses") {
  const Script talker{.text = kEndless, .replies = {}};
  const auto limit = [](Engine& engine) { engine.set_quota("", 40); };
  Thinker thinker(talker);
  limit(thinker.engine);
  const Output output = thinker.request(thinking({}));
  CHECK(output.usage.reasoning_tokens == 29);
  CHECK(output.tokens.size() == 40);
  CHECK(output.thinking_end == ThinkingEnd::kBudget);
  CHECK(output.governor == GovernorKind::kQuota);
  CHECK(output.finish_reason == FinishReason::kLength);
  check_under_drafts(talker, thinking({}), output, limit);
  CHECK(thinker.engine.quota("") == 0);
  CHECK(error_of([&] { thinker.request({}); }) == ErrorCode::kQuota);
  CHECK(!generate(thinker.engine, thinker.prompt, thinking({}), 0, "other").governor);

  limit(thinker.engine);
  CHECK(!thinker.request(thinking({}, 40)).governor);
  thinker.engine.set_quota("", std::nullopt);
  CHECK(thinker.request(thinking({})).reasoning == kEndless);
}

TEST_CASE("runs that draw on one quota all answer, and those that wait end without computing") {
  Thinker thinker({kEndless}, {}, 4096, {.max_batch = 4});
  thinker.engine.set_quota("", 400);
  std::vector<Prompt> prompts(300, {thinker.prompt});
  const std::vector<Run> runs = thinker.engine.generate(prompts, thinking({}));
  std::size_t total = 0;
  for (const Run& run : runs) total += run.node().output().tokens.size();
  CHECK(total == 400);
  for (int i = 0; i < 4; ++i) CHECK(runs[i].output().text == "OK");
  CHECK(runs.back().output().tokens.empty());
  CHECK(runs.back().output().governor == GovernorKind::kQuota);
  CHECK(thinker.engine.stats().pages_live == 0);
}

TEST_CASE("the runs of a call share a tree's quota equally, however fast each goes") {
  std::vector<std::vector<Tokens>> outcomes;
  for (const auto model : {FakeDrafting::Model::kNone, FakeDrafting::Model::kSmall}) {
    Script script{.text = "", .replies = {}};
    Thinker thinker(script, {.model = model});
    thinker.backend->script = nullptr;
    thinker.backend->alphabet = 32;
    const Node root = thinker.root();
    root.set_tree_quota(403);
    auto& outcome = outcomes.emplace_back();
    for (const Node& child : expand(thinker.engine, root, 4, for_tokens(1000))) {
      CHECK(child.output().usage.reasoning_tokens == 74);
      CHECK(child.output().tokens.size() == 100);
      outcome.push_back(child.output().tokens);
    }
    CHECK(root.tree_quota() == 3);
    CHECK(error_of([&] { expand(thinker.engine, root, 4, {}); }) == ErrorCode::kQuota);
    // A node that a quota ended goes on as any other.
    root.set_tree_quota(std::nullopt);
    const Node cut = root.children().front();
    CHECK(start(thinker.engine, cut, for_tokens(1)).node().output().tokens.front() ==
          FakeBackend::expected_token(cut.path_tokens(), 7, 0, 32));
    thinker.check_integrity();
  }
  CHECK(outcomes[0] == outcomes[1]);
}

TEST_CASE("budgets shrink with the share of runs that are served, down to the floor") {
  const auto first_of = [](int runs, std::optional<LoadPolicy> policy, FakeDrafting drafting = {}) {
    Thinker thinker({kEndless}, std::move(drafting), 4096, {.max_batch = 1, .load_policy = policy});
    const auto started = thinker.engine.generate(std::vector<Prompt>(runs, {thinker.prompt}),
                                                 thinking({.budget = 100}));
    CHECK(started.back().node().output().usage.reasoning_tokens == 100);
    const Output output = started.front().output();
    CHECK(output.text == "OK");
    const bool acted = output.usage.reasoning_tokens < 100;
    CHECK(output.thinking_end == (acted ? ThinkingEnd::kLoad : ThinkingEnd::kBudget));
    CHECK(output.governor == (acted ? GovernorKind::kLoad : GovernorKind::kBudget));
    return output.usage.reasoning_tokens;
  };
  CHECK(first_of(1, LoadPolicy{10}) == 100);
  CHECK(first_of(4, LoadPolicy{10}) == 25);
  CHECK(first_of(4, LoadPolicy{10}, {.model = FakeDrafting::Model::kSmall}) == 25);
  CHECK(first_of(50, LoadPolicy{10}) == 10);
  CHECK(first_of(50, std::nullopt) == 100);
}

TEST_CASE("wrong thinking options are refused") {
  Thinker thinker({kEndless});
  for (const Thinking& wrong : std::vector<Thinking>{{.budget = -1},
                                                     {.budget = 3, .minimum = 4},
                                                     {.answer_tokens = -1},
                                                     {.close = Tokens{}},
                                                     {.open = ids_of("a"), .close = ids_of("ab")},
                                                     {.close = Tokens(65, 'x')},
                                                     {.close = Tokens{0xC3}},
                                                     {.lead_in = {kEnd}},
                                                     {.wrap_up = Tokens{kEnd}},
                                                     {.wrap_up = ids_of("so]")},
                                                     {.wait = {256}}}) {
    CHECK(error_of([&] { thinker.request(thinking(wrong)); }) == ErrorCode::kArgument);
  }
  CHECK(error_of([&] { thinker.engine.set_quota("", -1); }) == ErrorCode::kArgument);
}

}  // namespace
}  // namespace reasoning_core::test
