// This header has a scripted model that thinks, for the tests of thinking budgets and governors.
// Its helpers run one script in several ways, such as with drafts or in a chain of nodes, and check
// that every way produces the same output.
#pragma once

#include <map>

#include "fake_backend.h"

namespace reasoning_core::test {

// Single bytes stand for the thinking markers and the end-of-sequence token, so that a script is a
// plain string and the fake drafters can guess its tokens.
constexpr Token kOpener = '[', kCloser = ']', kEnd = '$';

// Returns a vocabulary of bytes with thinking markers. Its default wrap-up is `wrap_up`, and
// `after_closer` is the text that its chat template puts after a closed thought.
inline Vocabulary thinking_vocabulary(const std::string& wrap_up = "",
                                      const std::string& after_closer = "") {
  Vocabulary vocabulary = byte_vocabulary();
  vocabulary.pieces[kOpener].bytes = "<think>";
  vocabulary.pieces[kCloser].bytes = "</think>";
  vocabulary.pieces[kEnd].kind = TokenKind::kSpecial;
  vocabulary.eos = {kEnd};
  vocabulary.finish();
  vocabulary.wrap_up = ids_of(wrap_up);
  vocabulary.after_closer = ids_of(after_closer);
  return vocabulary;
}

inline std::string spelling(const Tokens& tokens) { return {tokens.begin(), tokens.end()}; }

inline std::string repeated(const std::string& text, int times) {
  std::string whole;
  for (int i = 0; i < times; ++i) whole += text;
  return whole;
}

// A Script says which tokens a FakeBackend writes.
struct Script {
  // The model writes one character of `text` at each position after the prompt, and then kEnd.
  std::string text;
  std::string prompt = "?[";
  // Wherever a key of `replies` occurs, the model writes that key's value next, in place of `text`.
  // By default, the model answers "OK" after a closed thought, and then ends.
  std::map<char, char> replies{{']', 'O'}, {'O', 'K'}, {'K', '$'}};
  // If this is set, it chooses the token that follows "=", which is the cue of the tests' probes.
  std::function<Token(int own_position)> after_cue{};
  std::function<float(int own_position)> entropy{};
  Vocabulary vocabulary = thinking_vocabulary();

  void give_to(FakeBackend& backend) const {
    const int first = count_of(prompt);
    backend.script = [text = text, first](int position) {
      return position - first < count_of(text)
                 ? static_cast<unsigned char>(text[std::max(0, position - first)])
                 : kEnd;
    };
    backend.reply = [own = *this, first](const Row& row) {
      if (row.token == '=' && own.after_cue) return own.after_cue(row.position - first - 1);
      const auto found = own.replies.find(static_cast<char>(row.token));
      return found == own.replies.end() ? kNoToken : found->second;
    };
    if (entropy)
      backend.entropy = [at = entropy, first](int position) { return at(position - first); };
  }
};

// A Thinker is a FakeEngine whose model follows a Script.
struct Thinker : FakeEngine {
  explicit Thinker(const Script& script, FakeDrafting drafting = {}, int pages = 4096,
                   const EngineOptions& options = {})
      : Thinker(script, new FakeBackend(pages), drafting, options) {}

  Node root() { return engine.open_tree(prompt).node(); }
  Output request(const RunOptions& options) { return generate(engine, prompt, options); }

  Tokens prompt;

