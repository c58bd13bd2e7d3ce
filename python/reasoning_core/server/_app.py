"""The routes."""

import functools
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Unpack

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException

import reasoning_core as rc

from .. import _checks, _specs, _view
from . import _bodies
from ._completions import Answering, prepare_chat, prepare_text
from ._errors import Refusal, refusal_for
from ._exchange import Channel, Exchange, json_response
from ._handover import HEARTBEAT_SECONDS, Handover
from ._limits import Limits
from ._messages import Template
from ._prefilling import prefill
from ._service import Service
from ._trees import RemoteTree, Trees, node_json

_SET_BY_REQUESTS = {"namespace", "index", "tools", "grammar", "prompt_logprobs", "top_logprobs"}
_NODE_ACTIONS: dict[str, tuple[type[_bodies.Body], Callable[..., Awaitable[object]]]] = {
    "expand": (_bodies.Expand, RemoteTree.expand),
    "append": (_bodies.Append, RemoteTree.append),
    "at": (_bodies.At, RemoteTree.at),
    "score": (_bodies.Score, RemoteTree.score),
    "prune": (_bodies.Body, RemoteTree.prune),
}


def create_app(
    gen: rc.Generator,
    *,
    model: str = "default",
    api_keys: Mapping[str, str] | None = None,
    limits: Limits | None = None,
    scorers: Mapping[str, rc.search.Scorer] | None = None,
    prefill_workers: Sequence[str] = (),
    prefill_key: str | None = None,
    **defaults: Unpack[rc.Options],
) -> FastAPI:
    """An app to run or to mount. It needs no lifespan events, and does not close `gen`.

    Args:
        model: The name that clients ask for.
        api_keys: Each key's namespace. Without any, all callers share the namespace "".
        scorers: More that a search may name, such as an `rc.ValueHead`.
        prefill_workers: The URLs of servers that put long prompts in `gen`'s remote cache.
        prefill_key: Their API key.
        defaults: For what a request leaves out. A thinking budget here is also a ceiling.
    """
    _check(gen)
    if not isinstance(scorers, Mapping | None):
        _checks.wrong_type("scorers", "a dict from names to scorers", scorers)
    for scorer in (scorers or {}).values():
        _checks.scorer(scorer)
    if taken := defaults.keys() & _SET_BY_REQUESTS:
        raise rc.ArgumentError(f"{taken.pop()} cannot have a default, since each request sets it")
    # So that a wrong default fails here, and not in every request.
    trial: Any = {**defaults, "chat_template_kwargs": None}
    gen.generate_many([], **trial)
    limits = limits or Limits()
    handover = Handover(gen, prefill_workers, prefill_key, limits) if prefill_workers else None
    service = Service(gen, model, api_keys, limits, scorers or {}, defaults, handover)
    template = Template(gen)
    app = _monitored_app(service)
    _add_completions(app, service, template)
    _add_trees(app, service, Trees(service, template))
    _add_page(app, service)
    return app


def create_prefill_app(
    gen: rc.Generator,
    *,
    model: str = "default",
    api_keys: Sequence[str] | None = None,
    limits: Limits | None = None,
) -> FastAPI:
    """An app that computes prompts into `gen`'s remote cache, for other servers.

    Its callers name the namespace, so a key to it is not for tenants.
    """
    _check(gen)
    if isinstance(api_keys, str):
        raise rc.ArgumentError("api_keys must be a list of keys")
    keys = None if api_keys is None else dict.fromkeys(api_keys, "")
    service = Service(gen, model, keys, limits or Limits(), {}, {})
    app = _monitored_app(service)

    @app.post("/v1/prefill")
    async def take_prompt(request: Request) -> Response:
        service.namespace(request)
        work = functools.partial(prefill, service, await service.read(request, _bodies.Prefill))
        return Exchange(work, service.limits.stall_seconds, HEARTBEAT_SECONDS)

    @app.post("/v1/{_route:path}")
    async def redirect(_route: str) -> Response:
        raise Refusal(404, "this is a prefill worker. Send requests to a decode worker.")

    return app


def _check(gen: object) -> None:
    if not isinstance(gen, rc.Generator):
        raise rc.ArgumentError(f"gen must be an rc.Generator, got {gen!r}")


