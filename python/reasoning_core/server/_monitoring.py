"""The routes for health probes, routers and Prometheus. They need no key."""

import datetime
import time

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

import reasoning_core as rc

from ._access_log import record_of
from ._errors import Refusal
from ._service import Service


class _Watchdog:
    """Measures how long the engine has had work without progress, from the stats at each probe."""

    def __init__(self) -> None:
        self._progress: object = None
        self._since = 0.0

    def seconds_stalled(self, stats: rc.Stats) -> float:
        is_halted = stats.paused or stats.asleep
        has_work = stats.runs_running + stats.runs_waiting > 0 and not is_halted
        progress = stats.steps, stats.tokens_generated, stats.disk_hits, stats.remote_hits
        if not has_work or progress != self._progress:
            self._progress, self._since = progress if has_work else None, time.monotonic()
        return time.monotonic() - self._since


def _load_of(service: Service, stats: rc.Stats) -> dict[str, object]:
    """Returns the worker's load for /v1/loads.

    A search counts as all the branches that it may run at once, even between its rounds.
    """
    pool_pages = service.gen.info().kv_cache_bytes // stats.page_bytes
    used_pages = stats.device_bytes_live // stats.page_bytes
    return {
        "dp_rank": 0,
        "num_running_reqs": stats.runs_running,
        "num_waiting_reqs": max(stats.runs_waiting, service.tenants.sequences - stats.runs_running),
        "num_used_tokens": used_pages * stats.page_tokens,
        "max_total_num_tokens": pool_pages * stats.page_tokens,
        "token_usage": used_pages / pool_pages,
    }


def add_monitoring(app: FastAPI, service: Service) -> None:
    watchdog = _Watchdog()

    def read_stats(request: Request) -> tuple[rc.Stats, float]:
        record_of(request.scope).is_routine = True
        stats = service.gen.stats()
        return stats, watchdog.seconds_stalled(stats)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health(request: Request) -> Response:
        _, stalled = read_stats(request)
        service.gen.generate_many([])  # This call raises once the engine is closed.
        if stalled > service.limits.health_seconds:
            message = f"the engine has work, and has made no progress for {stalled:.0f} s"
            raise Refusal(503, message, code="engine_stalled")
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        read_stats(request)
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    @app.get("/v1/loads")
    async def loads(request: Request) -> Response:
        now = datetime.datetime.now(datetime.UTC).isoformat()
        stats, _ = read_stats(request)
        load = _load_of(service, stats) | {"steps": stats.steps}
        return JSONResponse({"timestamp": now, "dp_rank_count": 1, "loads": [load]})

    @app.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": rc.__version__})
