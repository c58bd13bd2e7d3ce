"""Writes sound inputs for the fuzzer to start from, in a folder for each target."""

import json
import sys
from pathlib import Path

import safetensors.torch
import torch

from reasoning_core._tools.format import known_formats

TESTS = Path(__file__).parents[1]
sys.path.insert(0, str(TESTS / "python"))
import chat_formats  # noqa: E402
import checkpoints  # noqa: E402
import hybrids  # noqa: E402
import mixtures  # noqa: E402

QUANTISATIONS = [
    {"quant_method": "fp8", "weight_block_size": [128, 128]},
    {"quant_method": "awq", "bits": 4, "group_size": 128},
    {"quant_method": "gptq", "bits": 4, "dynamic": {"a": {"bits": 8}}},
    {"quant_method": "modelopt", "quantized_layers": {"a": {"quant_algo": "FP8"}}},
    {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 4}}}},
]
ROPES = [
    {"rope_type": "linear", "factor": 2.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 32},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
]


def quantised_matrices():
    """Each is a matrix of 8 by 64, in one of the published layouts."""

    def words(*shape):
        return torch.ones(shape, dtype=torch.int32)

    fp8, fp4 = torch.float8_e4m3fn, torch.ones(8, 32, dtype=torch.uint8)
    transposed = {"scales": torch.ones(2, 8).half(), "qzeros": words(2, 1)}
    matrices = [
        {
            "weight_packed": words(8, 8),
            "weight_scale": torch.ones(8, 2),
            "weight_zero_point": words(1, 2),
        },
        {"weight": torch.ones(8, 64).to(fp8), "weight_scale_inv": torch.ones(2, 2)},
        {"weight": fp4, "weight_scale": torch.ones(8, 4).to(fp8), "weight_scale_2": torch.ones(())},
        {"weight_packed": fp4, "weight_scale": torch.ones(8, 2, dtype=torch.uint8)},
        transposed | {"qweight": words(64, 1)},
        transposed | {"qweight": words(8, 8), "g_idx": torch.arange(64, dtype=torch.int32) % 2},
    ]
    return [{f"m.{name}": tensor for name, tensor in one.items()} for one in matrices]


def tool_calls():
    arguments = {"a": 'x "é"\n', "b": 12, "c": [1.5, None], "d": {"k": True}, "z": "007"}
    return [
        bytes([number, 5]) + chat_formats.written(name, [("f", arguments)] * count).encode()
        for number, name in enumerate(sorted(known_formats()))
        if name in chat_formats.FAMILIES
        for count in (1, 2)
    ]


def problem_files():
    rows = [
        {"question": "Q?", "answer": "So\n#### 1,200"},
        {"problem": "Q?", "solution": r"\boxed{\frac{1}{2}}", "system": "S"},
        {"question": "Q?", "choices": ["x", 2.5], "answer": 1},
        {"question": "Q?", "choices": {"label": ["A", "B"], "text": ["x", "y"]}, "answerKey": "B"},
        {"messages": [{"role": "user", "content": "Q?"}], "target": 1e3},
        {"question": {"0": "Q?"}, "answer": {"0": 1}},
    ]
    files = [(0, json.dumps([row])) for row in rows] + [(0, json.dumps({"data": rows[:1]}))]
    files += [(1, f"{json.dumps(row)}\n" * 2) for row in rows]
    files += [
        (2, 'Question;A;B;Answer\r\n"Q;?";x;y;A\r\n'),
        (2, "question,answer\nQ?,1\n"),
        (3, "Q?\n"),
    ]
    return [bytes([kind, mode]) + text.encode() for kind, text in files for mode in (0, 1)]


def first_inputs():
    fixtures = TESTS / "fixtures"
    configs = [
        checkpoints.random_model(family).config.to_dict()
        for family in ("llama", "qwen2", "qwen3", "smollm3")
    ]
    configs += [mixtures.mixture(family).config.to_dict() for family in mixtures.SETTINGS]
    configs += [hybrids.hybrid(family).config.to_dict() for family in hybrids.SETTINGS]
    configs += [{"text_config": configs[0], "vision_config": {"patch_size": 14}}]
    configs += [configs[0] | {"rope_parameters": rope} for rope in ROPES]
    configs += [json.loads((fixtures / "head_1/config.json").read_text())]
    configs += [{"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9}]
    configs += [configs[0] | {"quantization_config": one} for one in QUANTISATIONS]
    return {
        "safetensors": [
            safetensors.torch.save({"weight": torch.ones(2, 3, dtype=kind), "ids": torch.arange(2)})
            for kind in (torch.float32, torch.float16, torch.bfloat16)
        ]
        + [safetensors.torch.save(tensors) for tensors in quantised_matrices()],
        "config": [json.dumps(config).encode() for config in configs],
        "disk_cache": [(fixtures / "disk_cache_1/kv1-4096.index").read_bytes()[:56]],
        "saved_tree": [path.read_bytes() for path in fixtures.glob("tree_*.bin")],
        "tool_calls": tool_calls(),
        "problem_files": problem_files(),
        "value_head": [b"\0\0" + path.read_bytes() for path in fixtures.glob("value_head_*.json")],
    }


if __name__ == "__main__":
    work = Path(sys.argv[1])
    checkpoints.save(checkpoints.random_model(), work / "model")
    for target, inputs in first_inputs().items():
        (work / target).mkdir(exist_ok=True)
        for number, data in enumerate(inputs):
            (work / target / f"first-{number}").write_bytes(data)
