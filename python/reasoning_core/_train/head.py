"""An EAGLE-3 head in PyTorch, with the tensor names and shapes of the published checkpoints.

The head drafts tokens for a target model from "features", which are the target's hidden states at
three of its layers.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class _Attention(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        hidden, self.head_dim = config["hidden_size"], config["head_dim"]
        queries = config["num_attention_heads"] * self.head_dim
        keys = config["num_key_value_heads"] * self.head_dim
        self.q_proj, self.o_proj = _linear(2 * hidden, queries), _linear(queries, hidden)
        self.k_proj, self.v_proj = _linear(2 * hidden, keys), _linear(2 * hidden, keys)
        self.theta: float = config["rope_theta"]

    def attend_to_own_row(self) -> None:
        """Makes each query equal its key, so that a row scores far higher than any other.

        A row's token reaches the rest of the head only through attention, so this is the first
        thing that training would have to find.
        """
        # Torch's initial weights are too small for one row to outweigh hundreds of others.
        keys = self.k_proj.weight.data.mul_(1.5).view(-1, 1, self.head_dim, self.k_proj.in_features)
        self.q_proj.weight.data.view(len(keys), -1, *keys.shape[2:]).copy_(keys)

    def heads(self, projected: Tensor, positions: Tensor | None) -> Tensor:
        """Reshapes [rows, heads * head_dim] to [heads, rows, head_dim].

        If `positions` is given, it also applies the rotary position embedding.
        """
        heads = projected.view(len(projected), -1, self.head_dim).transpose(0, 1)
        if positions is None:
            return heads
        steps = torch.arange(0, self.head_dim, 2, device=heads.device)
        angles = positions[:, None] * self.theta ** (-steps / self.head_dim)
        cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
        x, y = heads.chunk(2, dim=-1)
        return torch.cat([x * cos - y * sin, y * cos + x * sin], dim=-1)


class _Mlp(nn.Module):
    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = _linear(hidden, inner), _linear(hidden, inner)
        self.down_proj = _linear(inner, hidden)

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class _Layer(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        hidden, epsilon = config["hidden_size"], config["rms_norm_eps"]
        self.self_attn, self.mlp = _Attention(config), _Mlp(hidden, config["intermediate_size"])
        self.hidden_norm = nn.RMSNorm(hidden, epsilon)
        self.input_layernorm = nn.RMSNorm(hidden, epsilon)
        self.post_attention_layernorm = nn.RMSNorm(hidden, epsilon)


class Head(nn.Module):
    d2t: Tensor
    t2d: Tensor
    embedding: Tensor

    def __init__(self, config: dict[str, Any], embedding: Tensor, vocabulary: Tensor) -> None:
        """`vocabulary` has the target's ids of the tokens that the head can draft, ascending."""
        super().__init__()
        self.config = {**config, "draft_vocab_size": len(vocabulary)}
        hidden = config["hidden_size"]
        self.fc, self.midlayer = _linear(3 * hidden, hidden), _Layer(config)
        self.norm = nn.RMSNorm(hidden, config["rms_norm_eps"])
        self.lm_head = _linear(hidden, len(vocabulary))
        self.register_buffer("d2t", vocabulary - torch.arange(len(vocabulary)))
        self.register_buffer("t2d", torch.isin(torch.arange(config["vocab_size"]), vocabulary))
        self.register_buffer("embedding", embedding, persistent=False)

    def forward(
        self, tokens: Tensor, features: Tensor, lengths: list[int], anchors: list[Tensor]
    ) -> Iterator[Tensor]:
        """Yields the logits for each depth of a draft, as if all shallower drafts were right.

        The logits match those that the engine would compute in that case. The rows are the
        positions of all the texts, end to end, and `lengths` has each text's length. Each row has a
        token, and the features of the position before that token.

        An "anchor" is a row at which a draft starts. `anchors[0]` lists all of them, and
        `anchors[d]` lists those whose drafts continue to depth d. Each `anchors[d]` must be in
        ascending order and a subset of `anchors[d - 1]`, and each of its rows must be followed by
        at least d more rows of the same text.
        """
        attention = self.midlayer.self_attn
        rows = torch.arange(len(tokens), device=tokens.device)
        text_ends = torch.tensor(lengths, device=tokens.device).cumsum(0)
        text_starts = text_ends - torch.tensor(lengths, device=tokens.device)
        positions = rows - text_starts[torch.bucketize(rows, text_ends, right=True)]
        hidden = self.fc(features).float()
        # `seen` has each depth's rows, keys and values. The rows are all rows at depth 0, and the
        # anchors at later depths.
        seen: list[tuple[Tensor, Tensor, Tensor]] = []
        for depth, starts in enumerate(anchors):
            if depth > 0:
                hidden = hidden[torch.searchsorted(anchors[depth - 1], starts)]
            own = starts if depth > 0 else rows
            embedded = self.midlayer.input_layernorm(self.embedding[tokens[own + depth]].float())
            both = torch.cat([embedded, self.midlayer.hidden_norm(hidden)], dim=1)
            keys = attention.heads(attention.k_proj(both), positions[own] + depth)
            seen.append((own, keys, attention.heads(attention.v_proj(both), None)))
            if depth == 0:
                both, hidden = both[starts], hidden[starts]
            queries = attention.heads(attention.q_proj(both), positions[starts] + depth)
            hidden = hidden + attention.o_proj(_attend(queries, starts, seen, text_ends))
            hidden = hidden + self.midlayer.mlp(self.midlayer.post_attention_layernorm(hidden))
            yield self.lm_head(self.norm(hidden))

    def save(self, folder: Path) -> None:
        tensors = {
            name: (value.bfloat16() if value.is_floating_point() else value).cpu().contiguous()
            for name, value in self.state_dict().items()
        }
        save_file(tensors, folder / "model.partial")
        (folder / "model.partial").replace(folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.config, indent=2) + "\n")


def _attend(
    queries: Tensor, starts: Tensor, seen: list[tuple[Tensor, Tensor, Tensor]], text_ends: Tensor
) -> Tensor:
    """Computes attention in which a draft sees its text up to its anchor, and its own tokens."""

    def by_text(rows: Tensor, *values: Tensor) -> list[tuple[Tensor, ...]]:
        ends = torch.searchsorted(rows, text_ends)
        sizes = ends.diff(prepend=ends.new_zeros(1)).tolist()
        return list(zip(rows.split(sizes), *(one.split(sizes, 1) for one in values), strict=True))  # type: ignore[no-untyped-call]

    outputs = []
    depths = [by_text(*depth) for depth in seen]
    for (own, text_queries), *parts in zip(by_text(starts, queries), *depths, strict=True):
        if len(own) == 0:
            continue
        rows, keys, values = zip(*parts, strict=True)
        mask = torch.cat([rows[0] <= own[:, None], *(one == own[:, None] for one in rows[1:])], 1)
        attended = functional.scaled_dot_product_attention(
            text_queries[None],
            torch.cat(keys, 1)[None],
            torch.cat(values, 1)[None],
            mask,
            enable_gqa=True,
        )
        outputs.append(attended[0].transpose(0, 1).flatten(1))
    return torch.cat(outputs)
