"""The entry point."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Never, Self, Unpack

from . import _checks, _core, _hub, _options, _remote, _waiting
from ._errors import ArgumentTypeError
from ._governors import LoadPolicy
from ._model import Messages, Model, Tokens, history_of, refuse_template_options
from ._options import Options
from ._results import Completion, Histogram, Info, Latencies, Stats, completion_from
from ._run import Run
from ._tree import Tree, load_tree, open_tree

_PRECISIONS = ("auto", "int8")


class Generator:
    """A loaded model. Calls are safe from many threads, and share batches and the cache.

    Args:
        model: A hub id, which is downloaded once and then works offline, or a folder.
        device: "cpu", "cuda" or such as "cuda:1". "auto" is the first GPU if it can be used.
        threads: By default, the cores that the process may use.
        weights: "auto" keeps the checkpoint's precision, and "int8" quantises while loading.
        kv_dtype: "auto" is float16, and "int8" takes about half the memory.
        kv_cache: Bytes, or text such as "2GiB". By default, half of the free memory, or nine
            tenths of a GPU's.
        host_cache: Host memory for pages that leave a GPU. By default, as much as `kv_cache`
            within a quarter of the free memory. On the CPU it is more pool, and by default none.
        host_numa_node: Binds the host cache to this node, which may be CXL memory.
        disk_cache: A folder for pages that leave memory. Later processes find them again.
        disk_cache_size: The most that the folder holds.
        remote_cache: A store that shares pages between machines: "valkey://HOST:PORT" or
            "mooncake://HOST:PORT".
        prefill_chunk: The most prompt tokens that one step computes beside its decoding. By
            default, 128 on the CPU and 1,024 on a GPU.
        max_batch: The most runs that advance together. The others wait their turn.
        max_queue: The most runs that wait to start. Beyond it, calls raise BusyError.
        speculation: Guesses several tokens a step, which changes none of them. "auto" uses
            whichever drafter pays, "suffix" only earlier text, and "draft" only `draft`.
        draft: The hub id or folder of a smaller model with the same vocabulary, or of an EAGLE-3
            head.
        draft_weights: As `weights`, for the draft. It changes no output.
        load_policy: Shrinks thinking budgets while runs have to wait.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        threads: int | None = None,
        weights: Literal["auto", "int8"] = "auto",
        kv_dtype: Literal["auto", "int8"] = "auto",
        kv_cache: int | str | None = None,
        host_cache: int | str | None = None,
        host_numa_node: int | None = None,
        disk_cache: str | os.PathLike[str] | None = None,
        disk_cache_size: int | str = "16GiB",
        remote_cache: str | None = None,
        prefill_chunk: int | None = None,
        max_batch: int = 256,
        max_queue: int = 100_000,
        speculation: Literal["auto", "off", "suffix", "draft"] = "auto",
        draft: str | os.PathLike[str] | None = None,
        draft_weights: Literal["auto", "int8"] = "int8",
        load_policy: LoadPolicy | None = None,
        **unknown: Never,
    ) -> None:
        for name in unknown:
            if name in Options.__optional_keys__:
                raise ArgumentTypeError(f"{name} belongs to a call, such as generate() or tree()")
            raise _options.unknown(name, Generator.__init__.__kwdefaults__ or ())
        options = _core.EngineOptions()
        options.device = _checks.device(device)
        options.weights = _checks.choice("weights", weights, *_PRECISIONS)
        options.kv_dtype = _checks.choice("kv_dtype", kv_dtype, *_PRECISIONS)
        options.threads = _checks.optional(_checks.integer, "threads", threads)
        options.kv_cache_bytes = _checks.optional(_checks.size, "kv_cache", kv_cache)
        options.host_cache_bytes = _checks.optional(_checks.size, "host_cache", host_cache)
        options.host_numa_node = _checks.optional(_checks.integer, "host_numa_node", host_numa_node)
        options.disk_cache = _checks.optional(_checks.path, "disk_cache", disk_cache) or b""
        options.disk_cache_bytes = _checks.size("disk_cache_size", disk_cache_size)
        options.prefill_chunk = _checks.optional(_checks.integer, "prefill_chunk", prefill_chunk)
        options.max_batch = _checks.integer("max_batch", max_batch)
        options.max_queue = _checks.integer("max_queue", max_queue)
        mode = _checks.choice("speculation", speculation, "auto", "off", "suffix", "draft")
        options.speculation = mode
        options.draft_weights = _checks.choice("draft_weights", draft_weights, *_PRECISIONS)
        if load_policy is not None:
            if not isinstance(load_policy, LoadPolicy):
                _checks.wrong_type("load_policy", "such as rc.LoadPolicy(floor=512)", load_policy)
            options.load_policy = _core.LoadPolicy(load_policy.floor, load_policy.runs)
        store = None if remote_cache is None else _remote.open_store(remote_cache)
        if store:
            options.remote_timeout_seconds = store.timeout
        folder = _hub.resolve(model)
        if _checks.optional(_checks.path, "draft", draft) and draft and mode in ("auto", "draft"):
            options.draft = os.fsencode(_hub.resolve(draft, "draft"))
        self._model = Model(folder, _core.Engine(os.fsencode(folder), options, store, _warn))

    def tokenize(
        self,
        text: str | Messages,
        *,
        continuation: bool = False,
        add_special_tokens: bool = True,
        limit: int | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The ids that `generate` would use or, as a `continuation`, `append`.

        Args:
            add_special_tokens: If false, plain text gets no beginning-of-sequence token.
            limit: More tokens than this raise CapacityError, without being worked out in full.
        """
        model, most = self._model, _checks.optional(_checks.count, "limit", limit)
        options = _options.given({"tools": tools, "chat_template_kwargs": chat_template_kwargs})
        if _checks.flag("continuation", continuation):
            ids = model.tokenizer.encode_continuation(
                model.checked_text("a continuation", text, most)
            )
        elif isinstance(text, str):
            refuse_template_options(options)
            adds = _checks.flag("add_special_tokens", add_special_tokens)
            encode = model.tokenizer.encode_prompt if adds else model.tokenizer.encode_rendered
            ids = encode(model.checked_text("the prompt", text, most))
        else:
            chat = _checks.items("text", text, "a string or a list of messages")
            ids = model.chat_ids(chat, options, most)
        if most is not None and len(ids) > most:
            raise model.too_long("the prompt", len(ids), most)
        return ids

    def token_bytes(self, token: int) -> bytes:
        """What one id stands for, which may be part of a character."""
        return self._model.engine.token_bytes(_checks.integer("token", token))

    def detokenize(self, ids: Sequence[int]) -> str:
        """The text of these ids, special tokens included."""
        return self._model.engine.detokenize(_checks.token_ids("ids", ids))

    def generate(self, prompt: Tokens | Messages, **options: Unpack[Options]) -> Completion:
        """Continues text or token ids, taken as given."""
        return self.stream(prompt, **options).result()

    def chat(self, messages: str | Messages, **options: Unpack[Options]) -> Completion:
        """Answers a user's message, or a list of messages, through the chat template."""
        given = _options.given(options)
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        chat = _checks.items("messages", messages, "a string or a list of messages")
        ids = self._model.chat_ids(chat, given, self._model.context_length)
        return self._start([ids], given)[0].result()

    def stream(self, prompt: Tokens | Messages, **options: Unpack[Options]) -> Run[Completion]:
        """Starts a request without waiting. Dropping the Run cancels it."""
        given = _options.given(options)
        return self._start([self._model.prompt_ids(prompt, given)], given)[0]

    def stream_many(
        self, prompts: Iterable[Tokens | Messages], **options: Unpack[Options]
    ) -> list[Run[Completion]]:
        """Starts all the prompts or none, as `generate_many` does, but does not wait."""
        given = _options.given(options)
        listed = _checks.items("prompts", prompts, "a list of prompts")
        distinct = {id(prompt): prompt for prompt in listed}
        ids = {key: self._model.prompt_ids(prompt, given) for key, prompt in distinct.items()}
        return self._start([ids[id(prompt)] for prompt in listed], given)

    def generate_many(
        self, prompts: Iterable[Tokens | Messages], **options: Unpack[Options]
    ) -> list[Completion]:
        """Runs the prompts in shared batches. Repeats of a prompt take successive indices."""
        runs = self.stream_many(prompts, **options)
        _wait_with_progress([run._handle for run in runs])
        return [run.result() for run in runs]

    def tree(self, prompt: Tokens | Messages, **options: Unpack[Options]) -> Tree:
        """Computes the prompt, as a tree's root. The options are defaults for its expansions."""
        given = _options.given(options)
        return open_tree(self._model, self._model.prompt_ids(prompt, given), given)

    def prefill(
        self,
        prompt: Tokens | Messages,
        *,
        namespace: str = "",
        cache_salt: str | None = None,
        priority: int = 0,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> int:
        """Computes a prompt into the caches, and waits until `remote_cache` has it or has failed.

        Gives how many of its tokens are there, which is in whole pages.
        """
        options = _options.given({"tools": tools, "chat_template_kwargs": chat_template_kwargs})
        run = self._model.engine.prefill(
            self._model.prompt_ids(prompt, options),
            _options.namespace(_options.given({"namespace": namespace, "cache_salt": cache_salt})),
            _checks.integer("priority", priority),
        )
        return _waiting.finished(run).published_tokens()

    def load_tree(self, path: str | os.PathLike[str]) -> Tree:
        """Opens what `Tree.save` wrote. KV is found or computed when a node is next used."""
        return load_tree(self._model, _checks.path("path", path))

    def set_quota(self, tokens: int | None, namespace: str = "") -> None:
        """From now on, the namespace may generate this many tokens. None is any number.

        Runs land in time for an answer. When none is left, starting one raises QuotaError.
        """
        self._model.engine.set_quota(_checks.text("namespace", namespace), _checks.quota(tokens))

    def quota(self, namespace: str = "") -> int | None:
        """The tokens that the namespace has left."""
        return self._model.engine.quota(_checks.text("namespace", namespace))

    def stats(self) -> Stats:
        return Stats(**self._model.engine.stats())

    def latencies(self) -> Latencies:
        measured = self._model.engine.latencies()
        return Latencies(**{stage: Histogram(**fields) for stage, fields in measured.items()})

    def info(self) -> Info:
        return Info(**self._model.engine.info())

    def clear_cache(self) -> None:
        """Frees the pages in memory that no node or run holds. Drafters forget past outputs."""
        self._model.engine.clear_cache()

    def close(self) -> None:
        """Cancels every run, closes every tree and frees the model. Twice is harmless."""
        self._model.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, prompts: list[list[int]], options: Mapping[str, Any]) -> list[Run[Completion]]:
        first_index, is_lazy = _options.index(options), _options.is_lazy(options)
        # Lists are told apart by identity first, so that a long one that repeats is read once.
        distinct = {id(ids): ids for ids in prompts}
        places = {key: place for place, key in enumerate(distinct)}
        first_equal: dict[tuple[int, ...], int] = {}
        equal = {key: first_equal.setdefault(tuple(ids), key) for key, ids in distinct.items()}
        repeats: Counter[int] = Counter()
        runs = []
        for key in map(id, prompts):
            runs.append((places[key], first_index + repeats[equal[key]]))
            repeats[equal[key]] += 1
        handles = self._model.engine.generate(
            [(ids, history_of(ids)) for ids in distinct.values()],
            runs,
            _options.for_core(self._model, options, stop_scope="answer"),
            _options.namespace(options),
        )
        so_far = functools.partial(self._completion_so_far, is_lazy)
        return [Run(handle, so_far, is_lazy) for handle in handles]

    # A method, so that a Run keeps its Generator open.
    def _completion_so_far(self, is_lazy: bool, handle: _core.Run) -> Completion:
        return completion_from(handle.output(), is_lazy)


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)  # At the call of Generator().


def _wait_with_progress(handles: list[_core.Run]) -> None:
    if not handles or sys.stderr is None or not sys.stderr.isatty():
        _waiting.wait(handles)
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    pending = list(handles)
    with Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, transient=True
    ) as bar:
        task = bar.add_task("Generating", total=len(handles))

        def update() -> None:
            # Runs are admitted in order, so only the first of those left can have ended.
            pending[:1024] = [handle for handle in pending[:1024] if not handle.wait(0)]
            bar.update(task, completed=len(handles) - len(pending), refresh=True)

        _waiting.wait(handles, on_tick=update)
