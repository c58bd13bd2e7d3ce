"""The server's side of a tree that a client builds and explores over HTTP."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import reasoning_core as rc

from .. import _describe
from ._bodies import Append, At, Expand, Score, one_of
from ._choices import Json
from ._encoding import LazyArray, array
from ._errors import Refusal, invalid, refusal_for
from ._exchange import all_or_none
from ._logprobs import finite
from ._messages import plain_messages
from ._options import options_of
from ._search_plans import Plan
from ._searching import MeteredSearch, bytes_of_node
from ._service import Caller
from ._tenants import Lease, bytes_of_tokens

_T = TypeVar("_T")
# A node's text is kept twice in the engine, and in four forms in Python.
_COPIES_OF_TEXT = 6
# A tree's description takes at most the tree's own memory divided by this number.
_DESCRIPTION_S_SHARE = 4


def node_json(node: rc.Node) -> Json:
    """Returns a node's JSON form. The time that this takes grows with the node's tokens."""
    shown = ("text", "reasoning", "raw_text", "seed", "pruned")
    endings = ("finish_reason", "thinking_end", "governor")
    ids, logprobs, tops = node.token_ids, node.logprobs, node.top_logprobs
    ranked = (
        [{"id": token, "logprob": finite(value)} for token, value in top.items()] for top in tops
    )
    return {
        "id": node.id,
        "parent": node.parent.id if node.parent else None,
        **{name: getattr(node, name) for name in (*shown, *endings)},
        "token_ids": array(ids, len(ids)),
        "logprobs": array(map(finite, logprobs), len(logprobs)),
        "top_logprobs": array(ranked, len(tops), len(tops[0]) if tops else 1),
        "usage": dataclasses.asdict(node.usage),
    }


def _bytes_of_content(node: rc.Node) -> int:
    top = len(tops[0]) if (tops := node.top_logprobs) else 0
    return bytes_of_tokens(len(node.token_ids), top) + _COPIES_OF_TEXT * len(node.raw_text)


class RemoteTree:
    """A tree that the server keeps for a client between requests.

    The tree's memory is charged to the client's tenant. The tree closes once no request has used it
    for `seconds`.
    """

    def __init__(
        self,
        tree_id: str,
        caller: Caller,
        tree: rc.Tree,
        options: dict[str, Any],
        seconds: float,
        on_close: Callable[[str], object],
    ) -> None:
        self.id = tree_id
        self.tenant = caller.tenant
        self.seconds = seconds
        self._service = caller.service
        self._tree = tree
        self._options = options
        self._on_close = on_close
        # The tree takes over the memory that was charged to the request which opened it. That
        # estimate covers what the tree keeps of the request, which is the prompt and the options.
        self._lease = Lease(caller.tenant)
        self._lease.add(caller.lease.bytes)
        caller.lease.add(-caller.lease.bytes)
        self._nodes = {tree.root.id: tree.root}
        self._nodes_promised = 0
        self._tokens_given = 0
        self._users = 0
        self._closed = False
        self._expiry = asyncio.get_running_loop().call_later(seconds, self.close)
        self._expanding: set[rc.Run[rc.Node]] = set()
        self._stops = 0
        self._search: rc.search.Search | None = None
        self._scorer: rc.search.Scorer | None = None
        self._searching: asyncio.Task[None] | None = None
        self._outcome: Json | None = None
        self._best: rc.Node | None = None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._expiry.cancel()
        self._users += 1
        try:
            yield
        except rc.StateError as error:
            raise Refusal(409, str(error), code="node_unusable") from None
        finally:
            self._users -= 1
            if self._users == 0 and not self._closed:
                self._expiry = asyncio.get_running_loop().call_later(self.seconds, self.close)

    def close(self) -> None:
        self._closed = True
        self._expiry.cancel()
        self._tree.close()
        self._lease.close()
        self._on_close(self.id)

    def summary(self) -> Json:
        return {
            "id": self.id,
            "object": "tree",
            "root": self._tree.root.id,
            "seed": self._options["seed"],
            "quota": self._tree.quota(),
            "expires_in": self.seconds,
            "search": self._outcome,
        }

    async def describe(self, caller: Caller) -> Json:
        """Returns the tree's summary together with a description of its nodes.

        The summary is taken first, so if it says that a search is done, the description has all of
        that search's nodes.
        """
        summary, best = self.summary(), self._best
        scores = self._search.scores.copy() if self._search else None
        await caller.make_room_to_read(self._lease.bytes // _DESCRIPTION_S_SHARE)
        described = await caller.compute(lambda: self._tree.describe(scores, best))
        nodes = described["nodes"]
        entries = 1 + max(node["tokens"] for node in nodes) // 16
        return summary | described | {"nodes": array(nodes, len(nodes), entries)}

    def start_search(self, search: MeteredSearch, plan: Plan, place: contextlib.ExitStack) -> None:
        """Starts a search in the background, which leaves the tree open when it ends.

        The search holds `place`, its place in the tenant's queue, until it ends.
        """
        self._nodes_promised += plan.nodes
        self._search = search.state
        self._scorer = getattr(plan.strategy, "scorer", None)
        self._outcome = {"status": "running"}
        self._searching = asyncio.create_task(self._run_search(search, plan, place))

    async def _run_search(
        self, search: MeteredSearch, plan: Plan, place: contextlib.ExitStack
    ) -> None:
        def work(state: rc.search.Search) -> tuple[rc.Node | None, Json]:
            try:
                return _outcome("done", state, state.find_best(plan.strategy))
            except rc.StateError:
                if self._closed or not self._stops:
                    raise
            groups = state.group([ending.node for ending in state.endings()])
            return _outcome("stopped", state, max(groups, key=len)[0] if groups else None)

        with place, Lease(self.tenant) as lease:
            try:
                best, outcome = await search.run(lease, work)
            except Exception as error:
                best, outcome = None, {"status": "failed", **refusal_for(error, self.id).body()}
            if not self._closed:
                await self._take_in(lambda: self._tree.nodes)
        self._nodes_promised -= plan.nodes
        self._best, self._outcome = best, outcome

    async def stop(self) -> Json:
        """Ends the search and the expansions in progress. What they have generated is kept."""
        self._stops += 1
        for run in self._expanding:
            run.cancel()
        if self._search and self._searching:
            self._search.stop()
            await asyncio.shield(self._searching)
        return self.summary()

    async def node(self, caller: Caller, number: str) -> rc.Node:
        known = int(number) if number.isdecimal() and len(number) < 20 else 0
        if known in self._nodes:
            return self._nodes[known]
        # A search's nodes enter self._nodes only when the search ends, so look in the tree too.
        found = await caller.compute(lambda: [one for one in self._tree.nodes if one.id == known])
        if not found:
            message = f"this tree has no finished node {number[:20]}"
            raise Refusal(404, message, code="node_not_found")
        return found[0]

    async def read(self, caller: Caller, node: rc.Node) -> Json:
        await caller.make_room_to_read(await caller.compute(lambda: _bytes_of_content(node)))
        return await caller.compute(lambda: node_json(node))

    async def expand(self, caller: Caller, node: rc.Node, body: Expand) -> Json:
        stops = self._stops
        with self.tenant.place_in_queue(body.n), self._room_for(body.n):
            options = await caller.prepare(lambda: self._options_for(body))
            node_bytes = bytes_of_node(self._options | options)
            biases = len(options.get("logit_bias") or self._options.get("logit_bias") or ())
            caller.lease.take(body.n * node_bytes + 8 * biases)
            runs: list[rc.Run[rc.Node]] = []
            try:
                await caller.prepare(lambda: runs.extend(node.start_many(body.n, **options)))
                self._expanding.update(runs)
                for run in runs if self._stops != stops else ():
                    run.cancel()
                children = await caller.lease.follow(
                    all_or_none(runs),
                    lambda: bytes_of_tokens(sum(run.tokens for run in runs), body.top_logprobs),
                )
            except BaseException:
                # The client will never learn of these nodes, so nothing else would free their
                # pages.
                for run in runs:
                    run.cancel()
                    run.snapshot().prune()
                raise
            finally:
                self._expanding.difference_update(runs)
                await self._take_in(lambda: [run.snapshot() for run in runs], node_bytes)
            await self._score_as_the_search_did(children)
        return {"nodes": LazyArray(map(node_json, children), 1)}

    def _options_for(self, body: Expand) -> dict[str, Any]:
        is_text = body.response_format and body.response_format.type == "text"
        if is_text and "grammar" in self._options:
            raise invalid("response_format", "this tree has a schema, which cannot be taken away")
        # The operator's thinking budget caps the request's. The tree's budget is only a default,
        # which a request may exceed.
        inherited = {name: self._options.get(name) for name in ("seed", "governors")}
        if body.thinking_token_budget is not None or body.reasoning_effort:
            inherited["thinking"] = self._service.defaults.get("thinking")
        elif body.answer_tokens is not None:
            inherited["thinking"] = self._options.get("thinking")
        defaults = {name: one for name, one in inherited.items() if one is not None}
        return options_of(body, defaults) | {"top_logprobs": body.top_logprobs, "index": body.index}

    async def _score_as_the_search_did(self, nodes: list[rc.Node]) -> None:
        search = self._search
        if search and (scorer := self._scorer or search.scorer):
            await self._call(lambda: search.score(nodes, scorer))
            # A scorer that asks the model to judge adds nodes of its own to the tree.
            await self._take_in(lambda: self._tree.nodes)

    async def append(self, caller: Caller, node: rc.Node, body: Append) -> Json:
        given = one_of(body, "text", "token_ids", "messages")
        if body.messages:
            given = await caller.prepare(lambda: plain_messages(given))
            # Messages are tokenised within node.append(), so a large body holds the tenant's turn
            # for large jobs throughout that call.
            async with (
                self.tenant.large_jobs if caller.has_large_body else contextlib.nullcontext()
            ):
                return await self._add(caller, lambda: node.append(given))
        ids = await self._ids_of(caller, given)
        return await self._add(caller, lambda: node.append(ids))

    async def at(self, caller: Caller, node: rc.Node, body: At) -> Json:
        return await self._add(caller, lambda: node.at(body.count))

    async def score(self, caller: Caller, node: rc.Node, body: Score) -> Json:
        with self.tenant.place_in_queue(1):
            ids = await self._ids_of(caller, one_of(body, "text", "token_ids"))
            logprobs = await self._call(lambda: node.score(ids))
        return {"logprobs": array(map(finite, logprobs), len(logprobs))}

    async def prune(self, caller: Caller, node: rc.Node, _body: object) -> Json:
        search, best, outcome = self._search, self._best, self._outcome
        await caller.compute(lambda: search.exclude(node) if search else node.prune())
        # If the search has ended, this prune may have removed its best node, so its outcome is
        # computed again.
        if search and best and outcome:
            self._best, self._outcome = await self._call(
                lambda: _outcome(outcome["status"], search, search.find_best(lambda _: best))
            )
        return {"id": node.id, "pruned": True}

    async def _ids_of(self, caller: Caller, given: str | list[int]) -> list[int]:
        gen, most = self._service.gen, self._service.context_length
        if isinstance(given, str):
            ids = await caller.prepare(lambda: gen.tokenize(given, continuation=True, limit=most))
        else:
            ids = given
        caller.lease.take(bytes_of_tokens(min(len(ids), most)))
        return ids

    async def _add(self, caller: Caller, make: Callable[[], rc.Node]) -> Json:
        if self._tokens_given >= (most := self._service.limits.tree_tokens):
            raise Refusal(429, f"a tree is given at most {most} tokens", code="insufficient_quota")
        caller.lease.take(bytes_of_node({}))
        made: list[rc.Node] = []

        def work() -> Json:
            made.append(make())
            return node_json(made[0])

        with self.tenant.place_in_queue(1), self._room_for(1):
            try:
                return await self._call(work, undo=lambda _: made[0].prune())
            finally:
                self._tokens_given += sum(len(node.token_ids) for node in made)
                await self._take_in(lambda: made)

    async def _call(self, work: Callable[[], _T], undo: Callable[[_T], Any] | None = None) -> _T:
        async with self.tenant.tree_calls:
            return await self._service.in_thread(work, undo)

    async def _take_in(
        self, listed: Callable[[], Iterable[rc.Node]], node_bytes: int | None = None
    ) -> None:
        """Records the listed nodes that are new, and counts them against the limits.

        A node still counts after it is pruned, because pruning frees only its KV.
        """
        usual = node_bytes or bytes_of_node(self._options)

        def weigh() -> list[tuple[rc.Node, int]]:
            new = (node for node in listed() if node.id not in self._nodes)
            return [(node, usual + _bytes_of_content(node)) for node in new]

        async def count() -> None:
            async with self.tenant.small_jobs:
                weighed = await self._service.in_thread(weigh)
            for node, size in weighed:
                if node.id not in self._nodes:
                    self._nodes[node.id] = node
                    self._lease.add(size)

        # The shield makes sure that the nodes are counted even if the client disconnects meanwhile.
        await asyncio.shield(count())

    @contextlib.contextmanager
    def _room_for(self, nodes: int) -> Iterator[None]:
        most = self._service.limits.tree_nodes
        if len(self._nodes) + self._nodes_promised + nodes > most:
            raise Refusal(400, f"a tree has at most {most} nodes", code="tree_full")
        self._nodes_promised += nodes
        try:
            yield
        finally:
            self._nodes_promised -= nodes


def _outcome(
    status: str, search: rc.search.Search, best: rc.Node | None
) -> tuple[rc.Node | None, Json]:
    best = None if best and best.pruned else best
    answer = search.answer(best) if best else None
    told = _describe.outcome(answer, search.votes(), search.endings())
    return best, {"status": status, "text": best.path_answer if best else "", **told}
