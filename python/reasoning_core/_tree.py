"""Trees of token sequences, whose branches share the KV cache of their common prefixes."""

from __future__ import annotations

import array
import os
import reprlib
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, Unpack

from . import _checks, _core, _describe, _options, _saved_options, _view, _waiting
from ._errors import ArgumentError, StorageNotFoundError
from ._experts import Recorded, RoutedExperts
from ._model import ChatIds, Messages, Model, Tokens, history_of
from ._options import RunOptions
from ._results import (
    Completion,
    FinishReason,
    GovernorName,
    ThinkingEnd,
    ToolCall,
    Trajectory,
    Usage,
    completion_from,
    loss_mask,
)
from ._run import Run
from ._turns import EarlierTurn

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

_PACKED = {
    "token_ids": "i",
    "logprobs": "f",
    "weight_versions": "i",
    "entropies": "f",
    "confidences": "f",
}


class _TreeContext:
    """Holds what the nodes of one tree share, which is the model and the default options.

    It refers to the nodes only weakly, so a tree closes as soon as the user drops it and its nodes.
    """

    def __init__(self, model: Model, defaults: Mapping[str, Any]) -> None:
        self.model = model
        self.defaults = defaults
        self.is_lazy = _options.is_lazy(defaults)
        _options.check(model, defaults)
        # Each expansion may have its own tool_choice, so a tree always reads calls.
        self.calling = _options.calling(model, {**defaults, "tool_choice": "auto"})
        self.messages: _saved_options.MessagesByNode = {}
        self.experts = RoutedExperts(model.engine)
        self._nodes: weakref.WeakValueDictionary[int, Node] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def node(self, handle: _core.Node) -> Node:
        """Returns the one Node object for this handle's node, so that `is` and hashing work."""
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

    def finish_prefill(self, run: _core.Run, ids: Sequence[int]) -> Node:
        """Waits for the node that holds `ids`, and notes any messages that they came from."""
        if isinstance(ids, ChatIds) and ids.messages:
            from ._chat import spoken

            self.messages[run.id()] = spoken(ids.messages)
        return self.finish([run])[0]


def _recorded(nodes: Iterable[Node]) -> list[Recorded]:
    return [(node._handle, node._output.routed_experts) for node in nodes]


