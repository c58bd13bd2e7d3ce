// The frames around an answer: Harmony's headers, and tags such as Granite's.
#include <random>

#include "decode/text_decoder.h"
#include "scripted.h"

namespace reasoning_core::test {
namespace {

const Pieces kHarmonyTokens{"<|start|>", "<|channel|>", "<|message|>", "<|end|>"};

Pieces message(const std::string& channel, const std::string& text) {
  return {"<|start|>", "assistant", "<|channel|>", channel, "<|message|>", text, "<|end|>"};
}

TEST_CASE("headers are in the markup, and in neither the thinking nor the answer") {
  Vocabulary vocabulary = with_pieces(kHarmonyTokens);
  Pieces pieces = message("analysis", "hm");
  for (const std::string& piece : message("commentary to=functions.f", "{}"))
    pieces.push_back(piece);
  Tokens tokens{0};
  for (const std::string& piece : pieces) tokens = joined(tokens, vocabulary.spell(piece));
  tokens.push_back(kEos);
  FakeEngine fake(64, {}, vocabulary);
  fake.backend->script = [&](int position) { return tokens.at(position); };
  const Output output = generate(fake.engine, {'?'}, {});
  CHECK(output.reasoning == "hm");
  CHECK(output.text == "{}");
  CHECK(output.markup.text.ends_with("to=functions.f<|message|>{}<|end|>"));
  CHECK(std::ranges::count(output.markup.shown, true) == 2);
  CHECK(output.markup.ends_turn);
}

TEST_CASE("a stream of any framed text joins to the whole") {
  Pieces pieces{"assistant",  "analysis",    "final", "<think>", "</think>",
                "<response>", "</response>", "</",    "<",       "response",
                ">",          " ",           "a"};
  pieces.insert(pieces.end(), kHarmonyTokens.begin(), kHarmonyTokens.end());
  Vocabulary granite = with_pieces({});
  granite.finish(known_reply_format(granite, "<response></response> for"));
  for (const auto& markers : {granite.markers, with_pieces(kHarmonyTokens).markers}) {
    REQUIRE(!markers->frame.open.empty());
    for (unsigned seed = 0; seed < 3000; ++seed) {
      std::mt19937 random(seed);
      TextDecoder decoder;
      decoder.use_markers(markers, seed % 2 == 0);
      Delta streamed, whole;
      std::size_t position = 0;
      for (int left = 12; left > 0; --left) {
        const std::string& piece = pieces[random() % pieces.size()];
        decoder.push(piece, piece.starts_with("<|"), TextDecoder::Source::kSampled);
        position = decoder.read(position, streamed);
      }
      decoder.push("<eos>", true, TextDecoder::Source::kSampled);
      decoder.end_sequence();
      decoder.finish({}, false);
      decoder.read(position, streamed);
      decoder.read(0, whole);
      INFO(decoder.raw_text());
      REQUIRE(streamed.text == whole.text);
      REQUIRE(streamed.reasoning == whole.reasoning);
      REQUIRE(streamed.markup.text == whole.markup.text);
    }
  }
}

}  // namespace
}  // namespace reasoning_core::test
