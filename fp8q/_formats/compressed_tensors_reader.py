"""Reading the `compressed-tensors` dialect, which has many more variants than fp8q writes."""

import struct
from collections.abc import Collection, Iterator
from typing import Any

from fp8q._activations import ActivationScale, InputRounding, input_qmax
from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import BYTE_CODES, E2M1, E4M3, E8M0, F32, INT4, INT8
from fp8q._formats.assembly import assemble, companion, describe, in_words, is_fp8
from fp8q._formats.format import Fault, Reader, Unsupported, strings
from fp8q._formats.model_types import loader_rules
from fp8q._formats.patterns import first_matches
from fp8q._formats.suffix_patterns import REGEX
from fp8q._schemes import WHOLE, Scheme, with_static_inputs
from fp8q._weights import Encoding, Module, Packing, Quantized, Role, module_name

# By their dtype: the rows and columns of a module whose codes are packed in words.
SHAPES = {"I64": struct.Struct("<2q"), "I32": struct.Struct("<2i")}
CODE_TYPES = {("float", 8): E4M3, ("int", 8): INT8, ("float", 4): E2M1, ("int", 4): INT4}
EVERY_LINEAR = "Linear"
_REORDERED = ("group", "dynamic", "true")  # spellings of the `actorder` under which a group's columns are scattered
MX_SCALE_DTYPE = "torch.uint8"
_RECIPE = "recipe.yaml"  # llm-compressor's record of its methods
_MAX_RECIPE_BYTES = 2**20
_RESCALING = {b"AWQModifier": "AWQ", b"SmoothQuantModifier": "SmoothQuant", b"LogarithmicEqualization": "smoothing"}


