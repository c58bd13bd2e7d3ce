"""Trees of token sequences."""

from __future__ import annotations

import array
import os
import reprlib
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, Unpack

from . import _checks, _core, _describe, _options, _saved_options, _view, _waiting
from ._errors import ArgumentError, StorageNotFoundError
from ._model import Messages, Model, Tokens, history_of
from ._options import RunOptions
from ._results import Completion, FinishReason, GovernorName, ThinkingEnd, Usage, completion_from
from ._run import Run

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

_PACKED = {"token_ids": "i", "logprobs": "f", "entropies": "f", "confidences": "f"}


class _TreeContext:
    """What the nodes of one tree share. It owns none of them, so a dropped tree closes at once."""

    def __init__(self, model: Model, defaults: Mapping[str, Any]) -> None:
        self.model = model
        self.defaults = defaults
        self.is_lazy = _options.is_lazy(defaults)
        _options.check(model, defaults)
        self._nodes: weakref.WeakValueDictionary[int, Node] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def node(self, handle: _core.Node) -> Node:
        """One object for each node, so that `is` and hashing work."""
        with self._lock:
            return self._nodes.setdefault(handle.id(), Node(self, handle))

    def start(
        self,
        nodes: Sequence[Node],
        count: int,
        options: Mapping[str, Any],
        step: _core.PathStep | None = None,
    ) -> list[_core.Run]:
        merged = {**self.defaults, **_options.given(options, RunOptions.__optional_keys__)}
        converted = _options.for_core(self.model, merged, stop_scope="all")
        converted.step = step
        return self.model.engine.expand(
            [node._handle for node in nodes],
            _checks.integer("the number of children", count),
            converted,
            _options.index(merged),
        )

    def expand(
        self, nodes: Sequence[Node], count: int, options: Mapping[str, Any]
    ) -> list[list[Node]]:
        children = self.finish(self.start(nodes, count, options))
        return [children[first : first + count] for first in range(0, len(children), count)]

    def finish(self, runs: Sequence[_core.Run]) -> list[Node]:
        _waiting.wait(runs)
        return [self.node(run.node()) for run in runs]


def _array_from(query: _core.Run) -> NDArray[numpy.float32]:
    import numpy  # Here, since importing it starts threads.

    return numpy.frombuffer(_waiting.finished(query).value_bytes(), numpy.float32)


