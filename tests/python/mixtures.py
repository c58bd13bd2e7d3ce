"""Small random checkpoints of the families that have experts."""

import numpy as np
import torch
from checkpoints import edit_tensors, random_model, save

EXPERTS = {"moe_intermediate_size": 24, "num_experts_per_tok": 3, "n_routed_experts": 12}
GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 36,
    "q_lora_rank": 28,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 20,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 128.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 0.6,
}
SETTINGS = {
    "qwen3_moe": {
        "moe_intermediate_size": 24,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "head_dim": 32,
    },
    "granitemoe": {
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.6,
        "logits_scaling": 0.8,
        "tie_word_embeddings": True,
    },
    "deepseek_v3": EXPERTS
    | GROUPS
    | LATENT
    | {"first_k_dense_replace": 1, "rope_parameters": YARN},
    "glm4_moe": EXPERTS | GROUPS | {"head_dim": 24, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": EXPERTS | LATENT | {"rms_norm_eps": 0.05},
    "minimax_m2": {
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "head_dim": 32,
        "rotary_dim": 16,
    },
}


def mixture(family, **changes):
    settings = {"num_hidden_layers": 3} | SETTINGS[family] | changes
    if "rope_parameters" in settings:
        settings["rope_parameters"] = dict(settings["rope_parameters"])  # transformers edits it.
    return random_model(family, **settings)


def usual_gap(actual, expected):
    """The median gap.

    Where two experts nearly tie, the rounding of KV to float16 may fairly choose the other one.
    That changes one position much, and those that attend to it a little.
    """
    return np.median(np.abs(np.subtract(actual, expected)))


def save_with_mtp_head(family, folder, **changes):
    """Saves a model of two layers, whose third becomes an MTP head in the published layout."""
    model = mixture(family, num_nextn_predict_layers=1, **changes)
    model.config.num_hidden_layers = 2
    if family == "glm4_moe_lite":
        model.config.mlp_layer_types.pop()
    save(model, folder)

    def add_head(tensors):
        head = {
            f"{name}.weight": torch.empty(64).uniform_(0.3, 2)
            for name in ("enorm", "hnorm", "shared_head.norm")
        }
        head["eh_proj.weight"] = torch.randn(64, 128) / 10
        head["embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        head["shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        tensors.update({f"model.layers.2.{name}": tensor for name, tensor in head.items()})

    edit_tensors(folder, add_head)
    return folder
