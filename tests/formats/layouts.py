"""Other tools' layouts, written in obvious torch from their descriptions, with the values that they stand for."""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from tests.models import CONFIG, save

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


class Layout(NamedTuple):
    encode: Callable  # from a weight to its tensors, by the last segment of their names, and their values in fp32
    declared: dict  # its quantization_config


class Integers(NamedTuple):
    codes: torch.Tensor  # [outputs, inputs], without a sign
    zeros: torch.Tensor  # [outputs, groups], likewise
    scales: torch.Tensor  # [outputs, groups]
    g_idx: torch.Tensor  # [inputs]

    @property
    def values(self):
        return (self.codes - self.zeros[:, self.g_idx]) * self.scales[:, self.g_idx].float()


def round_to_integers(weight, bits=4, group_size=128, symmetric=True, scattered=False):
    inputs, top = weight.shape[1], 2**bits - 1
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0)) if scattered else torch.arange(inputs)
    groups = weight.float()[:, order].split(inputs if group_size == -1 else group_size, dim=1)
    low, high = (torch.stack([extreme(group, 1) for group in groups], 1) for extreme in (torch.amin, torch.amax))
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / top).to(weight.dtype)
    zeros = torch.full(low.shape, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(1, top)
    g_idx = (order.argsort() // groups[0].shape[1]).int()
    codes = ((weight.float() / scales[:, g_idx]).round() + zeros[:, g_idx]).clamp(0, top)
    return Integers(codes.int(), zeros.int(), scales, g_idx)


def in_words(fields, bits, dim, order=None):
    """Neighbours along `dim` share a 32-bit word, lowest first. The last word is padded."""
    count = 32 // bits
    fields = torch.nn.functional.pad(fields.movedim(dim, -1), (0, -fields.shape[dim] % count))
    words = sum(fields[..., field::count] << bits * place for place, field in enumerate(order or range(count)))
    return words.movedim(-1, dim).contiguous()


def gptq(bits=4, group_size=128, sym=True, desc_act=False, checkpoint_format="gptq"):
    def encode(weight):
        made = round_to_integers(weight, bits, group_size, sym, desc_act)
        zeros = made.zeros - 1 if checkpoint_format == "gptq" else made.zeros
        words = {"qweight": in_words(made.codes.T, bits, 0), "qzeros": in_words(zeros.T, bits, 1)}
        return words | {"scales": made.scales.T, "g_idx": made.g_idx}, made.values

    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return Layout(encode, {"quant_method": "gptq", "checkpoint_format": checkpoint_format} | settings)


def awq(group_size=128):
    def encode(weight):
        made = round_to_integers(weight, 4, group_size, symmetric=False)
        qweight, qzeros = (in_words(fields.T, 4, 1, AWQ_ORDER) for fields in (made.codes, made.zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": made.scales.T}, made.values

    return Layout(encode, {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"})


def packed(bits=4, group_size=128, symmetric=True, scattered=False):
    """The `pack-quantized` form of compressed-tensors."""

    def encode(weight):
        made = round_to_integers(weight, bits, group_size, symmetric, scattered)
        tensors = {"weight_packed": in_words(made.codes, bits, 1), "weight_scale": made.scales}
        tensors["weight_shape"] = torch.tensor(weight.shape)
        if not symmetric:
            tensors["weight_zero_point"] = in_words(made.zeros, bits, 0)
        if scattered:
            tensors["weight_g_idx"] = made.g_idx
        return tensors, made.values

    weights = {"type": "int", "num_bits": bits, "symmetric": symmetric, "actorder": "group" if scattered else None}
    weights |= {"strategy": "channel"} if group_size == -1 else {"strategy": "group", "group_size": group_size}
    declared = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }
    return Layout(encode, declared)


def round_to_fp8(weight, dims):
    """Codes, scales and values, with one scale over these dimensions."""
    scales = weight.float().abs().amax(dims, keepdim=True) / 448
    codes = (weight / scales).to(FP8)
    return codes, scales, codes.float() * scales


def round_to_mxfp4(weight):
    """Pairs of codes [..., blocks, 16], exponents [..., blocks] and values."""
    blocks = weight.float().contiguous().unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    sizes = torch.bucketize(blocks.abs() / 2**exponents, (E2M1[1:] + E2M1[:-1]) / 2)
    codes = (sizes + 8 * (blocks < 0)).to(torch.uint8)
    values = E2M1[sizes] * blocks.sign() * 2**exponents
    return codes[..., 0::2] | codes[..., 1::2] << 4, (exponents[..., 0] + 127).to(torch.uint8), values.flatten(-2)


def _fp8_blocks(weight):
    codes, scales, values = round_to_fp8(weight.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)), (1, 3))
    return {"weight": codes.view(weight.shape), "weight_scale_inv": scales[:, 0, :, 0]}, values.view(weight.shape)


def _fp8_rows(weight):
    codes, scales, values = round_to_fp8(weight, 1)
    return {"weight": codes, "weight_scale": scales}, values


def _fp8_tensor(weight_scale, input_scale, weight):
    codes, scale, values = round_to_fp8(weight, (0, 1))
    return {"weight": codes, weight_scale: scale.reshape(()), input_scale: torch.tensor(0.5)}, values


def _deepseek_fp4(weight):
    pairs, exponents, values = round_to_mxfp4(weight)
    return {"weight": pairs.flatten(-2).view(torch.int8), "scale": exponents.view(torch.float8_e8m0fnu)}, values


BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FP8_BLOCKS = Layout(_fp8_blocks, BLOCKS)
LAYOUTS = {
    "packed-int4": packed(),
    "packed-int4-zeros": packed(symmetric=False),
    "packed-int4-zeros-g_idx": packed(symmetric=False, scattered=True),
    "packed-int8-row": packed(bits=8, group_size=-1),
    "packed-int8-zeros": packed(bits=8, symmetric=False),
    "gptq": gptq(),
    "gptq-zeros": gptq(sym=False),
    "gptq-desc_act": gptq(desc_act=True),
    "gptq-v2-zeros-desc_act": gptq(sym=False, desc_act=True, checkpoint_format="gptq_v2"),
    "gptq-int8-row": gptq(bits=8, group_size=-1, sym=False),
    "awq": awq(),
    "fbgemm_fp8": Layout(_fp8_rows, {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["lm_head"]}),
    "deepseek-fp4": Layout(_deepseek_fp4, BLOCKS | {"scale_fmt": "ue8m0"}),
}


def encode_linears(weights, encode):
    """A model's stored tensors and its values, once the matrices in its layers are quantized."""
    tensors, values = {}, dict(weights)
    for name, weight in weights.items():
        if weight.ndim == 2 and "layers." in name:
            leaves, values[name] = encode(weight)
            tensors |= {name.removesuffix("weight") + leaf: tensor for leaf, tensor in leaves.items()}
        else:
            tensors[name] = weight
    return tensors, values


def save_as(folder, weights, layout, config=CONFIG, shards=1):
    """This and the functions below write a checkpoint, and return its values."""
    tensors, values = encode_linears(weights, layout.encode)
    save(folder, tensors, config | {"quantization_config": layout.declared}, shards)
    return values


def save_as_mistral(folder, weights):
    tensors, values = encode_linears(weights, partial(_fp8_tensor, "qscale_weight", "qscale_act"))
    (save(folder, tensors, config=None) / "model.safetensors").rename(folder / "consolidated.safetensors")
    params = {"dim": 256, "n_layers": 1, "quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}}
    (folder / "params.json").write_text(json.dumps(params))
    return values


def save_as_older_comfyui(folder, weights):
    tensors, values = encode_linears(weights, partial(_fp8_tensor, "scale_weight", "scale_input"))
    save(folder, tensors | {"scaled_fp8": torch.zeros(2).to(FP8)}, config=None)
    return values


def save_as_gpt_oss(folder, weights, config):
    """The dense stacks are [experts, inputs, outputs], and the blocks [experts, outputs, ...]."""
    tensors, values = dict(weights), dict(weights)
    for name in (name for name, weight in weights.items() if weight.ndim == 3):
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"], transposed = round_to_mxfp4(tensors.pop(name).mT)
        values[name] = transposed.mT
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    save(
        folder, tensors, config | {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": skipped}}
    )
    return values


def save_as_static_stacks(folder, weights, config):
    """Each expert has a scale for its weights and one for its inputs, as in Mistral Small 4."""
    tensors, values = encode_linears(weights, partial(_fp8_tensor, "weight_scale_inv", "activation_scale"))
    for name in (name for name, weight in weights.items() if weight.ndim == 3):
        tensors[name], tensors[f"{name}_scale_inv"], values[name] = round_to_fp8(weights[name], (1, 2))
        tensors[f"{name}_activation_scale"] = torch.ones(len(weights[name]))
    declared = {"quant_method": "fp8", "activation_scheme": "static", "modules_to_not_convert": ["lm_head"]}
    save(folder, tensors, config | {"quantization_config": declared})
    return values
