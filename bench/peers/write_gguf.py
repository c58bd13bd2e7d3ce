"""Converts a bf16 Llama, SmolLM3 or Granite MoE checkpoint for llama.cpp, without its tokenizer."""

import json
from collections.abc import Iterator
from itertools import chain, starmap
from pathlib import Path
from typing import Any

import gguf
import numpy as np


def _tensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    raw = np.memmap(path, mode="r")
    start = 8 + int(raw[:8].view("<u8")[0])
    header = json.loads(bytes(raw[8:start]))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] != "BF16":
            raise ValueError(f"{name} is {entry['dtype']}; only BF16 is converted")
        halves = raw[start:][slice(*entry["data_offsets"])].view("<u2")
        yield name, (halves.astype("<u4") << 16).view("<f4").reshape(entry["shape"])


def _split_experts(name: str, values: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """Gives Granite's fused experts the names that llama.cpp has for them."""
    if ".block_sparse_moe." not in name:
        return [(name, values)]
    layer = f"blk.{name.split('.')[2]}"
    if ".input_linear." in name:
        gate, up = np.split(values, 2, axis=1)
        return [(f"{layer}.ffn_gate_exps", gate), (f"{layer}.ffn_up_exps", up)]
    return [(f"{layer}.ffn_gate_inp" if ".router." in name else f"{layer}.ffn_down_exps", values)]


def _describe_granite(out: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    out.add_expert_count(config["num_local_experts"])
    out.add_expert_used_count(config["num_experts_per_tok"])
    out.add_embedding_scale(config["embedding_multiplier"])
    out.add_attention_scale(config["attention_multiplier"])
    out.add_residual_scale(config["residual_multiplier"])
    out.add_logit_scale(config["logits_scaling"])


def write_gguf(folder: Path, path: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    family = config["model_type"]
    if family not in ("llama", "smollm3", "granitemoe"):
        raise ValueError(f"only Llama, SmolLM3 and Granite MoE models are converted, not {family}")
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    partial = path.with_suffix(".partial")
    out = gguf.GGUFWriter(partial, family)
    for key, name in {
        "vocab_size": "vocab_size",
        "context_length": "max_position_embeddings",
        "block_count": "num_hidden_layers",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
    }.items():
        out.add_uint32(f"{family}.{key}", config[name])
    out.add_float32(f"{family}.rope.freq_base", config["rope_theta"])
    out.add_float32(f"{family}.attention.layer_norm_rms_epsilon", config["rms_norm_eps"])
    out.add_string("tokenizer.ggml.model", "none")
    if family == "granitemoe":
        _describe_granite(out, config)

    renamed = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    # llama.cpp wants the two dimensions that rotate together next to each other.
    pairs = np.arange(head_dim).reshape(2, -1).T.ravel()
    stored = chain.from_iterable(map(_tensors, sorted(folder.glob("*.safetensors"))))
    for name, values in chain.from_iterable(starmap(_split_experts, stored)):
        if ".q_proj." in name or ".k_proj." in name:
            values = values.reshape(-1, head_dim, values.shape[1])[:, pairs].reshape(values.shape)
        kind = gguf.GGMLQuantizationType["F32" if values.ndim == 1 or "_inp" in name else "F16"]
        stem = renamed.get_name(name.removesuffix(".weight"))
        out.add_tensor(
            f"{stem}.weight", gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind
        )
    for write in (out.write_header_to_file, out.write_kv_data_to_file, out.write_tensors_to_file):
        write()
    out.close()
    partial.rename(path)
