"""Builds the FastAPI apps, and defines their routes."""

import functools
import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.exceptions import HTTPException

import reasoning_core as rc

from .. import _checks, _view
from . import _bodies, _tokenizing
from ._access_log import AccessLogMiddleware, record_of
from ._anthropic.routes import add_messages
from ._completions import CompletionHandler
from ._errors import Refusal
from ._exchange import Exchange
from ._handover import HEARTBEAT_SECONDS, Handover
from ._limits import Limits
from ._monitoring import add_monitoring
from ._prefilling import prefill
from ._requests import Translator
from ._responses.routes import add_responses
from ._service import Caller, Service
from ._training import add_training
from ._tree_routes import add_trees
from ._trees import Trees, checked_worker_name

_SET_BY_REQUESTS = {
    *("namespace", "cache_salt", "index", "tools", "grammar", "keep_stop", "keep_special_tokens"),
    *("prompt_logprobs", "top_logprobs", "lazy_logprobs", "tool_choice", "parallel_tool_calls"),
    "routed_experts",
}


def create_app(
    gen: rc.Generator,
    *,
    model: str = "default",
    api_keys: Mapping[str, str] | None = None,
    limits: Limits | None = None,
    scorers: Mapping[str, rc.search.Scorer] | None = None,
    cors_origins: Sequence[str] = (),
    worker_name: str | None = None,
    prefill_workers: Sequence[str] = (),
    prefill_key: str | None = None,
    admin_key: str | None = None,
    weights_dir: str | os.PathLike[str] | None = None,
    **defaults: Unpack[rc.Options],
) -> FastAPI:
    """Returns an app to run or to mount. It needs no lifespan events, and does not close `gen`.

    Args:
        model: The name that clients ask for.
        api_keys: Each key's namespace. Without any, all callers share the namespace "".
        scorers: More that a search may name, such as an `rc.ValueHead` or an `rc.RewardModel`.
        cors_origins: The sites whose pages may call it, such as "https://example.com", or "*".
        worker_name: It goes into the ids of trees, so that a request that went astray says so.
        prefill_workers: The URLs of servers that put long prompts in `gen`'s remote cache.
        prefill_key: Their API key.
        admin_key: It turns on the routes for trainers, and is their key.
        weights_dir: Updates may load only from within this folder.
        defaults: For what a request leaves out. A thinking budget here is also a ceiling.
    """
    _check(gen)
    if not isinstance(scorers, Mapping | None):
        _checks.wrong_type("scorers", "a dict from names to scorers", scorers)
    for scorer in (scorers or {}).values():
        _checks.scorer(scorer)
    if taken := defaults.keys() & _SET_BY_REQUESTS:
        raise rc.ArgumentError(f"{taken.pop()} cannot have a default, since each request sets it")
    # Generating nothing checks the defaults, so that a wrong one fails here and not in every
    # request.
    trial: Any = {**defaults, "chat_template_kwargs": None}
    gen.generate_many([], **trial)
    limits = limits or Limits()
    handover = Handover(gen, prefill_workers, prefill_key, limits) if prefill_workers else None
    service = Service(gen, model, api_keys, limits, scorers or {}, defaults, handover, admin_key)
    translator = Translator(service)
    app = _monitored_app(service, checked_origins(cors_origins))
    _add_completions(app, service, translator)
    add_responses(app, service, translator)
    add_messages(app, service, translator)
    _add_tokenizer(app, service)
    add_trees(app, service, Trees(service, checked_worker_name(worker_name)))
    _add_page(app, service)
    add_training(app, service, weights_dir)
    return app


