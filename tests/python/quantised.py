"""Writes small checkpoints in the published quantised formats, with the weights that they mean."""

import copy
import json

import torch
from checkpoints import edit_json, edit_tensors, save, write_tokenizer


def edit_quantisation(folder, change):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    change(config)
    edit_json(folder / "config.json", quantization_config=config)


def _calibrate(module):
    """Sets a module's scales from its weights' extremes, as llm-compressor can."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    settings, weight = module.quantization_scheme.weights, module.weight.data
    outputs, inputs = weight.shape
    tall, wide = {
        "tensor": (outputs, inputs),
        "channel": (1, inputs),
        "block": settings.block_structure,
    }.get(settings.strategy, (1, settings.group_size))
    padded = torch.nn.functional.pad(weight, (0, -inputs % wide, 0, -outputs % tall))
    blocks = padded.unflatten(1, (-1, wide)).unflatten(0, (-1, tall))
    overall = None
    if hasattr(module, "weight_global_scale"):
        overall = generate_gparam(weight.min().reshape(1), weight.max().reshape(1))
        module.weight_global_scale.data.copy_(overall)
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings, overall)
    module.weight_scale.data.copy_(scale.reshape(module.weight_scale.shape))
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data.copy_(zero.reshape(module.weight_zero_point.shape))


def save_compressed_tensors(model, folder, groups, ignore=("lm_head",)):
    """`groups` maps each target to its weights' settings. The library itself packs the tensors.

    Returns the model that the library gets back from them.
    """
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = copy.deepcopy(model)
    config_groups = {
        f"group_{i}": {"targets": [target], "weights": weights}
        for i, (target, weights) in enumerate(groups.items())
    }
    config = QuantizationConfig(config_groups=config_groups, ignore=list(ignore))
    apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    write_tokenizer(folder)
    compressor.decompress_model(model)
    return model


def _pack(codes, bits, order=None):
    """Packs the last dimension into int32, from the low bits up."""
    words = codes.long().unflatten(-1, (-1, 32 // bits))
    if order:
        words = words[..., order]
    return (words << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def _round_in_groups(weight, bits, group_of_input, symmetric):
    """Returns codes [input, output], and scales and zeros [group, output]."""
    groups = [weight.T[group_of_input == g] for g in range(int(group_of_input.max()) + 1)]
    low = torch.stack([one.amin(0).clamp(max=0) for one in groups])
    high = torch.stack([one.amax(0).clamp(min=0) for one in groups])
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    codes = (weight.T / scales[group_of_input]).round() + zeros[group_of_input]
    return codes.clamp(0, 2**bits - 1), scales, zeros


def save_awq_or_gptq(model, folder, **config):
    """Returns the folder of a float32 checkpoint that has the same weights."""
    bits, is_awq = config["bits"], config["quant_method"] == "awq"
    model, packed = copy.deepcopy(model), {}
    for name, module in model.named_modules():
        if not name.endswith("_proj"):
            continue
        inputs = module.in_features
        groups = torch.arange(inputs) // (config["group_size"] % (inputs + 1))
        if config.get("desc_act"):
            # Matrices with the same input usually have the same order, but need not.
            seed = torch.Generator().manual_seed(len(name) if "up_" in name else inputs)
            groups = groups[torch.randperm(inputs, generator=seed)]
        codes, scales, zeros = _round_in_groups(module.weight.data, bits, groups, config.get("sym"))
        module.weight.data = ((codes - zeros[groups]) * scales[groups]).T.contiguous()
        packed[f"{name}.scales"] = scales
        if is_awq:
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            packed[f"{name}.qweight"] = _pack(codes, bits, order)
            packed[f"{name}.qzeros"] = _pack(zeros, bits, order)
        else:
            offset = config.get("checkpoint_format", "gptq") == "gptq"
            packed[f"{name}.qweight"] = _pack(codes.T, bits).T
            packed[f"{name}.qzeros"] = _pack((zeros - int(offset)) % 2**bits, bits)
            packed[f"{name}.g_idx"] = groups.to(torch.int32)

    def replace(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            del tensors[name]
        tensors.update(packed)

    edit_tensors(save(model, folder), replace)
    edit_json(folder / "config.json", quantization_config=config)
    return save(model, folder.with_name(folder.name + "-floats"))


def rename_as_native_fp8(folder, block):
    """Turns a compressed-tensors checkpoint of FP8 blocks into one as DeepSeek and Qwen publish."""

    def rename(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[name + "_inv"] = tensors.pop(name).float()

    edit_tensors(folder, rename)
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    edit_json(folder / "config.json", quantization_config=config | {"fmt": "e4m3"})


def rename_as_modelopt(folder):
    """Does the same for NVFP4 and FP8 as ModelOpt writes them, whose overall scale multiplies."""

    def rename(tensors):
        for name in list(tensors):
            if name.endswith("weight_packed"):
                tensors[name.removesuffix("_packed")] = tensors.pop(name)
            elif name.endswith("weight_global_scale"):
                tensors[name.replace("global_scale", "scale_2")] = 1 / tensors.pop(name).squeeze()
            elif name.endswith("weight_scale") and tensors[name].numel() == 1:
                tensors[name] = tensors[name].squeeze()

    edit_tensors(folder, rename)
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
    edit_json(folder / "config.json", quantization_config=config)
