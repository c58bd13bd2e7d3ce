// What a token or a node costs the host as a thought or a tree grows.
#include <malloc.h>

#include <functional>

#include "instant_backend.h"
#include "workloads.h"

namespace reasoning_core::bench {
namespace {

constexpr int kParts = 8;

Engine instant_engine(int pool_pages, int host_pages) {
  draft::Drafters drafters{.suffix = std::make_unique<draft::SuffixDrafter>()};
  return Engine(EngineCore::create(describe_without_tokenizer(instant_spec()),
                                   std::make_unique<InstantBackend>(pool_pages, host_pages), {},
                                   nullptr, std::move(drafters)));
}

double heap_bytes() {
  const auto heap = ::mallinfo2();
  return static_cast<double>(heap.uordblks + heap.hblkhd);
}

// Each call of `grow` adds `units`. It reports the first, the middle and the last.
void measure(const char* unit, int units, const std::function<void()>& grow,
             std::vector<HostResult>& results) {
  for (int part = 1; part <= kParts; ++part) {
    const double before = heap_bytes();
    const double seconds = seconds_of(grow);
    if (part != 1 && part % (kParts / 2) != 0) continue;
    const std::string name = concat(unit, ", in eighth ", part);
    results.push_back({"time for " + name, seconds * 1e6 / units, "us"});
    results.push_back({"memory for " + name, (heap_bytes() - before) / units, "bytes"});
  }
}

Node child_of(Engine& engine, const Node& parent, const RunOptions& options) {
  return engine.expand({&parent, 1}, 1, options).front().node();
}

// Three quarters of it end up on the host.
void measure_thought(std::vector<HostResult>& results) {
  constexpr int kTokens = 131'072;
  Engine engine = instant_engine(pages_for(kTokens) / 4, pages_for(kTokens));
  RunOptions options = sampled(kTokens / kParts);
  options.governors = {LoopGovernor{}};
  Node end = engine.open_tree(std::vector<Token>{0}).node();
  const auto grow = [&] { end = child_of(engine, end, options); };
  measure("a token of 131,072", kTokens / kParts, grow, results);
}

void measure_tree(std::vector<HostResult>& results) {
  constexpr int kChain = 10'000;
  constexpr int kOthers = 90'000;
  constexpr int kChildren = 50;
  Engine engine = instant_engine(1 << 20, 0);
  RunOptions options = sampled(4);
  const Node root = engine.open_tree(std::vector<Token>{0}).node();
  Node end = root;
  const auto lengthen = [&] {
    for (int i = 0; i < kChain / kParts; ++i) end = child_of(engine, end, options);
  };
  measure("a node of a chain of 10,000", kChain / kParts, lengthen, results);
  const auto widen = [&] {
    for (int i = 0; i < kOthers / kParts / kChildren; ++i, ++options.seed)
      finish_all(engine.expand({&root, 1}, kChildren, options), 4);
  };
  measure("a node of 90,000 beside it", kOthers / kParts, widen, results);
}

}  // namespace

std::vector<HostResult> run_length_workloads() {
  std::vector<HostResult> results;
  measure_thought(results);
  measure_tree(results);
  return results;
}

}  // namespace reasoning_core::bench
