"""The routes for trainers, under vLLM's names. They exist only if the operator turns them on."""

import asyncio
import functools
import os
from collections.abc import Callable
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

import reasoning_core as rc

from .. import _checks
from . import _bodies, _token_requests
from ._access_log import record_of
from ._errors import Refusal, invalid
from ._exchange import Exchange
from ._service import Service


def checked_weights_dir(given: object, has_admin: bool) -> Path | None:
    if given is None:
        return None
    if not has_admin:
        raise rc.ArgumentError("a folder for updates needs an admin key, which guards that route")
    folder = Path(os.fsdecode(_checks.path("weights_dir", given))).resolve()
    if not folder.is_dir():
        raise rc.ArgumentError(f"the folder for updates, {folder}, does not exist")
    return folder


def add_training(app: FastAPI, service: Service, weights_dir: object) -> None:
    root = checked_weights_dir(weights_dir, service.has_admin)
    if not service.has_admin:
        return
    gen = service.gen
    in_turn = asyncio.Lock()

    async def control(work: Callable[[], object], reply: dict[str, object]) -> Response:
        """Runs one change at a time. It goes on to its end even if the client leaves."""
        async with in_turn:
            await service.in_thread(work)
            return JSONResponse(reply | {"weight_version": str(gen.stats().weight_version)})

    @app.post("/inference/v1/generate")
    async def generate(request: Request) -> Response:
        caller = service.caller(request)
        body = await caller.read(_bodies.Generate)
        work = functools.partial(_token_requests.generate, caller, body)
        return Exchange(caller, work, streams=body.stream)

    @app.post("/pause")
    async def pause(request: Request) -> Response:
        await _read_pausing(service, request)
        return await control(gen.pause, {"status": "paused"})

    @app.post("/resume")
    async def resume(request: Request) -> Response:
        service.admin(request)
        return await control(gen.resume, {"status": "resumed"})

    @app.post("/sleep")
    async def sleep(request: Request) -> Response:
        if (level := (await _read_pausing(service, request)).get("level", "1")) not in ("1", "2"):
            raise invalid(
                "level", "level must be 1, which keeps the weights, or 2, which frees them"
            )
        work = functools.partial(gen.sleep, keep_weights=level == "1")
        return await control(work, {"status": "sleeping", "level": int(level)})

    @app.post("/wake_up")
    async def wake_up(request: Request) -> Response:
        service.admin(request)
        # vLLM wakes the weights alone in order to update them. Here an update needs no waking.
        if request.query_params.getlist("tags") == ["weights"] and gen.stats().asleep:
            return await control(lambda: None, {"status": "sleeping"})
        return await control(gen.wake, {"status": "awake"})

    @app.post("/update_weights")
    async def update_weights(request: Request) -> Response:
        body = await service.admin(request).read(_bodies.UpdateWeights)

        def update() -> None:
            try:
                folder = _folder_within(root, body.weight_dir)
                gen.update_weights(folder, version=body.weight_version)
            except (rc.ModelNotFoundError, rc.CapacityError) as error:
                raise invalid("weight_dir", str(error)) from None

        return await control(update, {"status": "ok"})

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        service.admin(request)
        return await control(gen.clear_cache, {"success": True})

    @app.get("/is_paused")
    @app.get("/is_sleeping")
    @app.get("/weight_info")
    async def state(request: Request) -> Response:
        service.admin(request)
        record_of(request.scope).is_routine = True
        stats = gen.stats()
        flags = {"is_paused": bool(stats.paused), "is_sleeping": bool(stats.asleep)}
        return JSONResponse(flags | {"weight_version": str(stats.weight_version)})


async def _read_pausing(service: Service, request: Request) -> dict[str, str]:
    """Returns the settings of a pause or a sleep, which may be in the query or in the body."""
    body = await service.admin(request).read(_bodies.Pausing)
    settings = {name: str(value) for name, value in body.model_dump(exclude_none=True).items()}
    settings |= request.query_params
    if settings.get("mode", "keep") != "keep":
        raise invalid("mode", "only mode=keep is supported: requests wait, and then go on")
    return settings


def _folder_within(root: Path | None, name: str) -> Path:
    """Returns the folder that a request names, if it and its files are all within `root`.

    Links are followed first, so that none can lead outside.
    """
    if root is None:
        raise Refusal(403, "updates are off, since the server was started without --weights-dir")
    try:
        folder = (root / name).resolve()
        is_within = folder.is_relative_to(root) and all(
            entry.resolve().is_relative_to(root) for entry in folder.iterdir()
        )
    except (OSError, ValueError, RuntimeError):
        raise invalid("weight_dir", "weight_dir is not a folder that the server can read") from None
    if not is_within:
        message = "weight_dir and its files must be within the server's --weights-dir"
        raise Refusal(403, message, param="weight_dir")
    return folder
