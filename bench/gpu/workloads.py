"""What `make gpu-check` times, and the least that each workload must read and compute."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

CONFIGS = Path(__file__).parents[1]


class Workload(NamedTuple):
    """`reasoning-gpu-bench` documents the sizes of each kind."""

    kind: str
    sizes: tuple[int, ...] = ()

    def __str__(self) -> str:
        return " ".join(map(str, [self.kind, *self.sizes]))


class Model(NamedTuple):
    """The last `layers` layers of the model that `config` describes, with random weights."""

    config: Path
    layers: int
    bits: int = 16
    shards: int = 1

    def __str__(self) -> str:
        rounded = f", int{self.bits}" if self.bits < 16 else ""
        split = f", {self.shards} shards" if self.shards > 1 else ""
        return f"{self.config.stem}, {self.layers} layers{rounded}{split}"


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
            "max_position_embeddings": 131072,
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
        """Returns 0 for a workload that memory does not limit."""
        position = 4 * self.kv_heads * self.head_dim
        # The embedding is only looked up.
        weights = 2 * (self._layer_weights() + self.vocab * self.hidden)
        match workload:
            case "copy", (size,):
                return 2 * size
            case "matmul", (_, outputs, inputs, _):
                return 2 * outputs * inputs
            case "attention" | "per-branch", (roots, depth, branches):
                return roots * (depth + branches) * position
            case "decode", (roots, depth, branches, tokens):
                return weights + roots * (depth + branches * tokens // 2) * position * self.layers
        return 0

    def flops(self, workload: Workload) -> int:
        position = 4 * self.heads * self.head_dim
        head = 2 * self.vocab * self.hidden
        match workload:
            case "matmul", (rows, outputs, inputs, _):
                return 2 * rows * outputs * inputs
            case "attention" | "per-branch", (roots, depth, branches):
                return roots * branches * depth * position
            case "attention-prefill", (depth, rows):
                return rows * (depth - rows // 2) * position
            case "decode", (roots, depth, branches, _):
                row = 2 * self._layer_weights() + head + depth * position * self.layers
                return roots * branches * row
            case "prefill", (tokens,):
                row = 2 * self._layer_weights() + tokens // 2 * position * self.layers
                return head + tokens * row
        return 0

    def _layer_weights(self) -> int:
        return self.layers * sum(outputs * inputs for outputs, inputs in self.matrices())


class Suite:
    """`cache_bytes` is more than the GPU's cache holds, so that repeats read from memory."""

    def __init__(
        self,
        shape: Shape,
        *,
        short: int,
        long: int,
        branches: int,
        tokens: int,
        cache_bytes: int,
        other_models: list[Model],
    ) -> None:
        def products(rows: int) -> list[Workload]:
            return [
                Workload("matmul", (rows, *sizes, 1 + cache_bytes // (2 * sizes[0] * sizes[1])))
                for sizes in shape.matrices()
            ]

        self.shape = shape
        self.other_models = other_models
        self.copy = Workload("copy", (4 * cache_bytes,))
        self.batch_attention = Workload("attention", (branches // 4, long // 4, 1))
        self.tree = Workload("attention", (1, long, branches))
        self.per_branch = Workload("per-branch", self.tree.sizes)
        self.single_stream = Workload("decode", (1, short // 8, 1, tokens))
        self.prefill_products = products(short)
        self.kernels = [
            *(each for rows in (1, branches, 4 * branches) for each in products(rows)),
            Workload("attention", (1, long, 1)),
            Workload("attention-prefill", (long, short)),
            Workload("attention-beside", (8 * long, short + 4 * branches - 1)),
        ]
        # These three are timed on every model.
        self.basic_steps = [
            self.single_stream,
            Workload("decode", (1, short, branches, tokens)),
            Workload("prefill", (2 * short,)),
        ]
        self.steps = [
            *self.basic_steps[1:],
            Workload("decode", (branches, short // 2, 1, tokens)),
            Workload("decode", (1, long, 1, tokens)),
            Workload("decode", (1, long, branches, tokens)),
            Workload("changing", (short, branches)),
            Workload("tiers", (short, branches, tokens)),
            Workload("prefill-beside", (2 * long, 2 * short)),
            Workload("prefill", (long,)),
        ]

    def for_targets(self) -> list[Workload]:
        attention = [self.batch_attention, self.tree, self.per_branch]
        return [self.copy, *attention, *self.prefill_products, self.single_stream]


LLAMA_3_8B = Suite(
    Shape(32, 4096, 14336, 32, 8, 128, 128256),
    short=1024,
    long=16000,
    branches=64,
    tokens=32,
    cache_bytes=2**28,
    # Between them these have experts, FP4, sinks, windows, latent attention and recurrent layers.
    other_models=[
        Model(CONFIGS / "qwen3-30b-a3b.json", 4),
        Model(CONFIGS / "gpt-oss-20b.json", 2),
        Model(CONFIGS / "qwen3.5-27b.json", 4),
        Model(CONFIGS / "gemma-4-31b.json", 6),
        Model(CONFIGS / "deepseek-r1.json", 1),
    ],
)
TOY = Suite(
    Shape(1, 32, 48, 4, 2, 16, 300),
    short=16,
    long=40,
    branches=4,
    tokens=1,
    cache_bytes=2**10,
    other_models=[],
)
