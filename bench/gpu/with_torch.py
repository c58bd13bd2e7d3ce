"""The workloads in plain PyTorch: float16, cuBLAS, fused attention, and replayed as CUDA graphs.

Its steps leave out RoPE, the KV write and sampling, which favours it. It has no tree attention, so
each branch attends by itself, to the one copy of its prompt's KV. The end of a prompt attends
without a mask, since the fastest kernels have none for it.

It is run with a Shape in JSON, a device and a number of repeats. Like `reasoning-gpu-bench`, it
reads workloads from its input and prints their seconds.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import cached_property

import torch
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu
from workloads import Shape, Workload

Attend = Callable[[int, torch.Tensor], torch.Tensor]


class TorchBench:
    def __init__(self, shape: Shape, device: str, repeats: int) -> None:
        self._shape = shape
        self._device = device
        self._repeats = repeats

    def time(self, workload: Workload) -> float:
        """Returns 0 for a workload that PyTorch lacks."""
        shape = self._shape
        match workload:
            case "matmul", (rows, outputs, inputs, copies):
                x, weights = self._noise(rows, inputs), self._noise(copies, outputs, inputs)
                return self._time(lambda: [linear(x, weight) for weight in weights]) / copies
            case "attention", (roots, depth, branches):
                attend = self._decode_attention(roots, depth, branches)
                qkv = self._noise(roots * branches, shape.matrices()[0][0])
                layers = range(shape.layers)
                return self._time(lambda: [attend(layer, qkv) for layer in layers]) / shape.layers
            case "attention-prefill", (depth, rows):
                q = self._noise(1, shape.heads, rows, shape.head_dim)
                kv = self._noise(2, 1, shape.kv_heads, depth, shape.head_dim)
                return self._time(lambda: scaled_dot_product_attention(q, *kv, enable_gqa=True))
            case "decode", (roots, depth, branches, _):
                attend = self._decode_attention(roots, depth, branches)
                return self._time_step(roots * branches, roots * branches, attend)
            case "prefill", (tokens,):
                return self._time_step(tokens, 1, self._prefill_attention)
        return 0

    def _noise(self, *sizes: int) -> torch.Tensor:
        reach = sizes[-1] ** -0.5
        return torch.empty(sizes, dtype=torch.float16, device=self._device).uniform_(-reach, reach)

    @cached_property
    def _layers(self) -> list[list[torch.Tensor]]:
        matrices = self._shape.matrices()
        return [[self._noise(*sizes) for sizes in matrices] for _ in range(self._shape.layers)]

    def _decode_attention(self, roots: int, depth: int, branches: int) -> Attend:
        shape, rows = self._shape, roots * branches
        cache = self._noise(shape.layers, 2, roots, shape.kv_heads, depth, shape.head_dim)

        def attend(layer: int, qkv: torch.Tensor) -> torch.Tensor:
            # A KV head's group of queries goes in as positions, so that its KV is read once.
            q = qkv[:, : shape.heads * shape.head_dim].view(
                rows, shape.kv_heads, -1, shape.head_dim
            )
            keys, values = cache[layer].expand(2, rows, -1, -1, -1)
            return scaled_dot_product_attention(q, keys, values).reshape(rows, -1)

        return attend

    def _prefill_attention(self, _layer: int, qkv: torch.Tensor) -> torch.Tensor:
        shape = self._shape
        heads = qkv.view(1, len(qkv), -1, shape.head_dim).transpose(1, 2)
        q, keys, values = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
        out = scaled_dot_product_attention(q, keys, values, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2).reshape(len(qkv), -1)

    def _time_step(self, rows: int, outputs: int, attend: Attend) -> float:
        size, layers = (self._shape.hidden,), self._layers
        start, head = self._noise(rows, *size), self._noise(self._shape.vocab, *size)

        def step() -> torch.Tensor:
            x = start
            for index, (qkv, output, gate_up, down) in enumerate(layers):
                x = torch.addmm(x, attend(index, linear(rms_norm(x, size), qkv)), output.T)
                gate, up = linear(rms_norm(x, size), gate_up).chunk(2, dim=1)
                x = torch.addmm(x, silu(gate) * up, down.T)
            return linear(rms_norm(x[-outputs:], size), head)

        return self._time(step)

    def _time(self, body: Callable[[], object]) -> float:
        body()
        if self._device == "cpu":
            start = time.perf_counter()
            body()
            return time.perf_counter() - start
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            body()
        return statistics.median(_replay_seconds(graph) for _ in range(self._repeats))


def _replay_seconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # Keeps the GPU busy while the timed one is being launched.
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def main() -> None:
    shape, device, repeats = sys.argv[1:]
    bench = TorchBench(Shape(**json.loads(shape)), device, int(repeats))
    print(torch.__version__, flush=True)
    for line in sys.stdin:
        kind, *sizes = line.split()
        print(bench.time(Workload(kind, tuple(map(int, sizes)))), flush=True)


if __name__ == "__main__":
    main()
