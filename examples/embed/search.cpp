// Three times over, samples four steps, keeps the likeliest and prunes the others.
//
//   search MODEL_FOLDER TOKEN_ID...
//
// The path's text goes to stderr, and its ids to stdout.
#include <reasoning_core/engine.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <numeric>
#include <vector>

namespace rc = reasoning_core;

namespace {

double mean_logprob(const rc::Node& node) {
  const std::vector<float> logprobs = node.output().logprobs;
  return std::accumulate(logprobs.begin(), logprobs.end(), 0.0) / logprobs.size();
}

rc::Node best_step(rc::Engine& engine, const rc::Node& from) {
  rc::RunOptions options = engine.default_options();
  options.max_tokens = 16;
  options.sampling.temperature = 0.7F;
  options.seed = 7;
  std::vector<rc::Node> steps;
  for (const rc::Run& run : engine.expand({&from, 1}, 4, options)) steps.push_back(run.node());
  const rc::Node best = std::ranges::max(steps, {}, mean_logprob);
  for (const rc::Node& step : steps) {
    if (step.id() != best.id()) step.prune();
  }
  return best;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: " << argv[0] << " MODEL_FOLDER TOKEN_ID...\n";
    return 2;
  }
  try {
    std::vector<rc::Token> prompt;
    for (int i = 2; i < argc; ++i) prompt.push_back(std::atoi(argv[i]));
    rc::Engine engine(argv[1]);
    rc::Node node = engine.open_tree(prompt).node();
    for (int step = 0; step < 3 && node.output().finish_reason != rc::FinishReason::kEos; ++step)
      node = best_step(engine, node);
    std::cerr << node.path_text() << '\n';
    for (const rc::Token token : node.path_tokens()) std::cout << token << ' ';
    std::cout << '\n';
  } catch (const rc::Error& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