class Node:
    """An immutable stretch of tokens. It has a Completion's fields, for its own tokens.

    Once it is pruned or its tree is closed it can still be read, but computing on it raises.
    """

    def __init__(self, context: _TreeContext, handle: _core.Node) -> None:
        self._context = context
        self._handle = handle

    def expand(self, n: int = 1, **options: Unpack[RunOptions]) -> list[Node]:
        """Samples `n` children and waits for them. Child i uses `index + i`."""
        return self._context.expand([self], n, options)[0]

    def start(self, **options: Unpack[RunOptions]) -> Run[Node]:
        """Starts sampling one child, without waiting."""
        return self.start_many(1, **options)[0]

    def start_many(self, n: int, **options: Unpack[RunOptions]) -> list[Run[Node]]:
        """Starts `n` children or none, as `expand` does, but does not wait."""
        context = self._context
        return [
            Run(handle, lambda run: context.node(run.snapshot()), context.is_lazy)
            for handle in context.start([self], n, options)
        ]

    def append(self, tokens: Tokens | Messages) -> Node:
        """A child with this text or these ids, such as a tool's output. Waits for its prefill.

        A list of messages ends the model's turn, and goes through the chat template.
        """
        context = self._context
        if not isinstance(tokens, str):
            tokens = _checks.items("what is appended", tokens, "text, token ids or messages")
        if tokens and isinstance(tokens[0], Mapping):
            eos = self.token_ids[-1:] if self.finish_reason == "eos" else []
            ids: list[int] = context.model.next_turn_ids(tokens, context.defaults, eos)
        else:
            ids = context.model.continuation_ids("what is appended", tokens)
        return context.finish([self._handle.append(ids, history_of(ids))])[0]

    def at(self, count: int) -> Node:
        """Backtracks: a new sibling with the first `count` of this node's own tokens."""
        return self._context.node(self._handle.at(_checks.integer("count", count)))

    def score(self, tokens: Tokens) -> list[float]:
        """The log-probability of each token, were this text or these ids to come next."""
        ids = self._context.model.continuation_ids("what is scored", tokens)
        return array.array("f", _waiting.finished(self._handle.score(ids)).value_bytes()).tolist()

    def next_logprobs(self) -> NDArray[numpy.float32]:
        """The log-probability of each id as the next token."""
        return _array_from(self._handle.next_logprobs())

    def hidden(self, layer: int = -1) -> NDArray[numpy.float32]:
        """The last token's hidden state, numbered as transformers numbers `hidden_states`."""
        return _array_from(self._handle.hidden(_checks.integer("layer", layer)))

    def prune(self) -> None:
        """Ends the runs below, and frees the pages that only this subtree used."""
        self._handle.prune()

    def pin(self, pinned: bool = True) -> None:
        """A hint: brings this path's pages to the device, and makes them the last to leave it."""
        self._handle.pin(_checks.flag("pinned", pinned))

    def prefetch(self) -> None:
        """A hint: starts to bring this path's pages to the device."""
        self._handle.prefetch()

    def offload(self) -> None:
        """A hint: unpins, and starts to send down the pages that no other branch shares."""
        self._handle.offload()

    @property
    def id(self) -> int:
        """Unique within its tree, and rising in the order that nodes were asked for."""
        return self._handle.id()

    @property
    def parent(self) -> Node | None:
        handle = self._handle.parent()
        return None if handle is None else self._context.node(handle)

    @property
    def children(self) -> list[Node]:
        """In the order they were asked for, pruned ones included."""
        return [self._context.node(handle) for handle in self._handle.children()]

    @property
    def pruned(self) -> bool:
        return self._handle.pruned()

    @property
    def path_ids(self) -> list[int]:
        """From the start of the prompt to this node's end."""
        return self._handle.path_tokens()

    @property
    def path_text(self) -> str:
        """The raw text from the start of the prompt to this node's end."""
        return self._handle.path_text()

    @property
    def path_answer(self) -> str:
        """The last turn's `text` over all its nodes. Only this node's stop is trimmed."""
        return self._handle.path_answer()

    @property
    def path_reasoning(self) -> str:
        """The same, for its `reasoning`."""
        return self._handle.path_reasoning()

    @cached_property
    def _output(self) -> Completion:
        """Its numbers stay packed, since a tree may keep millions of them."""
        output = self._handle.output()
        for name, code in _PACKED.items():
            output[name] = array.array(code, output[name])
        return completion_from(output, is_lazy=True)

    @property
    def text(self) -> str:
        return self._output.text

    @property
    def reasoning(self) -> str:
        return self._output.reasoning

    @property
    def text_with_reasoning(self) -> str:
        return self._output.text_with_reasoning

    @property
    def raw_text(self) -> str:
        return self._output.raw_text

    @property
    def token_ids(self) -> list[int]:
        return list(self._output.token_ids)

    @property
    def logprobs(self) -> list[float]:
        """Empty if the tokens were given and not sampled; `parent.score` finds theirs."""
        return list(self._output.logprobs)

    @property
    def top_logprobs(self) -> list[dict[int, float]]:
        ranks = self._output.top_logprobs
        return ranks if self._context.is_lazy else ranks[:]

    @property
    def entropies(self) -> list[float]:
        return list(self._output.entropies)

    @property
    def confidences(self) -> list[float]:
        return list(self._output.confidences)

    @property
    def forced_indices(self) -> list[int]:
        return list(self._output.forced_indices)

    @property
    def seed(self) -> int | None:
        return self._output.seed

    @property
    def finish_reason(self) -> FinishReason | None:
        return self._output.finish_reason

    @property
    def thinking_end(self) -> ThinkingEnd | None:
        return self._output.thinking_end

    @property
    def governor(self) -> GovernorName | None:
        return self._output.governor

    @property
    def usage(self) -> Usage:
        return self._output.usage

    def __repr__(self) -> str:
        return (
            f"<Node {reprlib.repr(self.raw_text)}, {len(self._output.token_ids)} tokens, "
            f"finish_reason={self.finish_reason!r}>"
        )


