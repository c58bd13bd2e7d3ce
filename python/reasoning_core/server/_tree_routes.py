"""The routes under /v1/trees."""

from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from .. import _specs
from . import _bodies
from ._encoding import LazyArray
from ._errors import Refusal
from ._exchange import Channel, Exchange
from ._remote_tree import RemoteTree
from ._service import Caller, Service
from ._trees import Trees

_NODE_ACTIONS: dict[str, tuple[type[_bodies.Body], Callable[..., Awaitable[object]]]] = {
    "expand": (_bodies.Expand, RemoteTree.expand),
    "append": (_bodies.Append, RemoteTree.append),
    "at": (_bodies.At, RemoteTree.at),
    "score": (_bodies.Score, RemoteTree.score),
    "prune": (_bodies.Body, RemoteTree.prune),
}


def add_trees(app: FastAPI, service: Service, trees: Trees) -> None:
    def using(
        caller: Caller, tree_id: str, act: Callable[[RemoteTree], Awaitable[object]]
    ) -> Response:
        async def work(_channel: Channel) -> object:
            tree = trees.find(caller, tree_id)
            with tree.in_use():
                return await act(tree)

        return Exchange(caller, work)

    @app.post("/v1/trees")
    async def open_tree(request: Request) -> Response:
        caller = service.caller(request)
        body = await caller.read(_bodies.NewTree)

        async def work(_channel: Channel) -> object:
            return (await trees.open(caller, body)).summary()

        return Exchange(caller, work)

    @app.get("/v1/trees")
    async def list_trees(request: Request) -> Response:
        caller = service.caller(request)

        async def work(_channel: Channel) -> object:
            summaries = [tree.summary() for tree in trees.of(caller)]
            return {"object": "list", "data": LazyArray(summaries, 1)}

        return Exchange(caller, work)

    @app.get("/v1/trees/{tree_id}")
    async def read_tree(request: Request, tree_id: str) -> Response:
        caller = service.caller(request)
        caller.record.is_routine = True
        return using(caller, tree_id, lambda tree: tree.describe(caller))

    @app.delete("/v1/trees/{tree_id}")
    async def delete_tree(request: Request, tree_id: str) -> Response:
        trees.find(service.caller(request), tree_id).close()
        return JSONResponse({"id": tree_id, "object": "tree", "deleted": True})

    @app.post("/v1/trees/{tree_id}/stop")
    async def stop_tree(request: Request, tree_id: str) -> Response:
        caller = service.caller(request)
        await caller.read(_bodies.Body)
        return using(caller, tree_id, RemoteTree.stop)

    @app.post("/v1/trees/{tree_id}/keep")
    async def keep_tree(request: Request, tree_id: str) -> Response:
        caller = service.caller(request)
        caller.record.is_routine = True
        body = await caller.read(_bodies.Keep)
        tree = trees.find(caller, tree_id)
        with tree.in_use():
            tree.seconds = trees.checked_seconds(body.expires_in or tree.seconds)
        return JSONResponse({"id": tree_id, "object": "tree", "expires_in": tree.seconds})

    @app.get("/v1/trees/{tree_id}/nodes/{node}")
    async def read_node(request: Request, tree_id: str, node: str) -> Response:
        caller = service.caller(request)

        async def act(tree: RemoteTree) -> object:
            return await tree.read(caller, await tree.node(caller, node))

        return using(caller, tree_id, act)

    @app.post("/v1/trees/{tree_id}/nodes/{node}/{action}")
    async def use_node(request: Request, tree_id: str, node: str, action: str) -> Response:
        caller = service.caller(request)
        if action not in _NODE_ACTIONS:
            raise Refusal(404, str(_specs.unknown("action", action[:100], list(_NODE_ACTIONS))))
        kind, method = _NODE_ACTIONS[action]
        body = await caller.read(kind)

        async def act(tree: RemoteTree) -> object:
            return await method(tree, caller, await tree.node(caller, node), body)

        return using(caller, tree_id, act)
