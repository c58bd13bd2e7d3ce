"""What `make gpu-check` times, and the least that each workload must read and compute."""

from dataclasses import dataclass
from typing import NamedTuple


class Workload(NamedTuple):
    """`reasoning-gpu-bench` documents the sizes of each kind."""

    kind: str
    sizes: tuple[int, ...]

    def __str__(self) -> str:
        return " ".join(map(str, [self.kind, *self.sizes]))


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int

    def config(self) -> dict[str, object]:
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": self.vocab,
            "max_position_embeddings": 32768,
            "rope_theta": 500000,
        }

    def matrices(self) -> list[tuple[int, int]]:
        """A layer's, as (outputs, inputs): QKV, output, gate with up, and down."""
        return [
            ((self.heads + 2 * self.kv_heads) * self.head_dim, self.hidden),
            (self.hidden, self.heads * self.head_dim),
            (2 * self.mlp, self.hidden),
            (self.hidden, self.mlp),
        ]

    def least_bytes(self, workload: Workload) -> int:
        position = 4 * self.kv_heads * self.head_dim
        weights = 2 * (self._layer_weights() + self.vocab * self.hidden)
        match workload:
            case "copy", (size,):
                return 2 * size
            case "matmul", (_, outputs, inputs, _):
                return 2 * outputs * inputs
            case "attention" | "per-branch", (roots, depth, branches):
                return roots * (depth + branches) * position
            case "decode", (depth, branches, tokens):
                return weights + (depth + branches * tokens // 2) * position * self.layers
        return weights

    def flops(self, workload: Workload) -> int:
        position = 4 * self.heads * self.head_dim
        head = 2 * self.vocab * self.hidden
        match workload:
            case "matmul", (rows, outputs, inputs, _):
                return 2 * rows * outputs * inputs
            case "attention" | "per-branch", (roots, depth, branches):
                return roots * branches * depth * position
            case "decode", (depth, branches, _):
                return branches * (
                    2 * self._layer_weights() + head + depth * position * self.layers
                )
            case "prefill", (tokens,):
                return head + tokens * (
                    2 * self._layer_weights() + tokens // 2 * position * self.layers
                )
        return 0

    def _layer_weights(self) -> int:
        return self.layers * sum(outputs * inputs for outputs, inputs in self.matrices())


class Suite:
    """`cache_bytes` is more than the GPU's cache holds, so that repeats read from memory."""

    def __init__(
        self, shape: Shape, short: int, long: int, branches: int, tokens: int, cache_bytes: int
    ) -> None:
        self.shape = shape
        self.copy = Workload("copy", (4 * cache_bytes,))
        self.batch_attention = Workload("attention", (branches // 4, long // 4, 1))
        self.tree = Workload("attention", (1, long, branches))
        self.per_branch = Workload("per-branch", self.tree.sizes)
        self.single_stream = Workload("decode", (short // 8, 1, tokens))
        self._matmuls = [
            Workload("matmul", (rows, outputs, inputs, 1 + cache_bytes // (2 * outputs * inputs)))
            for rows in (1, branches // 4, branches, short)
            for outputs, inputs in shape.matrices()
        ]
        self._long_attention = Workload("attention", (1, long, 1))
        self._steps = [
            Workload("decode", (long, 1, tokens)),
            Workload("decode", (long, branches, tokens)),
            Workload("prefill", (2 * short,)),
        ]

    def workloads(self) -> list[Workload]:
        attention = [self.batch_attention, self._long_attention, self.tree, self.per_branch]
        return [self.copy, *self._matmuls, *attention, self.single_stream, *self._steps]


LLAMA_3_8B = Suite(Shape(32, 4096, 14336, 32, 8, 128, 128256), 1024, 16000, 64, 32, 2**28)
TOY = Suite(Shape(2, 32, 48, 4, 2, 16, 300), 16, 70, 8, 2, 2**10)
