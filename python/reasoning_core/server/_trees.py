"""The trees that remote programs hold."""

import asyncio
import contextlib
import dataclasses
import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import reasoning_core as rc

from ._bodies import Append, At, Expand, NewTree, Score, one_of
from ._choices import Json, finite
from ._errors import Refusal, invalid, refusal_for
from ._exchange import all_or_none
from ._messages import Template
from ._options import Plan, options_of, plan_of, template_arguments
from ._searching import open_search, path_counts
from ._service import Service

_T = TypeVar("_T")


def node_json(node: rc.Node) -> Json:
    shown = ("text", "reasoning", "raw_text", "token_ids", "seed", "pruned")
    endings = ("finish_reason", "thinking_end", "governor")
    return {
        "id": node.id,
        "parent": node.parent.id if node.parent else None,
        **{name: getattr(node, name) for name in (*shown, *endings)},
        "logprobs": list(map(finite, node.logprobs)),
        "top_logprobs": [
            [{"id": token, "logprob": finite(value)} for token, value in top.items()]
            for top in node.top_logprobs
        ],
        "usage": dataclasses.asdict(node.usage),
    }


class RemoteTree:
    """It closes once no request has used it for `seconds`."""

    def __init__(
        self,
        service: Service,
        template: Template,
        namespace: str,
        tree: rc.Tree,
        options: dict[str, Any],
        seconds: float,
        on_close: Callable[[str], object],
    ) -> None:
        self.id = f"tree-{secrets.token_hex(12)}"
        self.namespace = namespace
        self._service = service
        self._template = template
        self._tree = tree
        self._options = options
        self._seconds = seconds
        self._on_close = on_close
        self._nodes: dict[int, rc.Node] = {}
        self._nodes_promised = 1
        self._tokens_given = 0
        self._users = 0
        self._closed = False
        self._expiry = asyncio.get_running_loop().call_later(seconds, self.close)
        self._search: rc.search.Search | None = None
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
                self._expiry = asyncio.get_running_loop().call_later(self._seconds, self.close)

    def close(self) -> None:
        self._closed = True
        self._expiry.cancel()
        self._tree.close()
        self._on_close(self.id)

    def summary(self) -> Json:
        return {
            "id": self.id,
            "object": "tree",
            "root": self._tree.root.id,
            "seed": self._options["seed"],
            "quota": self._tree.quota(),
            "expires_in": self._seconds,
            "search": self._outcome,
        }

    async def describe(self) -> Json:
        """The summary is taken first, so that a search that is done has all its nodes here."""
        summary, best = self.summary(), self._best
        scores = self._search.scores.copy() if self._search else None
        return summary | await self._blocking(lambda: self._tree.describe(scores, best))

    def start_search(
        self, search: rc.search.Search, plan: Plan, place: contextlib.ExitStack
    ) -> None:
        """It goes on by itself, in its `place` in the queue, and leaves the tree open."""
        self._nodes_promised += plan.nodes
        self._search = search
        self._outcome = {"status": "running"}
        self._searching = asyncio.create_task(self._run_search(search, plan, place))

    async def _run_search(
        self, search: rc.search.Search, plan: Plan, place: contextlib.ExitStack
    ) -> None:
        def work() -> tuple[rc.Node, Json]:
            best = plan.strategy(search)
            outcome = {"status": "done", "answer": search.answer(best), "text": best.path_answer}
            return best, outcome | path_counts(search.endings())

        with place:
            try:
                self._best, self._outcome = await self._service.in_thread(work, stop=self.close)
            except Exception as error:
                self._outcome = {"status": "failed", **refusal_for(error).body()}

    def node(self, number: str) -> rc.Node:
        known = int(number) if number.isdecimal() and len(number) < 20 else 0
        if known not in self._nodes:
            self._nodes = {node.id: node for node in self._tree.nodes}
        if known not in self._nodes:
            raise Refusal(404, f"this tree has no finished node {number}", code="node_not_found")
        return self._nodes[known]

    async def expand(self, node: rc.Node, body: Expand) -> Json:
        if (
            body.response_format
            and body.response_format.type == "text"
            and "json_schema" in self._options
        ):
            raise invalid("response_format", "this tree has a schema, which cannot be taken away")
        # The operator's budget is a ceiling, and the tree's only a default.
        inherited = {name: self._options.get(name) for name in ("seed", "governors")}
        if body.thinking_token_budget is not None or body.reasoning_effort:
            inherited["thinking"] = self._service.defaults.get("thinking")
        elif body.answer_tokens is not None:
            inherited["thinking"] = self._options.get("thinking")
        options = options_of(
            body, {name: one for name, one in inherited.items() if one is not None}
        )
        options["top_logprobs"] = body.top_logprobs
        runs: list[rc.Run[rc.Node]] = []

        def start() -> None:
            for child in range(body.n):
                runs.append(node.start(index=body.index + child, **options))

        with self._service.place_in_queue(self.namespace, body.n):
            self._check_room(nodes=body.n)
            self._nodes_promised += body.n
            try:
                await self._service.in_thread(start)
                children = await all_or_none(runs)
            except BaseException:
                # The caller will not learn of them, so nothing else would free their pages.
                self._nodes_promised -= body.n - len(runs)
                for run in runs:
                    run.cancel()
                    run.snapshot().prune()
                raise
        return {"nodes": [self._added(child) for child in children]}

    async def append(self, node: rc.Node, body: Append) -> Json:
        given = one_of(body, "text", "token_ids", "messages")
        if body.messages:
            given = self._template.prepare(body.messages)[0]
        return await self._add(lambda: node.append(given))

    async def at(self, node: rc.Node, body: At) -> Json:
        return await self._add(lambda: node.at(body.count))

    async def score(self, node: rc.Node, body: Score) -> Json:
        given = one_of(body, "text", "token_ids")
        return {"logprobs": list(map(finite, await self._blocking(lambda: node.score(given))))}

    async def prune(self, node: rc.Node, _body: object) -> Json:
        node.prune()
        return {"id": node.id, "pruned": True}

    async def _add(self, make: Callable[[], rc.Node]) -> Json:
        self._check_room(nodes=1)
        if self._tokens_given >= (most := self._service.limits.tree_tokens):
            raise Refusal(429, f"a tree is given at most {most} tokens", code="insufficient_quota")
        self._nodes_promised += 1
        try:
            node = await self._blocking(make, undo=self._abandon)
        except (rc.Error, Refusal):
            self._nodes_promised -= 1
            raise
        self._tokens_given += len(node.token_ids)
        return self._added(node)

    def _abandon(self, node: rc.Node) -> None:
        self._tokens_given += len(node.token_ids)
        node.prune()

    def _added(self, node: rc.Node) -> Json:
        self._nodes[node.id] = node
        return node_json(node)

    def _check_room(self, nodes: int) -> None:
        if self._nodes_promised + nodes > (most := self._service.limits.tree_nodes):
            raise Refusal(400, f"a tree has at most {most} nodes", code="tree_full")

    async def _blocking(
        self, work: Callable[[], _T], undo: Callable[[_T], Any] | None = None
    ) -> _T:
        with self._service.place_in_queue(self.namespace, 1):
            return await self._service.in_thread(work, undo)


