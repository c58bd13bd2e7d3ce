// Where a thinking marker counts, and where it is text. Every output is streamed as well.
#include "scripted.h"

namespace reasoning_core::test {
namespace {

// One token for each marker, one for each byte, and one for all.
std::vector<Pieces> spellings_of(const Pieces& pieces) {
  std::string text;
  for (const std::string& piece : pieces) text += piece;
  return {pieces, bytes_of(text), {text}};
}

// Also with a fork after every token.
void check_reading(const Pieces& given, const std::string& reasoning, const std::string& text,
                   const RunOptions& options = {}) {
  for (const Pieces& pieces : spellings_of(given)) {
    INFO(pieces.size(), " tokens, for ", text);
    Scripted model(pieces);
    const Output output = model.stream(options);
    CHECK(output.reasoning == reasoning);
    CHECK(output.text == text);

    RunOptions one = options;
    one.max_tokens = 1;
    Node node = model.engine.open_tree(model.prompt).node();
    do {
      node = start(model.engine, node, one).node();
    } while (node.output().finish_reason == FinishReason::kLength);
    CHECK(node.path_reasoning() == reasoning);
    CHECK(node.path_answer() == text);
  }
}

TEST_CASE("a marker that the model cannot mean is text") {
  check_reading({"The ", "<think>", " tag opens."}, "", "The <think> tag opens.");
  check_reading({"split('", "</think>", "')"}, "", "split('</think>')");
  check_reading({"<think>", "a", "</think>", "f('", "<think>", "b", "</think>", "')"}, "a",
                "f('<think>b</think>')");
  check_reading({"<think>", "a", "</think>", "\n", "<think>", "b"}, "a", "\n<think>b");
  check_reading({"<think>", "on ", "<think>", " tags", "</think>", "b"}, "on <think> tags", "b");
}

TEST_CASE("a marker counts at the start of a turn and of a thought") {
  check_reading({" \n", "<think>", "\n", "<think>", "a", "</think>", "b"}, "\na", " \nb");
  check_reading({"\n", "</think>", "b"}, "", "\nb");
  check_reading({"<think>", "a", "</think>", "\n", "</think>", "b"}, "a", "\nb");
  check_reading({"<", "b>"}, "", "<b>");
}

TEST_CASE("a marker that has a token of its own is not spelt from others") {
  const Output output =
      Scripted({"<think>", "a", "</", "think", ">", "b", "</think>", "c"}).stream();
  CHECK(output.reasoning == "a</think>b");
  CHECK(output.text == "c");
  CHECK(Scripted({"<", "think>", "a", "<think>"}).stream().text == "<think>a<think>");
}

TEST_CASE("a marker that is a special token shows where it is text") {
  Vocabulary vocabulary = byte_vocabulary();
  vocabulary.pieces[1] = {"[THINK]", TokenKind::kSpecial};
  vocabulary.pieces[2] = {"[/THINK]", TokenKind::kSpecial};
  vocabulary.finish();
  FakeEngine fake(64, {}, vocabulary);
  fake.backend->script = [](int position) { return Tokens{0, 1, 'a', 2, 'b', 2}.at(position); };
  const Output output = generate(fake.engine, {'?'}, for_tokens(5));
  CHECK(output.reasoning == "a");
  CHECK(output.text == "b[/THINK]");
}

TEST_CASE("white space after the closer trips no stop") {
  const Pieces pieces{"<think>", "hm", "</think>", "\n\n", "Paris.", "\n\n", "More"};
  for (const StopScope scope : {StopScope::kAnswer, StopScope::kAll}) {
    for (const char* stop : {"\n\n", "\n"})
      check_reading(pieces, "hm", "Paris.", stopping({stop}, scope));
    check_reading(pieces, "hm", "\n\nParis.\n\n", stopping({"More"}, scope));
    check_reading(pieces, "hm", "\n", stopping({"\nP"}, scope));
  }
  check_reading({"\n\n", "Paris."}, "", "", stopping({"\n\n"}));
}

TEST_CASE("markers in a chat's history set no phase, also after backtracking and loading") {
  const Tokens history = ids_of("What does <think> do?");
  for (const bool opens : {false, true}) {
    Scripted model({"a", "b"}, joined(history, ids_of(opens ? "|<think>" : "|")));
    const Node root = model.engine.open_tree(model.prompt, "", 0, count_of(history)).node();
    const TemporaryFolder folder;
    root.save_tree(folder.path / "tree");
    for (const Node& node : {root, root.at(count_of(model.prompt)),
                             model.engine.load_tree(folder.path / "tree").root}) {
      const Output output = start(model.engine, node, for_tokens(2)).node().output();
      CHECK((opens ? output.reasoning : output.text) == "ab");
    }
  }
}

TEST_CASE("after an append within an answer, the model opens a thought only on a new line") {
  for (const char last : {'\n', '`'}) {
    Scripted model({"a", "(given)", "<think>", "b"});
    const Node root = model.engine.open_tree(model.prompt).node();
    const Node given = start(model.engine, root, for_tokens(1)).node().append(Tokens{last}).node();
    const Output output = start(model.engine, given, for_tokens(2)).node().output();
    CHECK(output.text == (last == '\n' ? "" : "<think>b"));
  }
}

}  // namespace
}  // namespace reasoning_core::test
