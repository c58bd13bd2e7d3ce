#include "engine/probe.h"

#include <utility>

namespace reasoning_core {

void leave_on_probe(RadixTree& cache, SamplingRun& run, std::span<const Token> tokens) {
  run.probe = std::make_unique<Probe>(Probe{cache.fork(run.cursor)});
  for (const Token token : tokens) cache.advance(run.cursor, token, run.running);
  run.next_output = run.cursor.length - 1;
}

void return_from_probe(RadixTree& cache, SamplingRun& run) {
  if (!run.probe) return;
  const Probe probe = *std::exchange(run.probe, nullptr);
  const double certainty = run.rules->find<AnswerProbe>()->certainty;
  using Kind = Intervention::Kind;
  run.trace->intervene({.kind = probe.is_whole ? Kind::kProbe : Kind::kAbandonedProbe,
                        .answer = probe.answer.hash(certainty),
                        .probe_tokens = probe.tokens});
  if (run.running) {
    cache.pin(probe.home);
    cache.unpin(run.cursor);
  }
  cache.release(std::exchange(run.cursor, probe.home), Release::kDiscard);
  run.next_output = run.cursor.length - 1;
  release_probed(cache, run);
  run.probed = cache.fork(run.cursor);
}

void release_probed(RadixTree& cache, SamplingRun& run) {
  if (run.probed.page) cache.release(std::exchange(run.probed, {}), Release::kDiscard);
}

}  // namespace reasoning_core
