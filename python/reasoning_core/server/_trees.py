"""Opens the trees that clients use over HTTP, and finds them again by id."""

import contextlib
import re
import secrets
from collections import Counter
from typing import Any

import reasoning_core as rc

from ._bodies import NewTree, one_of
from ._errors import Refusal, invalid
from ._messages import plain_messages
from ._options import cache_options, for_later_turns, options_of, template_arguments
from ._remote_tree import RemoteTree
from ._search_plans import plan_of
from ._searching import MeteredSearch
from ._service import Caller, Service
from ._tenants import bytes_of_tokens

_WORKER_NAME = r"[A-Za-z0-9_.-]{1,64}"
_TREE_ID = re.compile(rf"tree-({_WORKER_NAME})-[0-9a-f]{{24}}")


def checked_worker_name(name: str | None) -> str:
    """Checks a worker's name.

    The default is random, so that it tells tenants nothing about the machine.
    """
    if name is None:
        return secrets.token_hex(4)
    if not isinstance(name, str) or not re.fullmatch(_WORKER_NAME, name):
        raise rc.ArgumentError("worker_name must be 1 to 64 letters, digits, dots or dashes")
    return name


class Trees:
    def __init__(self, service: Service, worker_name: str) -> None:
        self._service = service
        self._worker_name = worker_name
        self._open: dict[str, RemoteTree] = {}
        self._opening: Counter[str] = Counter()

    def of(self, caller: Caller) -> list[RemoteTree]:
        return [tree for tree in self._open.values() if tree.tenant is caller.tenant]

    def find(self, caller: Caller, tree_id: str) -> RemoteTree:
        """Returns the caller's tree. Another tenant's tree gets the same 404 as an unknown one."""
        tree = self._open.get(tree_id)
        if tree is not None and tree.tenant is caller.tenant:
            return tree
        if (parts := _TREE_ID.fullmatch(tree_id)) and parts[1] != self._worker_name:
            message = (
                f"the tree {tree_id} was opened on the worker {parts[1]}, and this is the worker "
                f"{self._worker_name}. Send the same x-session-id header with every request for a "
                "tree, from its first on. If you did, its worker is down or has restarted."
            )
            raise Refusal(404, message, code="wrong_worker")
        message = f"there is no tree {tree_id[:200]}. It may have expired."
        raise Refusal(404, message, code="tree_not_found")

    def checked_seconds(self, expires_in: float | None) -> float:
        most = self._service.limits.tree_seconds
        if (expires_in or 0) > most:
            raise invalid("expires_in", f"expires_in is at most {most} on this server")
        return expires_in or most

    async def open(self, caller: Caller, body: NewTree) -> RemoteTree:
        limits, namespace = self._service.limits, caller.tenant.namespace
        self._service.check_model(body.model)
        if (body.quota or 0) > limits.tree_tokens:
            raise invalid("quota", f"quota is at most {limits.tree_tokens} on this server")
        if len(self.of(caller)) + self._opening[namespace] >= limits.trees:
            message = f"at most {limits.trees} trees can be open. Delete one, or let one expire."
            raise Refusal(429, message, code="too_many_trees")
        self._opening[namespace] += 1
        try:
            return await self._compute(caller, body)
        finally:
            self._opening[namespace] -= 1

    async def _compute(self, caller: Caller, body: NewTree) -> RemoteTree:
        service = self._service
        seconds, plan = self.checked_seconds(body.expires_in), plan_of(body, service)
        with contextlib.ExitStack() as place:
            place.enter_context(
                caller.tenant.place_in_queue(plan.sequences if plan else 1, "search")
            )
            ids, options = await caller.prepare(lambda: self._prepare(caller, body))
            caller.lease.take(bytes_of_tokens(min(len(ids), service.context_length)))
            await caller.hand_over(ids, options)
            search = await MeteredSearch.open(caller, ids, options, plan) if plan else None
            tree = search.tree if search else await self._plain_tree(ids, options)
            tree.set_quota(body.quota or service.limits.tree_tokens)
            service.metrics.count_prompt(tree.root.usage)
            tree_id = f"tree-{self._worker_name}-{secrets.token_hex(12)}"
            remote = RemoteTree(tree_id, caller, tree, options, seconds, self._forget)
            self._open[tree_id] = remote
            if search and plan:
                remote.start_search(search, plan, place.pop_all())
        return remote

    async def _plain_tree(self, ids: list[int], options: dict[str, Any]) -> rc.Tree:
        service = self._service
        return await service.in_thread(lambda: service.gen.tree(ids, **options), undo=rc.Tree.close)

    def _prepare(self, caller: Caller, body: NewTree) -> tuple[list[int], dict[str, Any]]:
        gen, defaults = self._service.gen, self._service.defaults
        ids, most = one_of(body, "prompt", "messages"), self._service.context_length
        arguments = template_arguments(body, body.reasoning_effort, self._service)
        options = options_of(body, defaults, arguments)
        options["lazy_logprobs"] = True
        options |= cache_options(body, caller.tenant.namespace) | {"chat_template_kwargs": None}
        if body.seed is None and body.search is None:
            options["seed"] = defaults.get("seed")  # Without a seed, each expansion draws its own.
        if body.messages and body.add_special_tokens:
            raise invalid("add_special_tokens", "a chat has only its template's special tokens")
        if body.messages:
            messages = plain_messages(body.messages)
            ids = gen.tokenize(messages, chat_template_kwargs=arguments, limit=most)
            options["chat_template_kwargs"] = for_later_turns(arguments)
        elif body.chat_template_kwargs or body.continue_final_message:
            raise invalid("chat_template_kwargs", "what goes to the chat template needs messages")
        elif isinstance(body.prompt, str):
            adds = body.add_special_tokens is not False
            ids = gen.tokenize(body.prompt, add_special_tokens=adds, limit=most)
        # This call compiles any grammar now, on a thread that counts towards the tenant's limit.
        gen.generate_many([], **options)
        return ids, options

    def _forget(self, tree_id: str) -> None:
        self._open.pop(tree_id, None)
