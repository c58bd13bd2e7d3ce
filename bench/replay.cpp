// Replays texts through the suffix drafter, with no model. Each line of standard input is a
// prompt's token ids, a semicolon, and an answer's. It learns only from what came before each step.
#include <chrono>
#include <iostream>
#include <sstream>
#include <string>

#include "base/numeric.h"
#include "draft/draft_tree.h"

namespace reasoning_core::draft {
namespace {

constexpr float kLeastProbability = 0.01F;

std::vector<Token> read_ids(const std::string& text) {
  std::istringstream stream(text);
  std::vector<Token> ids;
  for (Token id = 0; stream >> id;) ids.push_back(id);
  return ids;
}

struct Replay {
  void run(const std::vector<Token>& prompt, const std::vector<Token>& answer) {
    const auto start = std::chrono::steady_clock::now();
    ++scope.tree;
    Context context = suffix.learn_given(scope, {}, prompt);
    for (int done = 0; done < count_of(answer); ++steps) {
      tree.reset(context, most_drafts);
      tree.grow(suffix, scope, most_drafts, kLeastProbability);
      tree.rank(most_drafts, kLeastProbability, ranked);
      for (const int node : ranked) tree.nodes[node].chosen = true;
      int node = 0;
      do {
        const Token token = answer[done++];
        suffix.learn_output(scope, context, token);
        context = context.then(token);
        node = tree.child(node, token);
      } while (done < count_of(answer) && node != DraftTree::kNoNode && tree.nodes[node].chosen);
    }
    tokens += count_of(answer);
    time += std::chrono::steady_clock::now() - start;
  }

  int most_drafts = 7;
  SuffixDrafter suffix;
  Scope scope;
  DraftTree tree;
  std::vector<int> ranked;
  double tokens = 0, steps = 0;
  std::chrono::duration<double, std::micro> time{};
};

}  // namespace
}  // namespace reasoning_core::draft

// NOLINTNEXTLINE(bugprone-exception-escape): a benchmark may end with the exception's message.
int main(int count, char** arguments) {
  using namespace reasoning_core::draft;
  Replay replay;
  if (count > 1) replay.most_drafts = std::stoi(arguments[1]);
  for (std::string prompt, answer;
       std::getline(std::cin, prompt, ';') && std::getline(std::cin, answer);) {
    replay.run(read_ids(prompt), read_ids(answer));
  }
  std::cout << static_cast<long>(replay.tokens) << " tokens, " << replay.tokens / replay.steps
            << " a step, " << replay.time.count() / replay.steps << " us a step\n";
}