def create_prefill_app(
    gen: rc.Generator,
    *,
    model: str = "default",
    api_keys: Sequence[str] | None = None,
    limits: Limits | None = None,
    admin_key: str | None = None,
    weights_dir: str | os.PathLike[str] | None = None,
) -> FastAPI:
    """Returns an app that prefills prompts into `gen`'s remote cache, for other servers.

    Its callers choose the namespace, so its API keys must not be given to tenants. Its pages
    serve only workers with the same weights, so it takes updates as `create_app` does.
    """
    _check(gen)
    if isinstance(api_keys, str):
        raise rc.ArgumentError("api_keys must be a list of keys")
    keys = None if api_keys is None else dict.fromkeys(api_keys, "")
    service = Service(gen, model, keys, limits or Limits(), {}, {}, admin_key=admin_key)
    app = _monitored_app(service)
    add_training(app, service, weights_dir)

    @app.post("/v1/prefill")
    async def take_prompt(request: Request) -> Response:
        caller = service.caller(request)
        work = functools.partial(prefill, caller, await caller.read(_bodies.Prefill))
        return Exchange(caller, work, streams=True, keep_alive_seconds=HEARTBEAT_SECONDS)

    @app.post("/v1/{_route:path}")
    async def redirect(_route: str) -> Response:
        raise Refusal(404, "this is a prefill worker. Send requests to a decode worker.")

    return app


def _check(gen: object) -> None:
    if not isinstance(gen, rc.Generator):
        raise rc.ArgumentError(f"gen must be an rc.Generator, got {gen!r}")


def checked_origins(origins: Sequence[str]) -> list[str]:
    """Checks and normalises CORS origins.

    Browsers send an origin in lower case and with no path, so no other form would match.
    """
    listed = _checks.items("cors_origins", origins, "a list of origins")
    plain = [_checks.text("each origin", origin).lower().removesuffix("/") for origin in listed]
    for origin in plain:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*,]+", origin):
            raise rc.ArgumentError(
                f"each of cors_origins must be such as https://example.com, or *, got {origin!r}"
            )
    return plain


def _monitored_app(service: Service, cors_origins: Sequence[str] = ()) -> FastAPI:
    app = FastAPI(openapi_url=None)  # FastAPI's pages of docs are off, since they load from a CDN.
    for kind in (Refusal, rc.Error, HTTPException):
        app.add_exception_handler(kind, _refuse)
    if cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=cors_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    app.add_middleware(AccessLogMiddleware, metrics=service.metrics)
    app.state.metrics = service.metrics
    _add_models(app, service)
    add_monitoring(app, service)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    record = record_of(request.scope)
    if not isinstance(error, HTTPException):
        return record.refuse(error).response()
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
    if error.status_code == 404:
        paths = sorted({route.path for route in request.app.routes if "{" not in route.path})
        message += f". The routes are {', '.join(paths)}."
    response = record.refuse(Refusal(error.status_code, message)).response()
    response.headers.update(error.headers or {})
    return response


def _add_completions(app: FastAPI, service: Service, translator: Translator) -> None:
    def answer(caller: Caller, body: _bodies.Chat | _bodies.Text) -> Response:
        return Exchange(caller, CompletionHandler(caller, body, translator), streams=body.stream)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        caller = service.caller(request)
        return answer(caller, await caller.read(_bodies.Chat))

    @app.post("/v1/completions")
    async def text(request: Request) -> Response:
        caller = service.caller(request)
        return answer(caller, await caller.read(_bodies.Text))


def _add_tokenizer(app: FastAPI, service: Service) -> None:
    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        caller = service.caller(request)
        body = await caller.read(_bodies.Tokenize)
        return Exchange(caller, lambda _: _tokenizing.tokenize(caller, body))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        caller = service.caller(request)
        body = await caller.read(_bodies.Detokenize)
        return Exchange(caller, lambda _: _tokenizing.detokenize(caller, body))


def _add_models(app: FastAPI, service: Service) -> None:
    card = {
        "id": service.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "reasoning_core",
        "max_model_len": service.context_length,
    }

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        service.caller(request)
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{model:path}")
    async def one_model(request: Request, model: str) -> Response:
        service.caller(request)
        service.check_model(model)
        return JSONResponse(card)


def _add_page(app: FastAPI, service: Service) -> None:
    """Adds the live page. Loading the page needs no key, and the page asks its user for one."""
    page = _view.live_page(
        {
            "needs_key": service.needs_key,
            "scorers": list(service.scorers),
            "tree_seconds": service.limits.tree_seconds,
        }
    )

    @app.get("/")
    async def home() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": "frame-ancestors 'self'"})
