"""llama.cpp through its C API.

In a unified KV cache, branches share their prefix, but attention goes over all their cells.
Otherwise each sequence has a cache of its own, and a fork copies it.
"""

import ctypes
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import llama_cpp as ll
import numpy as np
from worker import Tokens, serve
from write_gguf import write_gguf

BATCH = 2048


@dataclass
class Branch:
    sequence: int
    length: int
    pending: int | None = None  # Sampled, and not yet decoded.


def converted(model: Path, kind: str, store: Path) -> Path:
    """Returns the model's GGUF file. llama.cpp itself makes the small formats, from F16."""
    path = store / f"{kind}.gguf"
    if path.exists():
        return path
    if kind == "F16":
        write_gguf(model, path)
        return path
    settings = ll.llama_model_quantize_default_params()
    settings.ftype = getattr(ll, f"LLAMA_FTYPE_MOSTLY_{kind}")
    partial = path.with_suffix(".partial")
    if ll.llama_model_quantize(bytes(converted(model, "F16", store)), bytes(partial), settings):
        sys.exit(f"llama.cpp could not quantise the model to {kind}")
    return partial.rename(path)


def new_sampler(seed: int, temperature: float, top_k: int, top_p: float) -> object:
    chain = ll.llama_sampler_chain_init(ll.llama_sampler_chain_default_params())
    for step in (
        ll.llama_sampler_init_top_k(top_k),
        ll.llama_sampler_init_temp(temperature),
        ll.llama_sampler_init_top_p(top_p, 1),
        ll.llama_sampler_init_dist(seed),
    ):
        ll.llama_sampler_chain_add(chain, step)
    return chain