 private:
  Thinker(const Script& script, FakeBackend* made, FakeDrafting& drafting,
          const EngineOptions& options)
      : FakeEngine(made, nullptr, options, (script.give_to(*made), drafting.make(made)),
                   script.vocabulary),
        prompt(ids_of(script.prompt)) {}
};

inline RunOptions thinking(Thinking settings, std::optional<int> max_tokens = {}) {
  RunOptions options;
  options.sampling.temperature = 0;
  options.thinking = std::move(settings);
  options.max_tokens = max_tokens;
  return options;
}

inline RunOptions governed(std::vector<Governor> governors) {
  RunOptions options = thinking({});
  options.governors = std::move(governors);
  return options;
}

// Checks that two outputs agree. It does not compare their text, which a chain of nodes has only in
// pieces.
inline void check_alike(const Output& ours, const Output& plain) {
  CHECK(spelling(ours.tokens) == spelling(plain.tokens));
  CHECK(ours.logprobs == plain.logprobs);
  CHECK(ours.entropies == plain.entropies);
  CHECK(ours.forced_indices == plain.forced_indices);
  CHECK(ours.finish_reason == plain.finish_reason);
  CHECK(ours.thinking_end == plain.thinking_end);
  CHECK(ours.governor == plain.governor);
  CHECK(ours.usage.probe_tokens == plain.usage.probe_tokens);
}

inline void extend(Output& whole, const Output& part) {
  for (const int index : part.forced_indices)
    whole.forced_indices.push_back(count_of(whole.tokens) + index);
  whole.tokens = joined(whole.tokens, part.tokens);
  whole.logprobs.insert(whole.logprobs.end(), part.logprobs.begin(), part.logprobs.end());
  whole.entropies.insert(whole.entropies.end(), part.entropies.begin(), part.entropies.end());
  whole.finish_reason = part.finish_reason;
  if (part.thinking_end &&
      whole.thinking_end.value_or(ThinkingEnd::kNatural) == ThinkingEnd::kNatural)
    whole.thinking_end = part.thinking_end;
  if (part.governor) whole.governor = part.governor;
  whole.usage.probe_tokens += part.usage.probe_tokens;
}

// Generates the output as a chain of nodes of at most `length` tokens each, and returns their
// joined output. If `between` is set, it may replace each node with an equal one before that node
// is expanded.
inline Output in_pieces(Thinker& thinker, RunOptions options, int length,
                        const std::function<Node(const Node&)>& between = {}) {
  options.max_tokens = length;
  Output whole;
  Node node = thinker.root();
  do {
    if (between) node = between(node);
    node = start(thinker.engine, node, options).node();
    extend(whole, node.output());
  } while (whole.finish_reason == FinishReason::kLength);
  return whole;
}

inline void check_under_drafts(const Script& script, const RunOptions& options, const Output& plain,
                               const std::function<void(Engine&)>& prepare = {}) {
  using Model = FakeDrafting::Model;
  for (const FakeDrafting& drafting :
       {FakeDrafting{.model = Model::kSmall}, FakeDrafting{.suffix = true, .model = Model::kHead},
        FakeDrafting{.model = Model::kSmall, .misses = [](int at) { return at % 3 == 0; }}}) {
    Thinker drafted(script, drafting);
    if (prepare) prepare(drafted.engine);
    check_alike(drafted.request(options), plain);
    if (plain.tokens.size() > plain.forced_indices.size() + (drafting.suffix ? 100 : 8))
      CHECK(drafted.engine.stats().draft_tokens_accepted > 0);
    CHECK(drafted.engine.stats().pages_live == 0);
    drafted.check_integrity();
  }
}

inline void check_in_pieces(const Script& script, const RunOptions& options, const Output& plain) {
  Thinker thinker(script);
  for (const int length : {1, 7}) check_alike(in_pieces(thinker, options, length), plain);
  const int length = 3 + count_of(plain.tokens) / 7;
  check_alike(in_pieces(thinker, options, length,
                        [](const Node& node) { return node.at(count_of(node.output().tokens)); }),
              plain);
  const TemporaryFolder folder;
  check_alike(
      in_pieces(thinker, options, length,
                [&](const Node& node) {
                  node.save_tree(folder.path / "tree");
                  const Node loaded =
                      thinker.engine.load_tree(folder.path / "tree").root.tree_nodes().back();
                  check_alike(loaded.output(), node.output());
                  return loaded;
                }),
      plain);
  CHECK(thinker.engine.stats().pages_live == 0);
}

// Checks that six runs each produce `plain`, in a pool with room for only one and a half of them.
// They are in different namespaces, so they cannot share pages.
inline void check_under_pressure(const Script& script, const RunOptions& options,
                                 const Output& plain) {
  const int pages = pages_for(count_of(script.prompt) + count_of(plain.tokens) + 32);
  Thinker tight(script, {}, pages + pages / 2);
  tight.backend->pause();
  std::vector<Run> runs;
  for (const char* name : {"a", "b", "c", "d", "e", "f"})
    runs.push_back(submit(tight.engine, tight.prompt, options, 0, name));
  tight.backend->resume();
  for (const Run& run : runs) check_alike(run.node().output(), plain);
  if (plain.tokens.size() > 400) CHECK(tight.engine.stats().suspensions > 0);
  CHECK(tight.engine.stats().pages_live == 0);
  tight.check_integrity();
}

// Returns the output of a plain run of the script, after checking that drafts, forks, backtracking,
// saving and suspension all produce the same output.
inline Output in_every_way(const Script& script, const RunOptions& options) {
  Thinker thinker(script);
  const Output plain = thinker.request(options);
  CHECK(thinker.engine.stats().tokens_recomputed == 0);
  for (int i = 0; i < count_of(plain.tokens); i += 1 + i / 16) {
    const Tokens path = joined(thinker.prompt, {plain.tokens.begin(), plain.tokens.begin() + i});
    CHECK(plain.logprobs[i] == FakeBackend::expected_logprob(path, plain.tokens[i]));
  }
  check_under_drafts(script, options, plain);
  if (!options.max_tokens) check_in_pieces(script, options, plain);
  check_under_pressure(script, options, plain);
  return plain;
}

}  // namespace reasoning_core::test
