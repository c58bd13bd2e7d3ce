#include "engine/probe.h"

#include <utility>

namespace reasoning_core {

void leave_on_probe(RadixTree& cache, Job& job, std::span<const Token> tokens) {
  job.probe = std::make_unique<Probe>(Probe{cache.fork(job.cursor)});
  for (const Token token : tokens) cache.advance(job.cursor, token, job.running);
  job.next_output = job.cursor.length - 1;
}

void return_from_probe(RadixTree& cache, Job& job) {
  if (!job.probe) return;
  const Probe probe = *std::exchange(job.probe, nullptr);
  using Kind = Intervention::Kind;
  job.trace->intervene({.kind = probe.is_whole ? Kind::kProbe : Kind::kAbandonedProbe,
                        .answer = probe.answer.hash(),
                        .probe_tokens = probe.tokens});
  if (job.running) {
    cache.pin(probe.home);
    cache.unpin(job.cursor);
  }
  cache.release(std::exchange(job.cursor, probe.home), Release::kDiscard);
  job.next_output = job.cursor.length - 1;
  release_probed(cache, job);
  job.probed = cache.fork(job.cursor);
}

void release_probed(RadixTree& cache, Job& job) {
  if (job.probed.page) cache.release(std::exchange(job.probed, {}), Release::kDiscard);
}

}  // namespace reasoning_core