class CompressedTensorsReader(Reader):
    def __init__(self, checkpoint: Checkpoint, declared: dict[str, Any]) -> None:
        super().__init__(checkpoint)
        self._folder, self._headers_only = checkpoint.folder, checkpoint.headers_only
        groups = declared.get("config_groups")
        groups = [g for g in groups.values() if type(g) is dict and g.get("weights")] if type(groups) is dict else []
        sparse = declared.get("sparsity_config")
        if declared.get("transform_config") or (type(sparse) is dict and sparse.get("format", "dense") != "dense"):
            raise Unsupported("rotated or sparse weights")
        schemes = [_group_scheme(group, group.get("format") or declared.get("format")) for group in groups]
        self._targets: list[tuple[list[str], Scheme | None]] = [(strings(declared.get("ignore")), None)]
        self._targets += zip((strings(group.get("targets")) for group in groups), schemes, strict=True)
        self._loader = loader_rules(checkpoint.config)
        self._numbers = self._resolve([module_name(name) for name in map(self._weight_name, self.tensors) if name])
        self._declared, self._groups = declared, groups
        cache = declared.get("kv_cache_scheme")
        self.declares_cache_scales = type(cache) is dict and cache.get("dynamic") is not True
        self.declares_fp8_cache = type(cache) is dict and (cache.get("type"), cache.get("num_bits")) == ("float", 8)
        self._read_recipe()

    def _read_recipe(self) -> None:
        """The config does not say how the codes were chosen, but llm-compressor leaves its recipe beside it."""
        if any(group["weights"].get("actorder") for group in self._groups):
            self.method = "gptq"
        if _RECIPE not in self._folder.sizes:
            return
        recipe = self._folder.read(_RECIPE, 0, _MAX_RECIPE_BYTES)
        self.rescaled_by = next((name for modifier, name in _RESCALING.items() if modifier in recipe), None)
        if b"GPTQModifier" in recipe or b"AutoRoundModifier" in recipe:
            self.method = "gptq"
        self.side_files = {_RECIPE: None}

    def _resolve(self, modules: Collection[str]) -> dict[str, int]:
        """Each module's place in `_targets`: 0 if it is not quantized, and otherwise its group's number, from 1.

        As the library decides: the ignore list, then exact names, then patterns, then the class.
        """
        names = {module: self._loader.names(module) for module in modules}
        exact = {name: number for number, (targets, _) in reversed(list(enumerate(self._targets))) for name in targets}
        patterns = [[t.removeprefix(REGEX) for t in targets if t.startswith(REGEX)] for targets, _ in self._targets]
        matched = first_matches(patterns, [name for each in names.values() for name in each])

        def place(spellings: list[str]) -> int:
            hits = [table[name] for table in (exact, matched) for name in spellings if name in table]
            return 0 if 0 in hits else next(iter(hits), exact.get(EVERY_LINEAR, 0))

        return {module: place(spellings) for module, spellings in names.items()}

    def unlisted(self, modules: Collection[str]) -> list[str]:
        return [module for module, number in self._resolve(modules).items() if number]

    def input_scale_names(self, module: str) -> tuple[str, ...]:
        match self._groups[self._numbers[module] - 1].get("input_activations"):
            case {"dynamic": True}:
                return ()
            case {"strategy": "tensor_group", "dynamic": "local"}:
                return (f"{module}.input_global_scale",)
            case dict(static) if static:
                return (f"{module}.input_scale",)
        return ()

    def input_rounding(self, module: str) -> InputRounding | None:
        declared = self._groups[self._numbers[module] - 1].get("input_activations")
        if not declared:
            return None
        if (scheme := _input_scheme(declared)) is None:
            raise Fault(f"config.json rounds the inputs of {module} in a way that fp8q does not know")
        stored = (self.tensors[name] for name in self.input_scale_names(module) if name in self.tensors)
        scales = (ActivationScale(t, "input", module, scheme.has_global_scale, input_qmax(scheme)) for t in stored)
        return InputRounding(scheme, next(scales, None), symmetric=declared.get("symmetric") is not False)

    def config_faults(self, modules: Collection[str]) -> Iterator[str]:
        if modules and self._declared.get("quantization_status") != "compressed":
            yield (
                'quantization_status in config.json is not "compressed", so transformers takes the codes for weights'
            )
        overall = self._declared.get("format")
        fitting = ["mixed-precision"]
        packed = {self._numbers[module] for module in modules if f"{module}.weight_packed" in self.tensors}
        for number in sorted({self._numbers[module] for module in modules}):
            group, scheme = self._groups[number - 1], self._targets[number][1]
            assert scheme
            storage_names = _storage_names(scheme, number in packed)
            fitting += storage_names
            if group["weights"].get("dynamic"):
                yield f"config.json says that the scales of the {scheme.name} weights are dynamic, but they are stored"
            if group.get("format") not in (None, *storage_names):
                yield f"config.json gives the format {group['format']} to weights that are stored as {scheme.name}"
        if modules and overall not in (None, *fitting):
            yield f"config.json gives the format {overall} to the whole model, but no weight is stored that way"

    def _weight_name(self, stored: str) -> str | None:
        """The name of the weight whose codes this tensor holds, if it holds any."""
        if stored.endswith("weight_packed"):
            return stored.removesuffix("_packed")
        tensor = self.tensors[stored]
        coded = tensor.dtype in BYTE_CODES and (is_fp8(tensor) or f"{stored}_scale" in self.tensors)
        return stored if coded and stored.endswith("weight") else None

    def weight(self, codes: Tensor) -> Quantized | None:
        if (name := self._weight_name(codes.name)) is None:
            return None
        module = module_name(name)
        scheme = self._targets[self._numbers[module]][1]
        if scheme is None:
            raise Fault(f"{codes.name} is quantized, but config.json ignores it or does not target it")
        scales = companion(self.tensors, codes, f"{name}_scale")
        tensors: dict[Role, Tensor] = {"codes": codes, "scales": scales}
        if scheme.has_global_scale:
            tensors["global_scale"] = companion(self.tensors, codes, f"{name}_global_scale")
        if scales.dtype == E8M0.name:
            raise Fault(f"{scales.name} is {scales.dtype}, which this format's loaders misread: it must be U8")
        encoding, columns = Encoding(scheme), None
        if scheme.codes == INT4 or (scheme.codes == INT8 and codes.name != name):
            encoding = Encoding(scheme, in_words(scheme.codes))
            tensors["shape"] = companion(self.tensors, codes, f"{name}_shape")
            columns = self._columns(tensors["shape"], codes)
        declared = self._groups[self._numbers[module] - 1]["weights"]
        if declared.get("symmetric") is False:
            tensors["zeros"] = companion(self.tensors, codes, f"{name}_zero_point")
            # Older versions stored one zero point in each byte, even beside packed codes.
            packed = tensors["zeros"].dtype == "I32"
            zeros = in_words(scheme.codes)._replace(along="outputs") if packed else Packing(INT8.name)
            encoding = encoding._replace(zeros=zeros, irregular=True)
        if str(declared.get("actorder")).lower() in _REORDERED:
            tensors["g_idx"] = companion(self.tensors, codes, f"{name}_g_idx")
            encoding = encoding._replace(irregular=True)
        return assemble(name, self.dtype, encoding, Module(module, tensors), columns)

    def _columns(self, shape: Tensor, codes: Tensor) -> int | None:
        """The width that loaders crop the words to. It is not fetched from the Hub, which takes a request for each."""
        if len(codes.shape) == 3:
            raise Unsupported(f"a packed stack, {codes.name}")
        if shape.dtype not in SHAPES or shape.shape != (2,):
            raise Fault(f"{shape.name} is {shape.dtype} {list(shape.shape)}, not I64 [2]")
        if self._folder.remote or self._headers_only:
            return None
        rows, columns = SHAPES[shape.dtype].unpack(self._folder.read(shape.file, shape.offset, shape.size))
        if (rows,) != codes.shape[:-1] or columns < 1:
            raise Fault(f"{shape.name} gives the shape {[rows, columns]}, which is not that of {codes.name}")
        return columns


