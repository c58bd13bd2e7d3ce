"""llama.cpp through its C API, with one unified KV cache in which branches share their prefix."""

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


class Llama:
    def __init__(self, model: str, threads: int, int8: bool, flash: bool, store: str) -> None:
        path = Path(store) / ("q8_0.gguf" if int8 else "f16.gguf")
        if not path.exists():
            write_gguf(Path(model), path, int8)
        ll.llama_backend_init()
        features = ll.llama_print_system_info().decode()
        if "AVX2 = 1" not in features and "NEON = 1" not in features:
            sys.exit(f"this llama.cpp has neither AVX2 nor NEON, and would flatter us: {features}")
        self._model = ll.llama_model_load_from_file(bytes(path), ll.llama_model_default_params())
        self._vocabulary = ll.llama_vocab_n_tokens(ll.llama_model_get_vocab(self._model))
        self._threads, self._flash = threads, flash
        self._batch = ll.llama_batch_init(BATCH, 0, 1)
        self._contexts: dict[tuple[int, int], tuple[ll.llama_context_p, set[int]]] = {}

    def prepare(self, positions: int, branches: int) -> None:
        """A context for each workload, no larger than it needs."""
        if (positions, branches) not in self._contexts:
            settings = ll.llama_context_default_params()
            settings.n_ctx, settings.n_batch, settings.n_seq_max = positions, BATCH, branches + 1
            settings.n_threads = settings.n_threads_batch = self._threads
            settings.kv_unified, settings.flash_attn_type = True, int(self._flash)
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

    def _greedy(self, rows: int) -> Tokens:
        logits = np.ctypeslib.as_array(ll.llama_get_logits(self._context), (rows, self._vocabulary))
        return logits.argmax(axis=1).tolist()

    def open(self, prompt: Tokens) -> Branch:
        root = Branch(self._free.pop(), 0)
        rows = [(root, token, i == len(prompt) - 1) for i, token in enumerate(prompt)]
        for first in range(0, len(rows), BATCH):
            self._decode(rows[first : first + BATCH])
        self._greedy(1)
        return root

    def grow(
        self, parents: list[Branch], firsts: Tokens, tokens: int
    ) -> tuple[list[Branch], float]:
        behind = [
            (parent, parent.pending, False) for parent in parents if parent.pending is not None
        ]
        if behind:
            self._decode(behind)
        grown = []
        for parent in parents:
            for first in firsts:
                grown.append(Branch(self._free.pop(), parent.length, first))
                ll.llama_memory_seq_cp(self._memory, parent.sequence, grown[-1].sequence, -1, -1)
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
