"""Prometheus metrics. Those that vLLM has too keep its names, so that its dashboards work."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

import reasoning_core as rc

_SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5)]
_COUNTERS = {
    "vllm:generation_tokens": ("tokens_generated", "Tokens generated."),
    "vllm:num_preemptions": ("suspensions", "Runs suspended."),
    "reasoning_core:tokens_recomputed": ("tokens_recomputed", "Tokens whose KV was lost."),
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


class Metrics:
    """In a registry of its own, since a process may hold several servers."""

    def __init__(self, gen: rc.Generator, model: str) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(gen, model))
        self._model = model

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ["model_name", *labels], registry=registry)

        def seconds(name: str, meaning: str) -> Histogram:
            made = Histogram(name, meaning, ["model_name"], registry=registry, buckets=_SECONDS)
            return made.labels(model)

        self._prompt_counters = [
            counter("vllm:prompt_tokens", "Tokens in prompts.").labels(model),
            counter("vllm:prefix_cache_queries", "Prompt tokens looked up.").labels(model),
        ]
        self._hits = counter("vllm:prefix_cache_hits", "Prompt tokens found.").labels(model)
        self._ends = counter("vllm:request_success", "Sequences answered.", "finished_reason")
        self._governed = counter("reasoning_core:governed", "Sequences cut short.", "governor")
        self._handovers = counter("reasoning_core:handovers", "Prompts sent away.", "outcome")
        self.first_token = seconds("vllm:time_to_first_token_seconds", "From a request's arrival.")
        self.between_tokens = seconds("vllm:inter_token_latency_seconds", "Between tokens.")
        self.whole = seconds("vllm:e2e_request_latency_seconds", "From arrival to the last token.")

    def count_prompt(self, usage: rc.Usage) -> None:
        for counter in self._prompt_counters:
            counter.inc(usage.prompt_tokens)
        self._hits.inc(usage.cached_tokens)

    def count_handover(self, succeeded: bool) -> None:
        self._handovers.labels(self._model, "published" if succeeded else "failed").inc()

    def count_end(self, reason: str, governor: str | None) -> None:
        self._ends.labels(self._model, reason).inc()
        if governor:
            self._governed.labels(self._model, governor).inc()


class Stopwatch:
    """For one sequence."""

    def __init__(self, metrics: Metrics, arrival: float) -> None:
        self._metrics = metrics
        self._arrival = self._last = arrival
        self._tokens = 0

    def add(self, tokens: int) -> None:
        """Tokens that come together share the time since those before them."""
        if tokens == 0:
            return
        now = time.monotonic()
        if self._tokens == 0:
            self._metrics.first_token.observe(now - self._arrival)
        else:
            self._metrics.between_tokens.observe((now - self._last) / tokens)
        self._last = now
        self._tokens += tokens

    def stop(self, all_tokens: int) -> None:
        self.add(all_tokens - self._tokens)
        self._metrics.whole.observe(time.monotonic() - self._arrival)