class Trees:
    def __init__(self, service: Service, template: Template) -> None:
        self._service = service
        self._template = template
        self._open: dict[str, RemoteTree] = {}
        self._opening: Counter[str] = Counter()

    def of(self, namespace: str) -> list[RemoteTree]:
        return [tree for tree in self._open.values() if tree.namespace == namespace]

    def find(self, namespace: str, tree_id: str) -> RemoteTree:
        """Another tenant's tree is as missing as one that never was."""
        tree = self._open.get(tree_id)
        if tree is None or tree.namespace != namespace:
            raise Refusal(
                404, f"there is no tree {tree_id}. It may have expired.", code="tree_not_found"
            )
        return tree

    async def open(self, namespace: str, body: NewTree) -> RemoteTree:
        limits = self._service.limits
        self._service.check_model(body.model)
        for name, most in (("quota", limits.tree_tokens), ("expires_in", limits.tree_seconds)):
            if (getattr(body, name) or 0) > most:
                raise invalid(name, f"{name} is at most {most} on this server")
        if len(self.of(namespace)) + self._opening[namespace] >= limits.trees:
            message = f"at most {limits.trees} trees can be open. Delete one, or let one expire."
            raise Refusal(429, message, code="too_many_trees")
        self._opening[namespace] += 1
        try:
            return await self._compute(namespace, body)
        finally:
            self._opening[namespace] -= 1

    async def _compute(self, namespace: str, body: NewTree) -> RemoteTree:
        service = self._service
        plan = None if body.search is None else plan_of(body.search, service)
        with contextlib.ExitStack() as place:
            place.enter_context(
                service.place_in_queue(namespace, plan.sequences if plan else 1, "search")
            )
            prompt, options = await service.in_thread(lambda: self._prepare(namespace, body))
            await service.hand_over(prompt, options)
            search = await open_search(service, prompt, options) if plan else None
            tree = (
                search.tree
                if search
                else await service.in_thread(
                    lambda: service.gen.tree(prompt, **options), undo=rc.Tree.close
                )
            )
            tree.set_quota(body.quota or service.limits.tree_tokens)
            service.metrics.count_prompt(tree.root.usage)
            seconds = body.expires_in or service.limits.tree_seconds
            remote = RemoteTree(
                service, self._template, namespace, tree, options, seconds, self._forget
            )
            self._open[remote.id] = remote
            if search and plan:
                remote.start_search(search, plan, place.pop_all())
        return remote

    def _prepare(self, namespace: str, body: NewTree) -> tuple[Any, dict[str, Any]]:
        prompt = one_of(body, "prompt", "messages")
        defaults = self._service.defaults
        arguments = template_arguments(body, body.chat_template_kwargs, defaults)
        options = options_of(body, defaults, arguments) | {"namespace": namespace}
        if body.seed is None and body.search is None:
            options["seed"] = defaults.get("seed")  # Each expansion then draws its own.
        if body.messages:
            return self._template.prepare(body.messages)[0], options | {
                "chat_template_kwargs": arguments
            }
        if body.chat_template_kwargs:
            raise invalid("chat_template_kwargs", "chat_template_kwargs needs messages")
        ids = self._service.gen.tokenize(prompt) if isinstance(prompt, str) else prompt
        return ids, options | {"chat_template_kwargs": None}

    def _forget(self, tree_id: str) -> None:
        self._open.pop(tree_id, None)