def _storage_names(scheme: Scheme, packed: bool) -> tuple[str, ...]:
    """The values of `format` under which the library decodes this scheme."""
    if scheme.scales == E8M0:
        return ("mxfp8-quantized",) if scheme.codes.bits == 8 else ("mxfp4-pack-quantized",)
    if scheme.codes == INT8 and packed:
        return ("pack-quantized",)
    if scheme.codes.bits == 8:
        return ("float-quantized", "int-quantized", "naive-quantized")
    return ("nvfp4-pack-quantized",) if scheme.codes == E2M1 else ("pack-quantized",)


def _group_scheme(group: dict[str, Any], storage: Any) -> Scheme:
    scheme, inputs = _declared_scheme(group["weights"], storage), group.get("input_activations")
    is_static = _input_scheme(inputs) == scheme and inputs and inputs.get("dynamic") is not True
    return with_static_inputs(scheme) if is_static else scheme


def _input_scheme(inputs: Any) -> Scheme | None:
    """The scheme that `input_activations` describes, with a row for each token. None if it is not known."""
    match inputs:
        case {"strategy": "tensor"}:
            block, scales = (WHOLE, WHOLE), F32
        case {"strategy": "token"}:
            block, scales = (1, WHOLE), F32
        case {"strategy": "tensor_group", "group_size": int(size)} if size > 0:
            block, scales = (1, size), E4M3
        case {"strategy": "group", "group_size": int(size)} if size > 0:
            block, scales = (1, size), E8M0 if inputs.get("scale_dtype") == MX_SCALE_DTYPE else F32
        case _:
            return None
    bits = inputs.get("num_bits")
    codes = CODE_TYPES.get((str(inputs.get("type")), bits)) if type(bits) is int else None
    return describe(codes, block, scales) if codes else None


def _declared_scheme(weights: Any, storage: Any) -> Scheme:
    match weights:
        case {"strategy": "tensor"}:
            block = (WHOLE, WHOLE)
        case {"strategy": "channel"}:
            block = (1, WHOLE)
        case {"strategy": "group" | "tensor_group", "group_size": int(size)} if size > 0:
            block = (1, size)
        case {"strategy": "block", "block_structure": [int(block_rows), int(block_cols)]} if (
            min(block_rows, block_cols) > 0
        ):
            block = (block_rows, block_cols)
        case _:
            raise Unsupported("an unknown strategy")
    kind, bits = str(weights.get("type")), weights.get("num_bits")
    codes = CODE_TYPES.get((kind, bits)) if type(bits) is int else None
    fits = kind == "int" if storage == "pack-quantized" else codes != INT4
    if codes is None or not fits or storage == "marlin-24" or (codes.bits == 4 and block[1] % 2):
        raise Unsupported(f"{storage} {kind}{bits} weights")
    if weights.get("symmetric") is False and (kind != "int" or block[0] > 1):
        raise Unsupported(f"zero points for {kind}{bits} weights by {weights['strategy']}")
    microscaled = str(storage).startswith("mx") or weights.get("scale_dtype") == MX_SCALE_DTYPE
    return describe(codes, block, E4M3 if weights["strategy"] == "tensor_group" else E8M0 if microscaled else F32)
