"""The `compressed-tensors` dialect, which transformers, vLLM and SGLang read. fp8q writes a few of its variants."""

import struct
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from fp8q._activations import ActivationScale, InputRounding, input_qmax
from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import BYTE_CODES, E2M1, E4M3, E8M0, F32, INT4, INT8, DType
from fp8q._formats.assembly import assemble, companion, describe, in_words, is_fp8
from fp8q._formats.format import Fault, Format, Layout, Reader, Unsupported, codes_tensor, scales_shape, strings
from fp8q._formats.model_types import loader_rules
from fp8q._formats.patterns import first_matches
from fp8q._formats.suffix_patterns import REGEX, with_suffix_patterns
from fp8q._schemes import FP8_ROW, WHOLE, Scheme, with_static_inputs
from fp8q._weights import Encoding, Module, Packing, Quantized, Role, module_name

# By their dtype: the rows and columns of a module whose codes are packed in words.
_SHAPES = {"I64": struct.Struct("<2q"), "I32": struct.Struct("<2i")}
_CODE_TYPES = {("float", 8): E4M3, ("int", 8): INT8, ("float", 4): E2M1, ("int", 4): INT4}
_EVERY_LINEAR = "Linear"
_REORDERED = ("group", "dynamic", "true")  # spellings of the `actorder` under which a group's columns are scattered
_MX_SCALE_DTYPE = "torch.uint8"
_RECIPE = "recipe.yaml"  # llm-compressor's record of its methods
_MAX_RECIPE_BYTES = 2**20
_RESCALING = {b"AWQModifier": "AWQ", b"SmoothQuantModifier": "SmoothQuant", b"LogarithmicEqualization": "smoothing"}


class _Group(NamedTuple):
    """How the config describes a scheme."""

    storage: str
    weights: dict[str, Any]
    activations: dict[str, Any] | None  # None leaves them in 16 bits


_MX = {"strategy": "group", "group_size": 32, "scale_dtype": _MX_SCALE_DTYPE}
_GROUPS = {
    "fp8-row": _Group("float-quantized", {"strategy": "channel"}, {"strategy": "token"}),
    "fp8-block": _Group(
        "float-quantized",
        {"strategy": "block", "block_structure": [128, 128]},
        {"strategy": "group", "group_size": 128},
    ),
    "fp8-tensor": _Group("float-quantized", {"strategy": "tensor"}, {"strategy": "tensor"}),
    "mxfp8": _Group("mxfp8-quantized", _MX, _MX),
    "int8-row": _Group("int-quantized", {"strategy": "channel"}, {"strategy": "token"}),
    "nvfp4": _Group("nvfp4-pack-quantized", {"strategy": "tensor_group", "group_size": 16}, None),
    "nvfp4-w4a4": _Group(
        "nvfp4-pack-quantized",
        {"strategy": "tensor_group", "group_size": 16},
        {"strategy": "tensor_group", "group_size": 16, "dynamic": "local", "scale_dtype": "torch.float8_e4m3fn"},
    ),
    "fp8-static": _Group("float-quantized", {"strategy": "tensor"}, {"strategy": "tensor", "dynamic": False}),
    "mxfp4": _Group("mxfp4-pack-quantized", _MX, None),
    "int4": _Group("pack-quantized", {"strategy": "group"}, None),
}
_FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}


class CompressedTensors(Format):
    name = "compressed-tensors"
    schemes = tuple(_GROUPS)
    fallback = FP8_ROW
    needs_config = True
    scales_in_model_dtype = True
    turns_on_fp8_cache = True
    converts_head = True

    def encoding(self, scheme: Scheme) -> Encoding:
        return Encoding(scheme, in_words(scheme.codes) if scheme.codes == INT4 else Packing())

    def module(self, weight_name: str, encoding: Encoding, shape: tuple[int, ...]) -> Module:
        scheme = encoding.scheme
        codes = weight_name + ("_packed" if encoding.codes_per_word > 1 else "")
        grid = (1,) if scheme.block == (WHOLE, WHOLE) else scales_shape(scheme, shape)
        tensors: dict[Role, Tensor] = {
            "codes": codes_tensor(codes, encoding, shape),
            "scales": Tensor(f"{weight_name}_scale", scheme.scales.container, grid),
        }
        if scheme.has_global_scale:
            tensors["global_scale"] = Tensor(f"{weight_name}_global_scale", "F32", (1,))
        if encoding.packing.word:
            tensors["shape"] = Tensor(f"{weight_name}_shape", "I64", (2,))
        return Module(module_name(weight_name), tensors)

    def input_scale(self, module: str, scheme: Scheme, dtype: DType) -> ActivationScale:
        if scheme.has_global_scale:
            tensor = Tensor(f"{module}.input_global_scale", F32.name, (1,))
        else:
            tensor = Tensor(f"{module}.input_scale", dtype.name, (1,))
        return ActivationScale(tensor, "input", module, divides=scheme.has_global_scale, qmax=input_qmax(scheme))

    def cache_scales(self, attention: str, dtype: DType) -> tuple[ActivationScale, ...]:
        keys, values = (Tensor(f"{attention}.{leaf}", dtype.name, (1,)) for leaf in ("k_scale", "v_scale"))
        return ActivationScale(keys, "keys", attention), ActivationScale(values, "values", attention)

    def constant(self, role: Role, weight: Quantized) -> bytes:
        rows, columns = weight.stored_sides
        if weight.projections:
            rows = len(weight.projections[0])
        return _SHAPES[weight.modules[0].tensors[role].dtype].pack(rows, columns)

    def quantization_config(self, layout: Layout) -> dict[str, Any]:
        first, *rest = layout.quantized
        heads = with_suffix_patterns([head for head in layout.heads if head in layout.quantized[first]], layout.dense)
        groups = [_group(first, [_EVERY_LINEAR, *heads]), *(_group(other, _targets(other, layout)) for other in rest)]
        # transformers decodes weights at the model's first forward pass, or on request as it loads a single scheme.
        # Some models read a packed module's `weight` as they load. But decoding then also drops activation scales.
        keeps_scales = layout.loads_packed and (first.static_inputs or layout.cache_scales)
        decode_on_load = layout.bypasses_forward or (first.codes.bits == 4 and not keeps_scales)
        formats = {group["format"] for group in groups}
        return {
            "quant_method": self.name,
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": with_suffix_patterns(layout.dense, layout.quantized_but()) + layout.exact_dense,
            **({"kv_cache_scheme": _FP8_CACHE} if layout.cache_scales else {}),
            **({"dequantize": True} if decode_on_load and not rest else {}),
        }

    def reader(self, checkpoint: Checkpoint) -> Reader | None:
        declared = checkpoint.config.quantization or {}
        return _Reader(checkpoint, declared) if declared.get("quant_method") == self.name else None


