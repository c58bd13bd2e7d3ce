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


class Llama:
    def __init__(self, model: str, threads: int, kind: str, flash: bool, store: str) -> None:
        ll.llama_backend_init()
        path = converted(Path(model), kind, Path(store))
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

    def _logits(self, rows: int) -> np.ndarray:
        return np.ctypeslib.as_array(ll.llama_get_logits(self._context), (rows, self._vocabulary))

    def _greedy(self, rows: int) -> Tokens:
        return self._logits(rows).argmax(axis=1).tolist()

    def logits(self, tokens: Tokens) -> np.ndarray:
        self.prepare(len(tokens), 1)
        branch = Branch(self._free.pop(), 0)
        self._decode([(branch, token, True) for token in tokens])
        self.drop([branch])
        return self._logits(len(tokens))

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