class Llama:
    def __init__(
        self, model: str, threads: int, kind: str, flash: bool, unified: bool, store: str
    ) -> None:
        ll.llama_backend_init()
        path = converted(Path(model), kind, Path(store))
        features = ll.llama_print_system_info().decode()
        if "AVX2 = 1" not in features and "NEON = 1" not in features:
            sys.exit(f"this llama.cpp has neither AVX2 nor NEON, and would flatter us: {features}")
        self._model = ll.llama_model_load_from_file(bytes(path), ll.llama_model_default_params())
        self._vocabulary = ll.llama_vocab_n_tokens(ll.llama_model_get_vocab(self._model))
        self._threads, self._flash, self._unified = threads, flash, unified
        self._batch = ll.llama_batch_init(BATCH, 0, 1)
        self._contexts: dict[tuple[int, int], tuple[ll.llama_context_p, set[int]]] = {}

    def prepare(self, positions: int, branches: int) -> None:
        """A context for each workload, no larger than it needs."""
        if (positions, branches) not in self._contexts:
            settings = ll.llama_context_default_params()
            settings.n_ctx, settings.n_batch, settings.n_seq_max = positions, BATCH, branches + 1
            settings.n_threads = settings.n_threads_batch = self._threads
            settings.kv_unified, settings.flash_attn_type = self._unified, int(self._flash)
            context = ll.llama_init_from_model(self._model, settings)
            self._contexts[positions, branches] = context, set(range(branches + 1))
        self._context, self._free = self._contexts[positions, branches]
        self._memory = ll.llama_get_memory(self._context)

    def _decode(self, rows: list[tuple[Branch, int, bool]]) -> None:
        batch = self._batch
        batch.n_tokens = len(rows)
        for i, (branch, token, wanted) in enumerate(rows):
            batch.token[i], batch.pos[i], batch.logits[i] = token, branch.length, wanted
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, branch.sequence
            branch.length += 1
        if status := ll.llama_decode(self._context, batch):
            sys.exit(f"llama_decode returned {status}")

    def _logits(self, rows: int) -> np.ndarray:
        return np.ctypeslib.as_array(ll.llama_get_logits(self._context), (rows, self._vocabulary))

    def _greedy(self, rows: int) -> Tokens:
        return self._logits(rows).argmax(axis=1).tolist()

    def logits(self, tokens: Tokens) -> np.ndarray:
        self.prepare(len(tokens), 1)
        branch = Branch(self._take_sequence(), 0)
        self._decode([(branch, token, True) for token in tokens])
        self.drop([branch])
        return self._logits(len(tokens))

    def open(self, prompt: Tokens) -> Branch:
        root = Branch(self._take_sequence(), 0)
        rows = [(root, token, i == len(prompt) - 1) for i, token in enumerate(prompt)]
        for first in range(0, len(rows), BATCH):
            self._decode(rows[first : first + BATCH])
        self._greedy(1)
        return root

    def copy(self, branch: Branch) -> Branch:
        """Returns a branch with the same tokens, in cells of its own."""
        size = ll.llama_state_seq_get_size(self._context, branch.sequence)
        state = (ctypes.c_uint8 * size)()
        ll.llama_state_seq_get_data(self._context, state, size, branch.sequence)
        copy = Branch(self._take_sequence(), branch.length)
        if not ll.llama_state_seq_set_data(self._context, state, size, copy.sequence):
            sys.exit("llama.cpp could not copy a sequence")
        return copy

    def _fork(self, parent: Branch, first: int) -> Branch:
        child = Branch(self._take_sequence(), parent.length, first)
        ll.llama_memory_seq_cp(self._memory, parent.sequence, child.sequence, -1, -1)
        return child

    def _take_sequence(self) -> int:
        """Takes the lowest, since caches that lie apart share a batch only if they are adjacent."""
        self._free.remove(sequence := min(self._free))
        return sequence

    def _end(self, running: list[tuple[Branch, Tokens]], row: int) -> None:
        """Moves the last sample into the place of one that has ended, so that there is no gap."""
        self.drop([running[row][0]])
        last, reply = running.pop()
        if row < len(running):
            running[row] = self._fork(last, reply[-1]), reply
            self.drop([last])

    def sample(
        self, prompt: Tokens, count: int, seed: int, max_tokens: int, end: int, **sampling: float
    ) -> tuple[list[Tokens], int]:
        """The GGUF file has no tokenizer, so only `end` says which token ends a reply."""
        root, sampler = self.open(prompt), new_sampler(seed, **sampling)
        replies = [[ll.llama_sampler_sample(sampler, self._context, -1)] for _ in range(count)]
        branches = [self._fork(root, first) for (first,) in replies]
        running = list(zip(branches, replies, strict=True))
        while running:
            self._decode([(branch, reply[-1], True) for branch, reply in running])
            for row, (_, reply) in enumerate(running):
                reply.append(ll.llama_sampler_sample(sampler, self._context, row))
            for row, (_, reply) in reversed(list(enumerate(running))):
                if len(reply) == max_tokens or reply[-1] == end:
                    self._end(running, row)
        self.drop([root])
        ll.llama_sampler_free(sampler)
        return replies, sum(map(len, replies))

    def grow(
        self, parents: list[Branch], firsts: Tokens, tokens: int
    ) -> tuple[list[Branch], float]:
        behind = [
            (parent, parent.pending, False) for parent in parents if parent.pending is not None
        ]
        if behind:
            self._decode(behind)
        grown = [self._fork(parent, first) for parent in parents for first in firsts]
        start = time.perf_counter()
        for _ in range(tokens):
            self._decode([(branch, branch.pending, True) for branch in grown])
            for branch, token in zip(grown, self._greedy(len(grown)), strict=True):
                branch.pending = token
        return grown, time.perf_counter() - start

    def retire(self, parents: list[Branch]) -> None:
        self.drop(parents)

    def drop(self, branches: list[Branch]) -> None:
        for branch in branches:
            ll.llama_memory_seq_rm(self._memory, branch.sequence, -1, -1)
            self._free.add(branch.sequence)


serve(Llama)
