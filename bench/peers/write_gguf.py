"""Converts a bf16 Llama or SmolLM3 checkpoint for llama.cpp, without its tokenizer."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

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


def write_gguf(folder: Path, path: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    family = config["model_type"]
    if family not in ("llama", "smollm3"):
        raise ValueError(f"only Llama and SmolLM3 models are converted, not {family}")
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

    renamed = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    # llama.cpp wants the two dimensions that rotate together next to each other.
    pairs = np.arange(head_dim).reshape(2, -1).T.ravel()
    for name, values in chain.from_iterable(map(_tensors, sorted(folder.glob("*.safetensors")))):
        if ".q_proj." in name or ".k_proj." in name:
            values = values.reshape(-1, head_dim, values.shape[1])[:, pairs].reshape(values.shape)
        kind = gguf.GGMLQuantizationType["F32" if values.ndim == 1 else "F16"]
        stem = renamed.get_name(name.removesuffix(".weight"))
        out.add_tensor(f"{stem}.weight", gguf.quantize(values, kind), raw_dtype=kind)
    for write in (out.write_header_to_file, out.write_kv_data_to_file, out.write_tensors_to_file):
        write()
    out.close()
    partial.rename(path)
