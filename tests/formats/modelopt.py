"""Checkpoints in ModelOpt's layout, made and decoded in plain torch."""

import json

import torch

from tests.models import CONFIG, save

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
SIDE_FILE = "hf_quant_config.json"


def encode(weight, algorithm, amax):
    """The tensors of a matrix [..., outputs, inputs], by the ends of their names."""
    weight = weight.float()
    if algorithm == "FP8":
        return {"weight": (weight / (amax / 448)).to(torch.float8_e4m3fn), "weight_scale": amax / 448}
    groups, global_scale = weight.unflatten(-1, (-1, 16)), amax / (6 * 448)
    scales = (groups.abs().amax(-1) / 6 / global_scale).clamp_max(448).to(torch.float8_e4m3fn)
    scaled = (groups / (scales.float() * global_scale)[..., None]).flatten(-2)
    codes = ((scaled.abs()[..., None] - FP4).abs().argmin(-1) + 8 * (scaled < 0)).to(torch.uint8)
    return {"weight": codes[..., ::2] | codes[..., 1::2] << 4, "weight_scale": scales, "weight_scale_2": global_scale}


def decode(tensors, module):
    codes, scales = tensors[f"{module}.weight"], tensors[f"{module}.weight_scale"].float()
    if codes.dtype != torch.uint8:
        return codes.float() * scales
    values = torch.cat([FP4, -FP4])[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
    return values * (scales * tensors[f"{module}.weight_scale_2"]).repeat_interleave(16, -1)


def release(folder, weights, algorithm_for, config=CONFIG, cache=True):
    """Quantize every projection. Like NVIDIA's older releases, it has only the side file."""
    tensors, layers = {}, {}
    projections = {name: weight for name, weight in weights.items() if name.removesuffix(".weight").endswith("_proj")}
    amax = max(weight.float().abs().max() for weight in projections.values())  # so that fused sets share it
    for number, (name, weight) in enumerate(projections.items()):
        module = name.removesuffix(".weight")
        layers[module] = {"quant_algo": algorithm_for(module)}
        input_scale = torch.tensor(0.0123 if "attn" in name else 0.00456)  # bf16 holds neither
        if weight.ndim == 3:  # a stack, [experts, inputs, outputs]
            parts = encode(weight.mT, algorithm_for(module), weight.float().abs().max()) | {"input_scale": input_scale}
            parts = {leaf: part.mT if part.ndim else part for leaf, part in parts.items()}
            tensors |= {module: parts.pop("weight")} | {f"{module}_{leaf}": part for leaf, part in parts.items()}
            continue
        parts = encode(weight, algorithm_for(module), amax) | {"input_scale": input_scale}
        if cache and module.endswith((".k_proj", ".v_proj")):
            parts[f"{module[-6]}_scale"] = torch.tensor(0.0101 + number / 1000)
        tensors |= {f"{module}.{leaf}": part for leaf, part in parts.items()}
    save(folder, weights | tensors, config)
    algorithms = {layer["quant_algo"] for layer in layers.values()}
    section = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    section = section if len(algorithms) > 1 else {"quant_algo": algorithms.pop()}
    section |= {"kv_cache_quant_algo": "FP8" if cache else None, "exclude_modules": ["lm_head"]}
    (folder / SIDE_FILE).write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": section}))
    return folder
