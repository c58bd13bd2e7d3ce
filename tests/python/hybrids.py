"""Small random checkpoints of the families with recurrent layers or windows."""

import copy

import torch
from checkpoints import random_model

DELTA = {
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 20,
}
# All experts are chosen, so that no near tie can change a position. Other shapes choose fewer.
QWEN_EXPERTS = {
    "num_experts": 3,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
GEMMA_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 3,
    "top_k_experts": 3,
    "moe_intermediate_size": 24,
}
SETTINGS = {
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | QWEN_EXPERTS,
    "qwen3_next": DELTA | QWEN_EXPERTS,
    "gpt_oss": {
        "head_dim": 16,
        "intermediate_size": 96,
        "sliding_window": 45,
        "num_local_experts": 3,
        "num_experts_per_tok": 3,
        "swiglu_limit": 1.5,
        "max_position_embeddings": 131072,
    },
    "gemma4_text": GEMMA_EXPERTS
    | {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 37,
        "head_dim": 16,
        "global_head_dim": 40,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 3.0,
    },
    "olmo3": {"sliding_window": 50},
    "nemotron_h": {
        "layers_block_type": [
            "linear_attention",
            "moe",
            "full_attention",
            "linear_attention",
            "mlp",
        ],
        "head_dim": 16,
        "mamba_num_heads": 6,
        "mamba_head_dim": 12,
        "n_groups": 2,
        "ssm_state_size": 20,
        "n_routed_experts": 3,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 24,
        "moe_shared_expert_intermediate_size": 40,
        "routed_scaling_factor": 1.5,
    },
    "kimi_linear": {
        "layer_types": [
            "linear_attention",
            "linear_attention",
            "full_attention",
            "linear_attention",
        ],
        "num_key_value_heads": 4,
        "linear_num_heads": 3,
        "linear_head_dim": 20,
        "kv_lora_rank": 36,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 12,
        "v_head_dim": 20,
        "num_local_experts": 3,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 24,
    },
}


def hybrid(family, **changes):
    settings = copy.deepcopy({"num_hidden_layers": 4} | SETTINGS[family] | changes)
    model = random_model(family, **settings)
    for name, weight in model.state_dict().items():
        if name.endswith("A_log"):
            weight.uniform_(-5, 0)  # Some heads then remember for hundreds of tokens.
        elif name.endswith(("sinks", ".D")):
            weight.normal_(1, 1)
        elif name.endswith(("layer_scalar", "scale")):
            weight.uniform_(0.6, 1.4)
        elif family == "gemma4_text" and "q_norm" in name:
            weight.mul_(0.3)  # Gemma does not divide its scores.
        elif family.startswith("qwen") and "norm" in name and "linear_attn" not in name:
            weight.sub_(1)  # These norms add 1 to their weights.
    return model


def to_mxfp4(tensors):
    """Gives gpt-oss's experts random MXFP4 weights, and returns those as floats."""
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    levels = torch.cat([levels, -levels])
    floats = {}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        scales = torch.randint(121, 124, (experts, outputs, inputs // 32))
        tensors[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
        tensors[f"{name}_scales"] = scales.to(torch.uint8)
        floats[name] = (levels[codes] * 2.0 ** (scales[..., None] - 127)).flatten(2).mT
    return floats
