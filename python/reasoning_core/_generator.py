"""The Generator class, which is the entry point of the Python API."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Never, Self, Unpack

from . import _checks, _core, _hub, _options, _remote, _requests, _waiting
from ._errors import ArgumentError, ArgumentTypeError
from ._governors import LoadPolicy
from ._model import Messages, Tokens, load_model, refuse_template_options
from ._options import Options
from ._results import Completion, Histogram, Info, Latencies, Stats
from ._run import Run
from ._tensors import Tensors, capsules_of
from ._tree import Tree, load_tree, open_tree


class Generator:
    """A loaded model, with its KV cache and the engine that runs it.

    Many threads may call a Generator at once, and their calls share batches and the cache. A "run"
    is one piece of work, such as sampling one completion. A "step" is one forward pass of the
    model. A "page" is the unit of the KV cache, and covers 32 token positions.

    Args:
        model: This is a Hugging Face hub id or a local folder. A hub model is downloaded once, and
            then loads offline. An adapter's folder stands for its base model with that adapter.
        adapter: This is the hub id or the folder of a LoRA adapter, as PEFT saves it. It is merged
            into the weights while they load.
        device: This is "cpu", "cuda" or a numbered GPU such as "cuda:1". A list such as "cuda:0,1"
            splits the model across those GPUs. "auto" takes the first GPU if that can be used, and
            otherwise the CPU.
        threads: This is the number of CPU threads. By default there is one for each core that the
            process may use.
        weights: "auto" keeps the checkpoint's precision, which may be a quantised one. "int8" and
            "int4" quantise the weights while they load, which makes them smaller and faster.
        kv_dtype: "auto" keeps the KV cache in float16, and "int8" takes about half the memory.
        operands: This is the type that a GPU's matrix products multiply. "auto" takes "float16",
            which is more precise, except in a family that needs the range of "bfloat16".
        kv_cache: This is the size of the KV cache, in bytes or as text such as "2GiB". By default
            it is half of the free memory on the CPU, or nine tenths of the free memory of a GPU.
        host_cache: This is the size of the host memory for pages that leave a GPU. By default it is
            as large as `kv_cache`, but at most a quarter of the free memory. On the CPU it simply
            adds to `kv_cache`, and by default is zero.
        host_numa_node: The host cache is bound to this NUMA node, which may be CXL memory.
        disk_cache: Pages that leave memory go to this folder, where later processes find them
            again.
        disk_cache_size: The disk cache holds at most this many bytes.
        remote_cache: This is the address of a store through which machines share pages, either
            "valkey://HOST:PORT" or "mooncake://HOST:PORT".
        prefill_chunk: One step computes at most this many prompt tokens beside its decoding. The
            default is 128 on the CPU, or up to 512 for a mixture of experts, and 1,024 on a GPU.
        max_batch: At most this many runs advance together. The others wait their turn.
        max_queue: At most this many runs wait to start. A call that would add more raises
            BusyError.
        speculation: Speculative decoding verifies several guessed tokens in each step, and changes
            no output. "suffix" guesses only from earlier text, "draft" guesses only with the model
            in `draft`, or else with the checkpoint's own MTP head, "auto" uses whichever of the two
            pays, and "off" makes no guesses.
        draft: This is the hub id or the folder of a smaller model with the same vocabulary, or of
            an EAGLE-3 head, for speculative decoding.
        draft_weights: This sets the draft model's precision, as `weights` does the main model's. It
            changes no output.
        load_policy: A LoadPolicy shrinks thinking budgets while runs have to wait.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        adapter: str | os.PathLike[str] | None = None,
        device: str = "auto",
        threads: int | None = None,
        weights: Literal["auto", "int8", "int4"] = "auto",
        kv_dtype: Literal["auto", "int8"] = "auto",
        operands: Literal["auto", "float16", "bfloat16"] = "auto",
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
        draft_weights: Literal["auto", "int8", "int4"] = "int8",
        load_policy: LoadPolicy | None = None,
        **unknown: Never,
    ) -> None:
        for name in unknown:
            if name in Options.__optional_keys__:
                raise ArgumentTypeError(f"{name} belongs to a call, such as generate() or tree()")
            raise _options.unknown(name, Generator.__init__.__kwdefaults__ or ())
        options = _options.for_engine(device, threads, weights, kv_dtype, operands, kv_cache)
        options.host_cache_bytes = _checks.optional(_checks.size, "host_cache", host_cache)
        options.host_numa_node = _checks.optional(_checks.integer, "host_numa_node", host_numa_node)
        options.disk_cache = _checks.optional(_checks.path, "disk_cache", disk_cache) or b""
        options.disk_cache_bytes = _checks.size("disk_cache_size", disk_cache_size)
        options.prefill_chunk = _checks.optional(_checks.integer, "prefill_chunk", prefill_chunk)
        options.max_batch = _checks.integer("max_batch", max_batch)
        options.max_queue = _checks.integer("max_queue", max_queue)
        mode = _checks.choice("speculation", speculation, "auto", "off", "suffix", "draft")
        options.speculation = mode
        options.draft_weights = _checks.choice("draft_weights", draft_weights, *_options.PRECISIONS)
        if load_policy is not None:
            if not isinstance(load_policy, LoadPolicy):
                _checks.wrong_type("load_policy", "such as rc.LoadPolicy(floor=512)", load_policy)
            options.load_policy = _core.LoadPolicy(load_policy.floor, load_policy.runs)
        store = None if remote_cache is None else _remote.open_store(remote_cache)
        if store:
            options.remote_timeout_seconds = store.timeout
        folder = _hub.resolve(model)
        if adapter is not None:
            options.adapter = os.fsencode(_hub.resolve(adapter, "adapter"))
        elif base := _hub.base_of_adapter(folder):
            options.adapter, folder = os.fsencode(folder), _hub.resolve(base)
        if _checks.optional(_checks.path, "draft", draft) and draft and mode in ("auto", "draft"):
            options.draft = os.fsencode(_hub.resolve(draft, "draft"))
        self._model = load_model(folder, options, store)

    def tokenize(
        self,
        text: str | Messages,
        *,
        continuation: bool = False,
        add_special_tokens: bool = True,
        limit: int | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: _options.ToolChoice | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Returns the token ids that `generate` would use for this text or list of messages.

        Args:
            continuation: If this is true, the result is the ids that `Node.append` would use for
                the text.
            add_special_tokens: If this is false, plain text gets no beginning-of-sequence token.
            limit: A text with more tokens than this raises CapacityError. A text that is far too
                long is refused without being tokenised in full.
        """
        model, most = self._model, _checks.optional(_checks.count, "limit", limit)
        options = _options.given(
            {
                "tools": tools,
                "tool_choice": tool_choice,
                "chat_template_kwargs": chat_template_kwargs,
            }
        )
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
        """Returns the bytes that one token id stands for, which may be only part of a character."""
        return self._model.engine.token_bytes(_checks.integer("token", token))

    def detokenize(self, ids: Sequence[int]) -> str:
        """Returns the text of these token ids, including special tokens."""
        return self._model.engine.detokenize(_checks.token_ids("ids", ids))

    def generate(self, prompt: Tokens | Messages, **options: Unpack[Options]) -> Completion:
        """Generates a continuation of the prompt, waits for it and returns it.

        Text and token ids are taken as given. Only a list of messages is rendered with the chat
        template.
        """
        return self.stream(prompt, **options).result()

    def chat(self, messages: str | Messages, **options: Unpack[Options]) -> Completion:
        """Returns the model's reply to a user's message, or to a list of messages.

        The messages are rendered with the model's chat template.
        """
        given = _options.given(options)
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        chat = _checks.items("messages", messages, "a string or a list of messages")
        ids = self._model.chat_ids(chat, given, self._model.context_length)
        return _requests.start(self._model, [ids], given)[0].result()

    def stream(self, prompt: Tokens | Messages, **options: Unpack[Options]) -> Run[Completion]:
        """Starts a request as `generate` does, and returns its Run without waiting.

        Dropping the last reference to the Run cancels the request.
        """
        given = _options.given(options)
        return _requests.start(self._model, [self._model.prompt_ids(prompt, given)], given)[0]

    def stream_many(
        self,
        prompts: Iterable[Tokens | Messages],
        per_prompt: Iterable[Options | None] | None = None,
        **options: Unpack[Options],
    ) -> list[Run[Completion]]:
        """Starts requests as `generate_many` does, and returns their Runs without waiting.

        Either all the requests start or none does.
        """
        model, given = self._model, _options.given(options)
        listed = _checks.items("prompts", prompts, "a list of prompts")
        if per_prompt is not None:
            own = _own_options(per_prompt, len(listed))
            rendered = [model.prompt_ids(a, given | b) for a, b in zip(listed, own, strict=True)]
            return _requests.start(model, rendered, given, own)
        distinct = {id(prompt): prompt for prompt in listed}
        ids = {key: model.prompt_ids(prompt, given) for key, prompt in distinct.items()}
        return _requests.start(model, [ids[id(prompt)] for prompt in listed], given)

    def generate_many(
        self,
        prompts: Iterable[Tokens | Messages],
        per_prompt: Iterable[Options | None] | None = None,
        **options: Unpack[Options],
    ) -> list[Completion]:
        """Generates a continuation of each prompt in shared batches, and returns them in order.

        `per_prompt` may have a dict of options for each prompt, which override the shared ones.
        Each repeat of a prompt with the same `seed` and `index` samples with the next value of
        `index`, so repeats are separate draws.
        """
        runs = self.stream_many(prompts, per_prompt, **options)
        _wait_with_progress([run._handle for run in runs])
        return [run.result() for run in runs]

    def tree(self, prompt: Tokens | Messages, **options: Unpack[Options]) -> Tree:
        """Prefills the prompt, and returns a new tree that has the prompt as its root.

        The options become the defaults for every expansion of the tree's nodes.
        """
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
        tool_choice: _options.ToolChoice | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> int:
        """Computes a prompt's KV into the caches, so that other machines can fetch it.

        The call waits until `remote_cache` has the prompt's pages or has failed. It returns how
        many of the prompt's tokens the remote store has, which is a whole number of pages.
        """
        options = _options.given(
            {
                "tools": tools,
                "tool_choice": tool_choice,
                "chat_template_kwargs": chat_template_kwargs,
            }
        )
        run = self._model.engine.prefill(
            self._model.prompt_ids(prompt, options),
            _options.namespace(_options.given({"namespace": namespace, "cache_salt": cache_salt})),
            _checks.integer("priority", priority),
        )
        return _waiting.finished(run).published_tokens()

    def load_tree(self, path: str | os.PathLike[str]) -> Tree:
        """Opens a tree that `Tree.save` wrote.

        The file holds no KV, so a node's KV is found in the cache or computed when the node is next
        used.
        """
        return load_tree(self._model, _checks.path("path", path))

    def update_weights(
        self, source: str | os.PathLike[str] | Tensors, *, version: int | None = None
    ) -> int:
        """Replaces the weights in place, between two steps, and returns their version.

        Results then equal those of a new Generator with these weights and the same options. Trees
        and runs keep their tokens, and compute their KV again. A tensor that is missing, misshapen
        or not finite raises ModelError, and changes nothing.

        Args:
            source: This is a checkpoint's folder, or all of the model's (name, tensor) pairs under
                transformers' names. The tensors may be on the CPU or a GPU, and must not change
                during the call. It may also be a LoRA adapter's folder, which is merged into the
                last checkpoint that came from a folder, in place of any earlier adapter.
            version: Later tokens have this in `weight_versions`. By default it rises by 1.
        """
        engine, number = self._model.engine, _checks.optional(_checks.count, "version", version)
        if isinstance(source, str | os.PathLike):
            return engine.update_from_folder(_checks.path("the source", source), number)
        return engine.update_from_capsules(capsules_of(source), number)

    def pause(self) -> None:
        """Waits for the step in flight, and starts no other until `resume()`.

        Runs keep their place. They can still be started, read and cancelled.
        """
        self._model.engine.pause()

    def resume(self) -> None:
        """Ends a pause. It is harmless if there is none."""
        self._model.engine.resume()

    def sleep(self, *, keep_weights: bool = True) -> None:
        """Stops the steps as `pause` does, and gives up the device's memory until `wake()`.

        The KV cache is freed, and a GPU's weights move to the host. Without `keep_weights` they are
        freed on any device, and `update_weights` must come before `wake`.
        """
        self._model.engine.sleep(_checks.flag("keep_weights", keep_weights))

    def wake(self) -> None:
        """Takes the memory back after `sleep()`. If it is not free, this raises CapacityError."""
        self._model.engine.wake()

    def set_quota(self, tokens: int | None, namespace: str = "") -> None:
        """Sets how many more tokens the namespace may generate. None removes the limit.

        A namespace identifies a tenant, and a call chooses one with the option `namespace`. Runs
        close their thinking in time to leave tokens for an answer. Once the quota is spent,
        starting a run that samples raises QuotaError.
        """
        self._model.engine.set_quota(_checks.text("namespace", namespace), _checks.quota(tokens))

    def quota(self, namespace: str = "") -> int | None:
        """Returns how many more tokens the namespace may generate, or None if it has no limit."""
        return self._model.engine.quota(_checks.text("namespace", namespace))

    def stats(self) -> Stats:
        """Returns a snapshot of the engine's counters."""
        return Stats(**self._model.engine.stats())

    def latencies(self) -> Latencies:
        """Returns histograms of the latencies of all sampling runs since the model was loaded."""
        measured = self._model.engine.latencies()
        return Latencies(**{stage: Histogram(**fields) for stage, fields in measured.items()})

    def info(self) -> Info:
        """Returns a description of the loaded model and of the engine's resources."""
        return Info(**self._model.engine.info())

    def clear_cache(self) -> None:
        """Frees the pages in memory that no node or run holds.

        It also makes the drafters of speculative decoding forget past outputs.
        """
        self._model.engine.clear_cache()

    def close(self) -> None:
        """Cancels every run, closes every tree and frees the model. A second call is harmless."""
        self._model.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _own_options(per_prompt: object, prompts: int) -> list[dict[str, Any]]:
    listed = _checks.items("per_prompt", per_prompt, "a list with a dict for each prompt")
    if len(listed) != prompts:
        raise ArgumentError(f"per_prompt has {len(listed)} entries for {prompts} prompts")
    for own in listed:
        if not isinstance(own, Mapping | None):
            _checks.wrong_type("each of per_prompt", "a dict of options, or None", own)
        if shared := {"namespace", "cache_salt"}.intersection(own or ()):
            raise ArgumentError(f"{min(shared)} is for the whole call, and cannot be in per_prompt")
    return [_options.given(own or {}) for own in listed]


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
            # Runs are admitted in order, so it is enough to poll the earliest pending ones.
            pending[:1024] = [handle for handle in pending[:1024] if not handle.wait(0)]
            bar.update(task, completed=len(handles) - len(pending), refresh=True)

        _waiting.wait(handles, on_tick=update)