class Node:
    """An immutable sequence of tokens in a tree, which continues its parent's tokens.

    A node has the fields of a Completion, and they describe only the node's own tokens. Its "path"
    is all the tokens from the start of the prompt to the node's end. A "page" is the unit of the KV
    cache, and covers 32 token positions.

    A node can still be read once it is pruned or its tree is closed, but starting work on it then
    raises StateError.
    """

    def __init__(self, context: _TreeContext, handle: _core.Node) -> None:
        self._context = context
        self._handle = handle

    def expand(self, n: int = 1, **options: Unpack[RunOptions]) -> list[Node]:
        """Samples `n` children of this node, waits for them and returns them.

        Child i samples with the option `index` increased by i, so each child is a separate draw.
        """
        return self._context.expand([self], n, options)[0]

    def start(self, **options: Unpack[RunOptions]) -> Run[Node]:
        """Starts to sample one child, and returns its Run without waiting."""
        return self.start_many(1, **options)[0]

    def start_many(self, n: int, **options: Unpack[RunOptions]) -> list[Run[Node]]:
        """Starts to sample `n` children as `expand` does, and returns their Runs without waiting.

        Either all the runs start or none does.
        """
        context, make_reader = self._context, None
        if context.calling:
            make_reader = partial(context.calling.reader, self._turn_start(), self._markup_so_far())
        return [
            Run(handle, lambda run: context.node(run.snapshot()), context.is_lazy, make_reader)
            for handle in context.start([self], n, options)
        ]

    def append(self, tokens: Tokens | Messages) -> Node:
        """Returns a new child that holds the given text or token ids, such as a tool's output.

        The call waits for the child's prefill. A list of messages ends the model's turn, and is
        rendered with the chat template. That is how the results of `tool_calls` are given.
        """
        context = self._context
        if not isinstance(tokens, str):
            tokens = _checks.items("what is appended", tokens, "text, token ids or messages")
        if tokens and isinstance(tokens[0], Mapping):
            eos = self.token_ids[-1:] if self.finish_reason == "eos" else []
            calls = self.tool_calls
            earlier = EarlierTurn(calls, self.path_text if calls else "")
            ids: list[int] = context.model.next_turn_ids(tokens, context.defaults, eos, earlier)
        else:
            ids = context.model.continuation_ids("what is appended", tokens)
        return context.finish_prefill(self._handle.append(ids, history_of(ids)), ids)

    def at(self, count: int) -> Node:
        """Backtracks by returning a new sibling with the first `count` of this node's tokens."""
        return self._context.node(self._handle.at(_checks.integer("count", count)))

    def score(self, tokens: Tokens) -> list[float]:
        """Returns the log-probability of each given token, as a continuation of this path."""
        ids = self._context.model.continuation_ids("what is scored", tokens)
        return array.array("f", _waiting.finished(self._handle.score(ids)).value_bytes()).tolist()

    def next_logprobs(self) -> NDArray[numpy.float32]:
        """Returns the log-probabilities of the next token, indexed by token id."""
        return _waiting.floats(self._handle.next_logprobs())

    def hidden(self, layer: int = -1) -> NDArray[numpy.float32]:
        """Returns the hidden state of the path's last token.

        `layer` is an index into what the transformers library calls `hidden_states`, so -1 selects
        the output of the final norm.
        """
        return _waiting.floats(self._handle.hidden(_checks.integer("layer", layer)))

    def trajectory(self, *, routed_experts: bool = False) -> Trajectory:
        """Returns the path's ids, log-probabilities and loss mask, for a trainer.

        With `routed_experts`, the experts of tokens that did not record theirs, such as the
        prompt's, are computed now. That needs an open tree, and uses the current weights.
        """
        root, *below = path = self._path()
        mask: list[int] = []
        logprobs: list[float] = []
        versions: list[int] = []
        for node in below:
            count = len(node._output.token_ids)
            mask += [0] * count if node.seed is None else loss_mask(count, node.forced_indices)
            logprobs += node.logprobs or [0.0] * count
            versions += node.weight_versions or [-1] * count
        experts = None
        if _checks.flag("routed_experts", routed_experts):
            # The path's last token has not been through the model.
            positions = len(root._output.token_ids) + len(mask) - 1
            experts = self._context.experts.on_path(_recorded(path), positions)
        return Trajectory(
            prompt_ids=root.token_ids,
            token_ids=[token for node in below for token in node._output.token_ids],
            logprobs=logprobs,
            loss_mask=mask,
            weight_versions=versions,
            routed_experts=experts,
        )

    def _path(self) -> list[Node]:
        """Returns the nodes from the root down to this one."""
        path = [self]
        while (parent := path[-1].parent) is not None:
            path.append(parent)
        return path[::-1]

    def prune(self) -> None:
        """Ends every run in this node's subtree, and frees the pages that only the subtree used."""
        self._handle.prune()

    def pin(self, pinned: bool = True) -> None:
        """Asks the cache to bring this path's pages to the device, and to evict them last.

        `pin(False)` removes the pin. This is only a hint, which changes no result and does not
        wait.
        """
        self._handle.pin(_checks.flag("pinned", pinned))

    def prefetch(self) -> None:
        """Asks the cache to start bringing this path's pages to the device.

        This is only a hint, which changes no result and does not wait.
        """
        self._handle.prefetch()

    def offload(self) -> None:
        """Unpins this node, and asks the cache to move its branch's pages to a slower tier.

        Pages that another branch shares stay where they are. This is only a hint, which changes no
        result and does not wait.
        """
        self._handle.offload()

    @property
    def id(self) -> int:
        """The node's id, which is unique within its tree. Nodes requested later have higher ids."""
        return self._handle.id()

    @property
    def parent(self) -> Node | None:
        """The node's parent, or None for the root."""
        handle = self._handle.parent()
        return None if handle is None else self._context.node(handle)

    @property
    def children(self) -> list[Node]:
        """The node's children, including pruned ones, in the order in which they were requested."""
        return [self._context.node(handle) for handle in self._handle.children()]

    @property
    def pruned(self) -> bool:
        return self._handle.pruned()

    @property
    def path_ids(self) -> list[int]:
        """The token ids from the start of the prompt to this node's end."""
        return self._handle.path_tokens()

    @property
    def path_text(self) -> str:
        """The raw text from the start of the prompt to this node's end."""
        return self._handle.path_text()

    @property
    def path_answer(self) -> str:
        """The answer of the path's last turn, which is `text` joined over that turn's nodes.

        A stop string is trimmed only if it ended this node. Those that ended its ancestors stay in
        the text.
        """
        return self._read_turn()[0] if self._context.calling else self._handle.path_answer()

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The complete calls of the path's last turn, which may have begun in an ancestor."""
        return self._read_turn()[1] if self._context.calling else []

    def _read_turn(self) -> tuple[str, list[ToolCall]]:
        assert self._context.calling
        return self._context.calling.read(self._turn_start(), self._handle.path_markup(False))

    def _turn_start(self) -> int:
        """Returns the id of the node that began the path's last turn."""
        handle = self._handle
        while not handle.starts_turn() and (parent := handle.parent()):
            handle = parent
        return handle.id()

    def _markup_so_far(self) -> str:
        return self._handle.path_markup(True)[0]

    @property
    def path_reasoning(self) -> str:
        """The thinking of the path's last turn, joined and trimmed as in `path_answer`."""
        return self._handle.path_reasoning()

    @cached_property
    def _output(self) -> Completion:
        """The node's output, with its numbers in compact arrays, as a tree may keep millions."""
        output = self._handle.output()
        for name, code in _PACKED.items():
            output[name] = array.array(code, output[name])
        calling, parent = self._context.calling, self.parent
        if calling and parent and not self._handle.starts_turn():
            output["text"], _ = calling.read(None, output["markup"], parent._markup_so_far())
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
        """The log-probability of each of the node's tokens.

        The list is empty if the tokens came from a prompt or from `append`. For appended tokens,
        `node.parent.score(node.token_ids)` computes the log-probabilities.
        """
        return list(self._output.logprobs)

    @property
    def weight_versions(self) -> list[int]:
        return list(self._output.weight_versions)

    @property
    def routed_experts(self) -> NDArray[numpy.int16] | None:
        """The experts of the position that drew each of the node's tokens, if it recorded them."""
        routed = self._output.routed_experts
        return None if routed is None else routed.copy()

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
    """A prompt and the branches that continue it, which share the KV of their common prefixes.

    `Generator.tree` and `Generator.load_tree` return a Tree. Leaving its `with` block closes it.
    """

    def __init__(self, root: Node) -> None:
        self._context = root._context
        self._root = root

    @property
    def root(self) -> Node:
        """The node that holds the prompt."""
        return self._root

    @property
    def nodes(self) -> list[Node]:
        """The tree's nodes, including pruned ones, in the order in which they were requested."""
        return [self._context.node(handle) for handle in self._root._handle.tree_nodes()]

    def expand(
        self, nodes: Iterable[Node], n: int = 1, **options: Unpack[RunOptions]
    ) -> list[list[Node]]:
        """Samples `n` children of each node in one batch, and returns a list for each node.

        If a node is listed again, its children's sampling indices continue from where they left
        off, so it gets different children.
        """
        parents = _checks.items("nodes", nodes, "a list of nodes")
        return self._context.expand(list(map(self._own, parents)), n, options)

    def _keep_experts(self) -> None:
        """Computes the experts that no node recorded, so that paths have them after `close`."""
        nodes = [node for node in self.nodes if not node.pruned and node.routed_experts is None]
        self._context.experts.keep(_recorded(nodes))

    def set_quota(self, tokens: int | None) -> None:
        """Sets how many more tokens this tree may generate. None removes the limit.

        This works like `Generator.set_quota`. The runs that one call starts get equal shares of
        what is left.
        """
        self._root._handle.set_tree_quota(_checks.quota(tokens))

    def quota(self) -> int | None:
        """Returns how many more tokens the tree may generate, or None if it has no limit."""
        return self._root._handle.tree_quota()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the tree's nodes and options to a file, which `Generator.load_tree` can open.

        The file is written atomically. Runs that have not ended are left out.
        """
        note = _saved_options.to_json(self._context.defaults, self._context.messages)
        self._root._handle.save_tree(_checks.path("path", path), note)

    def describe(
        self, scores: Mapping[Node, float] | None = None, best: Node | None = None
    ) -> dict[str, Any]:
        """Describes the nodes, the runs in progress and each cache tier's memory, in JSON's types.

        If `scores` has any entries, each node's "score" comes from there. Otherwise the score is
        the node's mean log-probability. The id of `best` is reported under "best".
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
        """Writes a self-contained HTML page that draws the tree, as `describe` reports it."""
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
    return Tree(context.finish_prefill(prefill, prompt))


def load_tree(model: Model, path: bytes) -> Tree:
    if not os.path.lexists(path):
        raise StorageNotFoundError(f"there is no saved tree at {os.fsdecode(path)}")
    root, note = model.engine.load_tree(path)
    context = _TreeContext(model, _saved_options.from_json(note))
    context.messages = _saved_options.messages_from_json(note)
    return Tree(context.node(root))