def _targets(scheme: Scheme, layout: Layout) -> list[str]:
    # transformers gives the routed experts the scheme of any group with "experts" in a pattern, even "shared_experts".
    targets = with_suffix_patterns(layout.quantized[scheme], layout.quantized_but(scheme) + layout.dense)
    return [target.replace("experts", "expert[s]") if target.startswith(REGEX) else target for target in targets]


def _group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    storage, weights, activations = _GROUPS[scheme.name]
    kind, bits = next(key for key, codes in _CODE_TYPES.items() if codes == scheme.codes)
    number = {"num_bits": bits, "type": kind, "symmetric": True}
    if weights["strategy"] == "group":
        weights = weights | {"group_size": scheme.block[1]}
    return {
        "targets": targets,
        "format": storage,
        "weights": number | weights | {"dynamic": False},
        "input_activations": activations and number | activations | {"dynamic": activations.get("dynamic", True)},
    }


class _Reader(Reader):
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
        exact: dict[str, int] = {}
        for number, (targets, _) in enumerate(self._targets):
            for name in targets:
                exact.setdefault(name, number)
        patterns = [[t.removeprefix(REGEX) for t in targets if t.startswith(REGEX)] for targets, _ in self._targets]
        matched = first_matches(patterns, [name for each in names.values() for name in each])

        def place(spellings: list[str]) -> int:
            hits = [table[name] for table in (exact, matched) for name in spellings if name in table]
            if 0 in hits:
                return 0
            return hits[0] if hits else exact.get(_EVERY_LINEAR, 0)

        return {module: place(spellings) for module, spellings in names.items()}

    def _group_of(self, module: str) -> dict[str, Any]:
        """The entry of `config_groups` that targets a quantized module."""
        return self._groups[self._numbers[module] - 1]

    def unlisted(self, modules: Collection[str]) -> list[str]:
        return [module for module, number in self._resolve(modules).items() if number]

    def input_scale_names(self, module: str) -> tuple[str, ...]:
        match self._group_of(module).get("input_activations"):
            case {"dynamic": True}:
                return ()
            case {"strategy": "tensor_group", "dynamic": "local"}:
                return (f"{module}.input_global_scale",)
            case dict(static) if static:
                return (f"{module}.input_scale",)
        return ()

    def input_rounding(self, module: str) -> InputRounding | None:
        declared = self._group_of(module).get("input_activations")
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
        declared = self._group_of(module)["weights"]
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
        if shape.dtype not in _SHAPES or shape.shape != (2,):
            raise Fault(f"{shape.name} is {shape.dtype} {list(shape.shape)}, not I64 [2]")
        if self._folder.remote or self._headers_only:
            return None
        rows, columns = _SHAPES[shape.dtype].unpack(self._folder.read(shape.file, shape.offset, shape.size))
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
            block, scales = (1, size), E8M0 if inputs.get("scale_dtype") == _MX_SCALE_DTYPE else F32
        case _:
            return None
    bits = inputs.get("num_bits")
    codes = _CODE_TYPES.get((str(inputs.get("type")), bits)) if type(bits) is int else None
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
    codes = _CODE_TYPES.get((kind, bits)) if type(bits) is int else None
    fits = kind == "int" if storage == "pack-quantized" else codes != INT4
    if codes is None or not fits or storage == "marlin-24" or (codes.bits == 4 and block[1] % 2):
        raise Unsupported(f"{storage} {kind}{bits} weights")
    if weights.get("symmetric") is False and (kind != "int" or block[0] > 1):
        raise Unsupported(f"zero points for {kind}{bits} weights by {weights['strategy']}")
    if weights["strategy"] == "tensor_group":
        return describe(codes, block, E4M3)
    microscaled = str(storage).startswith("mx") or weights.get("scale_dtype") == _MX_SCALE_DTYPE
    return describe(codes, block, E8M0 if microscaled else F32)
