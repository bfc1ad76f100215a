"""Quantized layouts that fp8q does not read. Each is refused by its name, so that none is taken for a dense model."""

from collections.abc import Iterable

from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import FLOATS
from fp8q._errors import LayoutError
from fp8q._formats.format import Format
from fp8q._weights import Weight

# The last segments of tensors' names that show a format even where the config is silent. The first that is found wins.
_BY_TENSOR = {
    **dict.fromkeys(("wscales", "wcscales"), "Nunchaku's SVDQuant"),
    **dict.fromkeys(("qweight", "qzeros"), "GPTQ or AWQ with no config"),
    **dict.fromkeys(("SCB", "absmax", "bitsandbytes__nf4", "bitsandbytes__fp4"), "bitsandbytes"),
    "gate_up_proj_blocks": "gpt-oss's MXFP4 with no config",
    "q_invperm": "EXL2",
    "trellis": "EXL3",
    "Qidxs": "QuIP#",
    "_data": "Quanto",
    "_weight_qdata": "torchao",
}
_SCALE_LEAVES = ("scale", "scales", "scale_weight", "qscale_weight")


def unread(checkpoint: Checkpoint, layout: str) -> LayoutError:
    return LayoutError(
        f"{checkpoint.folder.label}: already quantized as {layout}, which fp8q does not read.",
        "Start from the unquantized model.",
    )


def refuse_unknown_format(checkpoint: Checkpoint) -> None:
    """For a checkpoint that none of the formats has claimed."""
    mlx = checkpoint.config.document.get("quantization")
    if isinstance(mlx, dict) and "bits" in mlx:
        raise unread(checkpoint, "MLX")
    if declared := checkpoint.config.quantization:
        bitsandbytes = any(key.startswith(("bnb_", "load_in_")) for key in declared)
        method = declared.get("quant_method", "bitsandbytes" if bitsandbytes else "an unnamed format")
        raise unread(checkpoint, str(method))
    for leaf, format in _BY_TENSOR.items():
        if name := checkpoint.leaves.get(leaf):
            raise unread(checkpoint, f"{format} (see {name})")
    if (name := checkpoint.leaves.get("W_q")) and checkpoint.tensors[name].dtype not in FLOATS:
        raise unread(checkpoint, f"HQQ (see {name})")
    if (name := checkpoint.leaves.get("blocks")) and checkpoint.tensors[name].dtype == "U8":
        raise unread(checkpoint, f"MXFP4 under the names of gpt-oss's reference code (see {name})")


def refuse_leftover_codes(checkpoint: Checkpoint, format: Format | None, weights: Iterable[Weight]) -> None:
    """Integer weights with a scale beside them, that no reader took, would otherwise be copied as they are."""
    # Where no config describes them, scales under the usual names mean that a config or a marker was lost.
    usual = ("weight_scale", "weight_scale_inv") if format and format.needs_config else ()
    scale_leaves = [leaf for leaf in (*_SCALE_LEAVES, *usual) if leaf in checkpoint.leaves]
    if not scale_leaves:
        return
    for weight in weights:
        if not isinstance(weight, Tensor) or weight.dtype[0] not in "IU" or not weight.name.endswith(".weight"):
            continue
        module = weight.name.removesuffix("weight")
        if any(module + leaf in checkpoint.tensors for leaf in scale_leaves):
            codes = f"{weight.dtype} codes (see {weight.name})"
            if f"{module}biases" in checkpoint.tensors:
                raise unread(checkpoint, f"MLX (see {weight.name})")
            raise unread(checkpoint, f"{format.name} with {codes}" if format else f"an unnamed format with {codes}")
