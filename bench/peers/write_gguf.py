"""Converts a bf16 checkpoint of a few families for llama.cpp, without its tokenizer."""

import json
from collections.abc import Iterator
from itertools import chain, starmap
from pathlib import Path
from typing import Any

import gguf
import numpy as np

Tensors = Iterator[tuple[str, np.ndarray]]

# These are llama.cpp's names for the families that can be converted.
FAMILIES = {name: name for name in ("llama", "smollm3", "granitemoe")} | {"qwen3_5_text": "qwen35"}
# llama.cpp's own converter leaves these matrices in float32.
WIDE_MATRICES = ("_inp", "conv1d")


def _tensors(path: Path) -> Tensors:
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


def _describe_qwen(out: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    rotated = int(config["head_dim"] * config["partial_rotary_factor"])
    out.add_key_length(config["head_dim"])
    out.add_value_length(config["head_dim"])
    out.add_rope_dimension_count(rotated)
    out.add_rope_dimension_sections([rotated // 2, 0, 0, 0])
    out.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    out.add_ssm_state_size(config["linear_key_head_dim"])
    out.add_ssm_group_count(config["linear_num_key_heads"])
    out.add_ssm_time_step_rank(config["linear_num_value_heads"])
    out.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])


def _llama_tensors(stored: Tensors, config: dict[str, Any]) -> Tensors:
    renamed = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    # llama.cpp wants the two dimensions that rotate together next to each other.
    pairs = np.arange(head_dim).reshape(2, -1).T.ravel()
    for name, values in chain.from_iterable(starmap(_split_experts, stored)):
        if ".q_proj." in name or ".k_proj." in name:
            values = values.reshape(-1, head_dim, values.shape[1])[:, pairs].reshape(values.shape)
        yield f"{renamed.get_name(name.removesuffix('.weight'))}.weight", values


def _qwen_tensors(stored: Tensors, config: dict[str, Any]) -> Tensors:
    """llama.cpp orders the value heads differently. That is left out, so only time the file."""
    renamed = gguf.TensorNameMap(gguf.MODEL_ARCH.QWEN35, config["num_hidden_layers"])
    for stored_name, values in stored:
        name = stored_name.replace("language_model.", "")
        layer = f"blk.{name.split('.')[2]}" if ".layers." in name else ""
        if name.endswith("A_log"):
            yield f"{layer}.ssm_a", -np.exp(values)
        elif name.endswith("dt_bias"):
            yield f"{layer}.ssm_dt.bias", values
        else:
            offset = name.endswith("norm.weight") and "linear_attn" not in name
            stem = renamed.get_name(name.removesuffix(".weight"))
            yield f"{stem}.weight", values + 1 if offset else values.squeeze()


def write_gguf(folder: Path, path: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] not in FAMILIES:
        raise ValueError(f"only {', '.join(FAMILIES)} are converted, not {config['model_type']}")
    config |= config.get("rope_parameters") or {}
    family = FAMILIES[config["model_type"]]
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
    if family == "qwen35":
        _describe_qwen(out, config)

    stored = chain.from_iterable(map(_tensors, sorted(folder.glob("*.safetensors"))))
    for name, values in (_qwen_tensors if family == "qwen35" else _llama_tensors)(stored, config):
        wide = values.ndim == 1 or any(part in name for part in WIDE_MATRICES)
        kind = gguf.GGMLQuantizationType["F32" if wide else "F16"]
        out.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    for write in (out.write_header_to_file, out.write_kv_data_to_file, out.write_tensors_to_file):
        write()
    out.close()
    partial.rename(path)