def _monitored_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)  # Its pages of docs would load from a CDN.
    for kind in (Refusal, rc.Error, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    _add_models(app, service)
    _add_monitoring(app, service)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return refusal_for(error).response()
    message = f"{error.detail}: {request.method} {request.url.path}"
    if error.status_code == 404:
        paths = sorted({route.path for route in request.app.routes if "{" not in route.path})
        message += f". The routes are {', '.join(paths)}."
    response = Refusal(error.status_code, message).response()
    response.headers.update(error.headers or {})
    return response


def _add_completions(app: FastAPI, service: Service, template: Template) -> None:
    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        namespace = service.namespace(request)
        body = await service.read(request, _bodies.Chat)
        work = Answering(service, namespace, body, lambda: prepare_chat(service, template, body))
        return Exchange(work, service.limits.stall_seconds)

    @app.post("/v1/completions")
    async def text(request: Request) -> Response:
        namespace = service.namespace(request)
        body = await service.read(request, _bodies.Text)
        work = Answering(service, namespace, body, lambda: prepare_text(service, body))
        return Exchange(work, service.limits.stall_seconds)


def _add_trees(app: FastAPI, service: Service, trees: Trees) -> None:
    def using(
        namespace: str, tree_id: str, act: Callable[[RemoteTree], Awaitable[object]]
    ) -> Response:
        async def work(_channel: Channel) -> object:
            tree = trees.find(namespace, tree_id)
            with tree.in_use():
                return await act(tree)

        return Exchange(work, service.limits.stall_seconds)

    @app.post("/v1/trees")
    async def open_tree(request: Request) -> Response:
        namespace = service.namespace(request)
        body = await service.read(request, _bodies.NewTree)

        async def work(_channel: Channel) -> object:
            return (await trees.open(namespace, body)).summary()

        return Exchange(work, service.limits.stall_seconds)

    @app.get("/v1/trees")
    async def list_trees(request: Request) -> Response:
        own = trees.of(service.namespace(request))
        return json_response({"object": "list", "data": [tree.summary() for tree in own]})

    @app.get("/v1/trees/{tree_id}")
    async def read_tree(request: Request, tree_id: str) -> Response:
        return using(service.namespace(request), tree_id, RemoteTree.describe)

    @app.delete("/v1/trees/{tree_id}")
    async def delete_tree(request: Request, tree_id: str) -> Response:
        trees.find(service.namespace(request), tree_id).close()
        return json_response({"id": tree_id, "object": "tree", "deleted": True})

    @app.get("/v1/trees/{tree_id}/nodes/{node}")
    async def read_node(request: Request, tree_id: str, node: str) -> Response:
        tree = trees.find(service.namespace(request), tree_id)
        with tree.in_use():
            return json_response(node_json(tree.node(node)))

    @app.post("/v1/trees/{tree_id}/nodes/{node}/{action}")
    async def use_node(request: Request, tree_id: str, node: str, action: str) -> Response:
        namespace = service.namespace(request)
        if action not in _NODE_ACTIONS:
            raise Refusal(404, str(_specs.unknown("action", action[:100], list(_NODE_ACTIONS))))
        kind, act = _NODE_ACTIONS[action]
        body = await service.read(request, kind)
        return using(namespace, tree_id, lambda tree: act(tree, tree.node(node), body))


def _add_models(app: FastAPI, service: Service) -> None:
    card = {
        "id": service.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "reasoning_core",
        "max_model_len": service.gen.info().context_length,
    }

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        service.namespace(request)
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{model:path}")
    async def one_model(request: Request, model: str) -> Response:
        service.namespace(request)
        service.check_model(model)
        return json_response(card)


def _add_page(app: FastAPI, service: Service) -> None:
    """It needs no key, and asks for one."""
    page = _view.live_page({"needs_key": service.needs_key, "scorers": list(service.scorers)})

    @app.get("/")
    async def home() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": "frame-ancestors 'self'"})


def _add_monitoring(app: FastAPI, service: Service) -> None:
    """These need no key."""

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        service.gen.generate_many([])  # It raises once the engine is closed.
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")
