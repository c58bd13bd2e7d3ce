"""The RewardModel class."""

from __future__ import annotations

import array
import hashlib
import math
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, Self

from .. import _checks, _core, _hub, _options, _waiting
from .._errors import ArgumentError, ModelError
from .._files import read_json
from .._model import Messages, Tokens, load_model
from .._results import Stats
from .._tree import Node
from .head import Head
from .inputs import Input, Inputs

_COMBINERS: dict[str, Callable[[list[float]], float]] = {
    "last": lambda scores: scores[-1],
    "min": min,
    "product": math.prod,
}
_USUAL_CACHE_BYTES = 4 * 2**30
_MOST_SCORES_KEPT = 2**17


class RewardModel:
    """A model that scores answers, or each of their steps. It is a scorer for any strategy.

    It loads a checkpoint for sequence or token classification of any supported family, or one of
    Qwen's reward models. It has its own tokenizer, template and KV cache, so it need not be related
    to the model whose paths it scores. The cache shares prefixes as the search's tree does, so a
    step costs only its own tokens. Many threads may call it at once, and they share batches.

    Args:
        model: This is a Hugging Face hub id or a local folder.
        combine: This makes one score of the steps' scores. A sequence model has only one score.
        step: This text separates the steps of an answer.
        label: With several labels, the score is this one's probability. With two, the default is 1.
        template: If this is false, a chat is laid out as plain text, and its answer follows the
            last question directly. A model that was trained without a template needs that.
        kv_cache: By default the cache takes 4 GiB, or a quarter of the free memory if that is less.
        device, threads, weights, kv_dtype, operands: These are as in a Generator.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        combine: Literal["last", "min", "product"] = "last",
        step: str = "\n\n",
        label: int | None = None,
        template: bool = True,
        device: str = "auto",
        threads: int | None = None,
        weights: Literal["auto", "int8", "int4"] = "auto",
        kv_dtype: Literal["auto", "int8"] = "auto",
        operands: Literal["auto", "float16", "bfloat16"] = "auto",
        kv_cache: int | str | None = None,
    ) -> None:
        self._combine = _checks.choice("combine", combine, *_COMBINERS)
        if not _checks.text("step", step):
            raise ArgumentError("step must not be empty")
        uses_template = _checks.flag("template", template)
        if kv_cache is None:
            kv_cache = min(_USUAL_CACHE_BYTES, _core.free_memory() // 4)
        options = _options.for_engine(device, threads, weights, kv_dtype, operands, kv_cache)
        options.speculation = "off"
        folder = _hub.resolve(model, "reward model")
        if not (folder / "config.json").exists() and (folder / "adapter_config.json").exists():
            raise ModelError(
                f"{folder} is an adapter. Merge it with PEFT's merge_and_unload(), and save that."
            )
        _core.check_config(os.fsencode(folder / "config.json"), True)
        config = read_json(folder / "config.json")
        self._head = Head(folder, config, label)
        self._model = load_model(folder, options, gives_rewards=True)
        padding = (config.get("text_config") or config).get("pad_token_id")
        self._inputs = Inputs(self._model, self._head.kind, step, uses_template, padding)
        self._hidden_size: int = self._model.engine.info()["hidden_size"]
        self._known = _KnownScores()

    def score(self, given: Tokens | Messages) -> float:
        """Returns the score of token ids, of text, or of a chat that ends with an answer.

        Text and ids are taken as given. The score is the output of a sequence model with one label,
        and otherwise a probability.
        """
        return self.score_many([given])[0]

    def score_many(self, texts: Iterable[Tokens | Messages]) -> list[float]:
        """Returns what `score` does for each text. They share batches and prefixes."""
        listed = _checks.items("texts", texts, "a list of texts, token ids or chats")
        return self._combined([(self._inputs.of(one), "") for one in listed])

    def step_scores(self, given: Tokens | Messages | Node) -> list[float]:
        """Returns the score of each step, before they are combined."""
        is_node = isinstance(given, Node)
        return self._scores([self._of_node(given) if is_node else (self._inputs.of(given), "")])[0]

    def __call__(self, node: Node) -> float:
        """Returns the score of the node's path, as a chat of the problem and the answer so far."""
        return self.many([node])[0]

    def many(self, nodes: Sequence[Node]) -> list[float]:
        """Scores several paths, which share batches."""
        return self._combined(list(map(self._of_node, nodes)))

    def stats(self) -> Stats:
        """Returns the counters of the reward model's own engine."""
        return Stats(**self._model.engine.stats())

    def close(self) -> None:
        """Frees the model and its cache. A second call is harmless."""
        self._model.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<RewardModel of the kind {self._head.kind}, combine={self._combine!r}>"

    def _of_node(self, node: object) -> tuple[Input, str]:
        """Returns a path's input with its namespace, so that tenants share no cache here either."""
        if not isinstance(node, Node):
            _checks.wrong_type(
                "what a scorer is called with", "a Node. For text, use score()", node
            )
        return self._inputs.of_node(node), _options.namespace(node._context.defaults)

    def _combined(self, inputs: list[tuple[Input, str]]) -> list[float]:
        if self._combine == "last":
            inputs = [(Input(ids, ends[-1:]), namespace) for (ids, ends), namespace in inputs]
        return list(map(_COMBINERS[self._combine], self._scores(inputs)))

    def _scores(self, inputs: list[tuple[Input, str]]) -> list[list[float]]:
        """Returns each input's step scores. It starts all the runs before it waits for any."""
        import numpy

        keys = [_keys_of(*one) for one in inputs]
        found = self._known.find(key for own in keys for key in own)
        asked: set[bytes] = set(found)
        runs: dict[_core.Run, list[bytes]] = {}
        for ((ids, ends), namespace), own in zip(inputs, keys, strict=True):
            new = {key: end for key, end in zip(own, ends, strict=True) if key not in asked}
            if positions := list(new.values()):
                run = self._model.engine.hidden_states(
                    ids[: positions[-1] + 1], positions, namespace
                )
                runs[run] = list(new)
                asked.update(new)
        _waiting.wait(list(runs))
        for run, own in runs.items():
            states = numpy.frombuffer(run.value_bytes(), numpy.float32)
            found.update(
                zip(own, map(self._head, states.reshape(-1, self._hidden_size)), strict=True)
            )
        self._known.keep(found)
        return [[found[key] for key in own] for own in keys]


def _keys_of(given: Input, namespace: str) -> list[bytes]:
    """Returns a hash of the namespace and the tokens up to each step's end."""
    prefix = hashlib.sha256(hashlib.sha256(namespace.encode()).digest())
    keys = []
    for start, end in zip([-1, *given.ends], given.ends, strict=False):
        prefix.update(array.array("i", given.ids[start + 1 : end + 1]))
        keys.append(prefix.digest())
    return keys


class _KnownScores:
    """The latest scores of steps, so that a child does not compute its ancestors' again."""

    def __init__(self) -> None:
        self._scores: OrderedDict[bytes, float] = OrderedDict()
        self._lock = threading.Lock()

    def find(self, keys: Iterable[bytes]) -> dict[bytes, float]:
        with self._lock:
            return {key: self._scores[key] for key in keys if key in self._scores}

    def keep(self, scores: dict[bytes, float]) -> None:
        with self._lock:
            for key, score in scores.items():
                self._scores[key] = score
                self._scores.move_to_end(key)
            while len(self._scores) > _MOST_SCORES_KEPT:
                self._scores.popitem(last=False)