class Tree:
    """A prompt and the branches below it. Leaving its `with` block closes it."""

    def __init__(self, root: Node) -> None:
        self._context = root._context
        self._root = root

    @property
    def root(self) -> Node:
        """The node that holds the prompt."""
        return self._root

    @property
    def nodes(self) -> list[Node]:
        """All of them, in the order they were asked for, pruned ones included."""
        return [self._context.node(handle) for handle in self._root._handle.tree_nodes()]

    def expand(
        self, nodes: Iterable[Node], n: int = 1, **options: Unpack[RunOptions]
    ) -> list[list[Node]]:
        """Samples `n` children of each node, in one batch, and waits for them.

        A node that is listed again takes the next indices, and so gets other children.
        """
        parents = _checks.items("nodes", nodes, "a list of nodes")
        return self._context.expand(list(map(self._own, parents)), n, options)

    def set_quota(self, tokens: int | None) -> None:
        """As Generator.set_quota, for this tree. The runs of one call get equal shares."""
        self._root._handle.set_tree_quota(_checks.quota(tokens))

    def quota(self) -> int | None:
        """The tokens that the tree has left."""
        return self._root._handle.tree_quota()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the nodes and the tree's options, atomically. Runs still going are left out."""
        note = _saved_options.to_json(self._context.defaults)
        self._root._handle.save_tree(_checks.path("path", path), note)

    def describe(
        self, scores: Mapping[Node, float] | None = None, best: Node | None = None
    ) -> dict[str, Any]:
        """The nodes, the runs in progress and the memory in each tier, in JSON's types.

        A node's "score" is from `scores` if there are any, and is else its mean log-probability.
        """
        by_id = {self._own(node).id: score for node, score in dict(scores or {}).items()}
        described = _describe.tree(self._root._handle, by_id)
        described["best"] = None if best is None else self._own(best).id
        described["memory"] = _describe.memory(self._context.model.engine)
        return described

    def save_html(
        self,
        path: str | os.PathLike[str],
        scores: Mapping[Node, float] | None = None,
        best: Node | None = None,
    ) -> None:
        """Writes a page that draws the tree, and needs no other file."""
        _view.save(_checks.path("path", path), self.describe(scores, best))

    def _repr_html_(
        self, scores: Mapping[Node, float] | None = None, best: Node | None = None
    ) -> str:
        return _view.frame(self.describe(scores, best))

    def _own(self, node: object) -> Node:
        if not isinstance(node, Node):
            _checks.wrong_type("each node", "a Node", node)
        if node._context is not self._context:
            raise ArgumentError(f"{node!r} belongs to another tree")
        return node

    def close(self) -> None:
        """Cancels the tree's runs and leaves its pages cached. Its nodes stay readable."""
        self._root._handle.close_tree()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open_tree(model: Model, prompt: Sequence[int], defaults: Mapping[str, Any]) -> Tree:
    context = _TreeContext(model, defaults)
    namespace, priority = _options.namespace(defaults), defaults.get("priority", 0)
    prefill = model.engine.open_tree(prompt, namespace, priority, history_of(prompt))
    return Tree(context.node(_waiting.finished(prefill).node()))


def load_tree(model: Model, path: bytes) -> Tree:
    if not os.path.lexists(path):
        raise StorageNotFoundError(f"there is no saved tree at {os.fsdecode(path)}")
    root, note = model.engine.load_tree(path)
    return Tree(_TreeContext(model, _saved_options.from_json(note)).node(root))
