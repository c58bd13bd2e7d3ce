"""Prometheus metrics. Those that vLLM also has use vLLM's names, so that its dashboards work."""

import itertools
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

import reasoning_core as rc

_SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5)]
_TOKENS = [step * 10**power for power in range(7) for step in (1, 2, 5)]
_COUNTERS = {
    "vllm:spec_decode_num_draft_tokens": ("draft_tokens_proposed", "Guesses verified."),
    "vllm:spec_decode_num_accepted_tokens": ("draft_tokens_accepted", "Guesses that were right."),
    "vllm:generation_tokens": ("tokens_generated", "Tokens generated."),
    "vllm:num_preemptions": ("suspensions", "Runs suspended."),
    "reasoning_core:tokens_recomputed": ("tokens_recomputed", "Tokens whose KV was lost."),
    "reasoning_core:tokens_replayed": ("tokens_replayed", "Tokens computed again for a state."),
    "reasoning_core:draft_tokens_proposed": ("draft_tokens_proposed", "Guesses verified."),
    "reasoning_core:draft_tokens_accepted": ("draft_tokens_accepted", "Guesses that were right."),
    "reasoning_core:disk_errors": ("disk_errors", "Pages that the disk lost or refused."),
    "reasoning_core:remote_hits": ("remote_hits", "Pages read from the remote cache."),
    "reasoning_core:remote_bytes_written": ("remote_bytes_written", "KV published."),
    "reasoning_core:remote_errors": ("remote_errors", "Outages, and damaged or refused pages."),
}
_GAUGES = {
    "vllm:num_requests_running": ("runs_running", "Sequences in the batch."),
    "vllm:num_requests_waiting": ("runs_waiting", "Sequences that are queued or suspended."),
    "reasoning_core:pages_live": ("pages_live", "Pages that a node or a run holds."),
    "reasoning_core:pages_cached": ("pages_cached", "Pages kept for reuse."),
    "reasoning_core:device_bytes": ("device_bytes", "KV on the device."),
    "reasoning_core:host_bytes": ("host_bytes", "KV in the host cache."),
    "reasoning_core:disk_bytes": ("disk_bytes", "KV in the disk cache."),
    "reasoning_core:remote_available": ("remote_available", "1 while the remote cache is in use."),
}
_LATENCIES = {
    "vllm:request_queue_time_seconds": ("queue", "Until a sequence has a place in the batch."),
    "vllm:request_prefill_time_seconds": ("prefill", "From then until its first token."),
    "vllm:request_decode_time_seconds": ("decode", "From its first token until its last."),
    "vllm:inter_token_latency_seconds": (
        "between_tokens",
        "Between the steps that give it tokens.",
    ),
}


class _EngineCollector(Collector):
    def __init__(self, gen: rc.Generator, model: str) -> None:
        self._gen = gen
        self._model = model

    def collect(self) -> Iterator[Metric]:
        stats = self._gen.stats()
        for kind, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for name, (field, meaning) in table.items():
                family = kind(name, meaning, labels=["model_name"])
                family.add_metric([self._model], getattr(stats, field))
                yield family
        usage = GaugeMetricFamily(
            "vllm:kv_cache_usage_perc", "The device pool's live share, to 1.", labels=["model_name"]
        )
        usage.add_metric([self._model], stats.device_bytes_live / self._gen.info().kv_cache_bytes)
        yield usage
        latencies = self._gen.latencies()
        for name, (stage, meaning) in _LATENCIES.items():
            measured: rc.Histogram = getattr(latencies, stage)
            bounds = [*map(str, measured.bounds), "+Inf"]
            buckets = list(zip(bounds, itertools.accumulate(measured.counts), strict=True))
            histogram = HistogramMetricFamily(name, meaning, labels=["model_name"])
            histogram.add_metric([self._model], buckets, measured.sum)
            yield histogram


class Metrics:
    """One server's metrics.

    They have their own registry, since a process may hold several servers.
    """

    def __init__(self, gen: rc.Generator, model: str) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(gen, model))
        self._model = model

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ["model_name", *labels], registry=registry)

        def histogram(name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
            made = Histogram(name, meaning, ["model_name"], registry=registry, buckets=buckets)
            return made.labels(model)

        self._prompt_counters = [
            counter("vllm:prompt_tokens", "Tokens in prompts.").labels(model),
            counter("vllm:prefix_cache_queries", "Prompt tokens looked up.").labels(model),
        ]
        self._hits = counter("vllm:prefix_cache_hits", "Prompt tokens found.").labels(model)
        self._ends = counter("vllm:request_success", "Sequences answered.", "finished_reason")
        self._governed = counter("reasoning_core:governed", "Sequences cut short.", "governor")
        self._handovers = counter("reasoning_core:handovers", "Prompts sent away.", "outcome")
        self._replies = counter("reasoning_core:replies", "Requests that are over.", "status")
        self._aborts = counter("reasoning_core:aborts", "Replies that were given up.", "cause")
        for cause in ("disconnected", "stalled"):
            self._aborts.labels(model, cause)
        self.first_token = histogram("vllm:time_to_first_token_seconds", "From arrival.", _SECONDS)
        self._whole = histogram("vllm:e2e_request_latency_seconds", "From arrival on.", _SECONDS)
        self._prompts = histogram("vllm:request_prompt_tokens", "Of each sequence.", _TOKENS)
        self._outputs = histogram("vllm:request_generation_tokens", "Of each sequence.", _TOKENS)
        self.longest_output = histogram(
            "vllm:request_max_num_generation_tokens", "Of each request's longest.", _TOKENS
        )

    def count_prompt(self, usage: rc.Usage) -> None:
        for counter in self._prompt_counters:
            counter.inc(usage.prompt_tokens)
        self._hits.inc(usage.cached_tokens)

    def count_handover(self, succeeded: bool) -> None:
        self._handovers.labels(self._model, "published" if succeeded else "failed").inc()

    def count_end(self, reason: str, result: rc.Completion, seconds: float) -> None:
        self._ends.labels(self._model, reason).inc()
        self._whole.observe(seconds)
        self._prompts.observe(result.usage.prompt_tokens)
        self._outputs.observe(result.usage.completion_tokens)
        if result.governor:
            self._governed.labels(self._model, result.governor).inc()

    def count_aborted(self, sequences: int) -> None:
        if sequences:
            self._ends.labels(self._model, "abort").inc(sequences)

    def count_reply(self, status: int) -> None:
        self._replies.labels(self._model, str(status)).inc()

    def count_abort(self, cause: str) -> None:
        self._aborts.labels(self._model, cause).inc()
