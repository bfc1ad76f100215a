"""What an engine declares outside its model classes: its architectures, its draft models and its GPU floors."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from scripts.engine_sweep.wheel import Definition, Wheel, constant_items, is_class, lineage, member, strings_in


def vllm_architectures(wheel: Wheel) -> Iterator[tuple[str, Definition | str]]:
    registry = wheel.module("vllm.model_executor.models.registry")
    for table in registry.names["_VLLM_MODELS"].values:
        for architecture, entry in constant_items(registry.names[table.id]):
            module, name = ast.literal_eval(entry)
            full_name = module if module.startswith("vllm.") else f"{registry.package}.{module}"
            yield architecture, wheel.lookup(f"{full_name}.{name}")


def sglang_architectures(wheel: Wheel) -> Iterator[tuple[str, Definition | str]]:
    for module in wheel.modules("sglang.srt.models"):
        entries = ast.walk(module.names.get("EntryClass", ast.List([])))
        for found in (module.lookup(entry.id) for entry in entries if isinstance(entry, ast.Name)):
            yield found.name if is_class(found) else found, found


class Engine(NamedTuple):
    architectures: Callable[[Wheel], Iterator[tuple[str, Definition | str]]]
    drafts: str  # the module that swaps a model's architecture for its draft model's
    quantization: str  # the package of the classes below
    # For each scheme in compressed-tensors, the class that runs it on the oldest GPUs.
    schemes: dict[str, str]


ENGINES = {
    "vllm": Engine(
        architectures=vllm_architectures,
        drafts="vllm.config.speculative",
        quantization="vllm.model_executor.layers.quantization.compressed_tensors.schemes",
        schemes={
            "fp8-row": "CompressedTensorsW8A16Fp8",
            "fp8-tensor": "CompressedTensorsW8A16Fp8",
            "fp8-block": "CompressedTensorsW8A16Fp8",
            "mxfp8": "CompressedTensorsW8A8Mxfp8",
            "int8-row": "CompressedTensorsW8A8Int8",
            "nvfp4": "CompressedTensorsW4A4Fp4",
            "nvfp4-w4a4": "CompressedTensorsW4A4Fp4",
            "fp8-static": "CompressedTensorsW8A16Fp8",
            "mxfp4": "CompressedTensorsW4A4Mxfp4",
            "int4": "CompressedTensorsWNA16",
        },
    ),
    "sglang": Engine(
        architectures=sglang_architectures,
        drafts="sglang.srt.configs.model_config",
        quantization="sglang.srt.layers.quantization.compressed_tensors.schemes",
        schemes={
            "fp8-row": "CompressedTensorsW8A16Fp8",
            "fp8-tensor": "CompressedTensorsW8A16Fp8",
            "fp8-block": "CompressedTensorsW8A8Fp8",
            "int8-row": "CompressedTensorsW8A8Int8",
            "nvfp4": "CompressedTensorsW4A16Fp4",
            "nvfp4-w4a4": "CompressedTensorsW4A16Fp4",
            "fp8-static": "CompressedTensorsW8A16Fp8",
            "mxfp4": "CompressedTensorsW4A16Mxfp4",
            "int4": "CompressedTensorsWNA16",
        },
    ),
}


def architectures(wheel: Wheel) -> dict[str, Definition]:
    found = dict(ENGINES[wheel.name].architectures(wheel))
    if missing := [name for name, cls in found.items() if not is_class(cls)]:
        raise SystemExit(f"{wheel.name} {wheel.version} registers classes that were not found: {', '.join(missing)}")
    return found


def drafts(wheel: Wheel, known: dict[str, Definition]) -> dict[str, list[str]]:
    """For an architecture or a model type, the architectures that run its multi-token prediction layers."""
    found = defaultdict(list)
    for branch in ast.walk(wheel.module(ENGINES[wheel.name].drafts).tree):
        if isinstance(branch, ast.If):
            swapped_in = [name for statement in branch.body for name in strings_in(statement) if name in known]
            for key in set(strings_in(branch.test)) - {"architectures"}:
                found[key] += [name for name in swapped_in if name != key]
    return found


def floors(wheel: Wheel) -> dict[str, int]:
    """For each scheme, the least compute capability: the last thing that `get_min_capability` returns."""
    engine = ENGINES[wheel.name]
    classes = {
        name: Definition(module, node)
        for module in wheel.modules(engine.quantization)
        for name, node in module.names.items()
        if isinstance(node, ast.ClassDef)
    }
    if missing := sorted(set(engine.schemes.values()) - set(classes)):
        raise SystemExit(f"{wheel.name} {wheel.version} has no {', '.join(missing)}. Update ENGINES in {__file__}.")
    methods = {scheme: member(lineage(classes[name]), "get_min_capability") for scheme, name in engine.schemes.items()}
    return {scheme: ast.literal_eval(method.body[-1].value) for scheme, (_, method) in methods.items()}
