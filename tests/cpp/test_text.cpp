#include "scripted.h"

namespace reasoning_core::test {
namespace {

TEST_CASE("a character split over tokens, forks and limits comes out whole") {
  const std::string text = "é数🙂";
  CHECK(Scripted(bytes_of(text)).stream().text == text);
  for (int cut = 1; cut < count_of(text); ++cut) {
    Scripted model(bytes_of(text));
    const Node root = model.engine.open_tree(model.prompt).node();
    const Output head = model.stream([&] { return start(model.engine, root, for_tokens(cut)); });
    const Node middle = root.children().front();
    const Output tail = model.stream([&] { return start(model.engine, middle, {}); });
    CHECK(head.text + tail.text == text);
    CHECK(middle.children().front().path_text() == "?" + text + "<eos>");
  }
  CHECK(Scripted(bytes_of(text)).stream(for_tokens(3)).text == "é\uFFFD");
  CHECK(Scripted({"a\xE6", "b\x80", "\xF0\x9F"}).stream().text == "a\uFFFDb\uFFFD\uFFFD");
}

TEST_CASE("a stop is held back until it is certain, and its token stays") {
  const Output stopped = Scripted({"xE", "N", "Dy", "more"}).stream(stopping({"END"}));
  CHECK(stopped.text == "x");
  CHECK(stopped.raw_text == "xENDy");
  CHECK(stopped.tokens.size() == 3);
  CHECK(stopped.finish_reason == FinishReason::kStop);
  CHECK(Scripted({"xE", "N", "Z"}).stream(stopping({"END"})).text == "xENZ");
  CHECK(Scripted({"xE", "N"}).stream(stopping({"END"})).text == "xEN");
  CHECK(Scripted({"a", "a", "a", "b"}).stream(stopping({"aab"})).text == "a");
  CHECK(Scripted({"abcd"}).stream(stopping({"abcd", "c", "bc"})).text == "a");
  CHECK(Scripted({"ND."}, ids_of("E")).stream(stopping({"END"})).text == "ND.");
}

TEST_CASE("stop matching goes on across a fork, but one stop does not fire twice") {
  Scripted model({"a\n", "\n", "\nb", "\n\n"});
  const Node root = model.engine.open_tree(model.prompt).node();
  RunOptions options = stopping({"\n\n"}, StopScope::kAll);
  options.max_tokens = 1;
  const Node first = expand(model.engine, root, 1, options)[0];
  options.max_tokens = 9;
  const Node second = expand(model.engine, first, 1, options)[0];
  CHECK(second.output().tokens.size() == 1);
  CHECK(second.output().finish_reason == FinishReason::kStop);
  for (const Node& node : {second, second.at(1)}) {
    CHECK(expand(model.engine, node, 1, options)[0].output().text == "\nb");
  }
}

TEST_CASE("min_tokens passes over stops, and a stop token is not shown") {
  RunOptions options = stopping({"."});
  options.min_tokens = 3;
  CHECK(Scripted({"a", ".", "b", ".", "c"}).stream(options).text == "a.b");
  options = {};
  options.stop_token_ids = {kSpecial + 2};
  const Output output = Scripted({"a", "b", "c"}).stream(options);
  CHECK(output.text == "a");
  CHECK(output.raw_text == "ab");
  CHECK(output.finish_reason == FinishReason::kStop);
}

TEST_CASE("the phase comes from the prompt") {
  const Output open = Scripted({"a", "</think>", "b"}, ids_of("?<think>\n")).stream();
  CHECK(open.reasoning == "a");
  CHECK(open.text == "b");
  CHECK(open.thinking_end == ThinkingEnd::kNatural);
  CHECK(open.usage.reasoning_tokens == 1);
  const Output closed = Scripted({"a</think>", "b"}, ids_of("<think>\n\n</think>\n")).stream();
  CHECK(closed.reasoning.empty());
  CHECK(closed.text == "a</think>b");
  CHECK(!closed.thinking_end);
  // A user who mentions the marker has not opened the model's thinking.
  CHECK(Scripted({"a"}, joined(ids_of("what is <think>?"), {kEos})).stream().text == "a");
  CHECK(Scripted({"a"}, joined(ids_of("<think>"), {kSpecial})).stream(for_tokens(1)).reasoning ==
        "a");
}

TEST_CASE("markers are found wherever the tokens split them") {
  const std::string text = "\n<think>x<y</think>z<b>";
  std::vector<Pieces> splits{{text}, bytes_of(text)};
  for (std::size_t i = 1; i < text.size(); ++i)
    splits.push_back({text.substr(0, i), text.substr(i)});
  for (const Pieces& pieces : splits) {
    const Output output = Scripted(pieces).stream();
    CHECK(output.reasoning == "x<y");
    CHECK(output.text == "\nz<b>");
  }
  CHECK(Scripted({"<think>a", "</thi", "nk>"}).stream(for_tokens(2)).reasoning == "a</thi");
}

TEST_CASE("a child finishes the marker that its parent began") {
  Scripted model({"<think>a</th", "ink>b"});
  const Node root = model.engine.open_tree(model.prompt).node();
  const Node whole = expand(model.engine, root, 1, {})[0];
  const Output child = expand(model.engine, whole.at(1), 1, {})[0].output();
  CHECK(child.text == "b");
  CHECK(child.reasoning.empty());
  CHECK(child.thinking_end == ThinkingEnd::kNatural);
}

TEST_CASE("a stop's scope decides whether thinking can end a run") {
  const Pieces pieces = bytes_of("Q: hm</think>42 Q: more");
  const Output answer = Scripted(pieces, ids_of("<think>")).stream(stopping({"Q:", "<"}));
  CHECK(answer.reasoning == "Q: hm");
  CHECK(answer.text == "42 ");
  const Output all =
      Scripted(pieces, ids_of("<think>")).stream(stopping({"</think>"}, StopScope::kAll));
  CHECK(all.raw_text == "Q: hm</think>");
  CHECK(all.reasoning == "Q: hm");
  CHECK(Scripted(bytes_of("<think>a</think>b<c")).stream(stopping({"<"})).text == "b");
}

TEST_CASE("how text falls into tokens changes nothing that is shown") {
  const Pieces parts{"<think>", "</think>", "</th", "<",        "a", "b",
                     "ab",      "\n",       "é",    "\xE6\x95", ">"};
  for (int seed = 0; seed < seed_count(150); ++seed) {
    INFO("seed ", seed);
    std::mt19937 random(seed);
    const auto text_of = [&](int count, int choices) {
      std::string text;
      for (int i = 0; i < count; ++i) text += parts[below(random, choices)];
      return text;
    };
    // A thought that is left open would land, and the script would be out of step after that.
    const std::string text =
        (seed % 3 == 0 ? "<think>" : "") + text_of(14, count_of(parts)) + "</think>.";
    const RunOptions options = stopping({text_of(2, 9), text_of(1, 9) + "a"},
                                        seed % 2 == 0 ? StopScope::kAll : StopScope::kAnswer);
    Pieces pieces;
    for (std::size_t at = 0; at < text.size(); at += pieces.back().size()) {
      pieces.push_back(text.substr(at, 1 + below(random, 5)));
    }
    const Output whole = Scripted({text}).stream(options);
    const Output split = Scripted(pieces).stream(options);
    CHECK(split.text == whole.text);
    CHECK(split.reasoning == whole.reasoning);
  }
}

}  // namespace
}  // namespace reasoning_core::test
