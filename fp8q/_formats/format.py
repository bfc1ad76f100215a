"""What every on-disk format provides, for writing and for reading."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fp8q._activations import ActivationScale, InputRounding
from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.header import Tensor
from fp8q._dtypes import DType
from fp8q._kernels.config import swizzled_shape
from fp8q._schemes import Scheme
from fp8q._weights import Encoding, Module, Quantized, Role, Weight


class Fault(Exception):
    """One weight is not stored as its format demands. The rest of the checkpoint can still be read."""


class Unsupported(Exception):
    """A variant of a format that fp8q does not read. The text names it, as in "gptq with 3-bit codes"."""


@dataclass
class Layout:
    """What a format's config has to describe. A module is listed under each name that a loader has for it."""

    quantized: dict[Scheme, list[str]]  # the leading scheme first
    dense: list[str]  # modules that a loader may take for linears, and must leave alone
    exact_dense: list[str]  # more of them, for which no shorter ending is safe to list
    heads: list[str]  # quantized output heads, which engines do not count as linears
    pow2: bool
    bypasses_forward: bool  # its layers may run before the model's own forward pass does, or without it
    loads_packed: bool = False  # transformers is known to load the model with its weights still packed
    cache_scales: bool = False  # attention modules have scales for an FP8 KV cache

    def quantized_but(self, scheme: Scheme | None = None) -> list[str]:
        return [name for used, names in self.quantized.items() if used != scheme for name in names]


class Reader(ABC):
    """One checkpoint, as its format reads it."""

    declares_cache_scales = False  # the config says that attention layers store scales for the KV cache
    declares_fp8_cache = False  # the config says that the cache is FP8, with or without stored scales
    needs_cache_scales = True  # it is a fault if they are missing
    declares_pow2_scales = False  # the config says that the weights' float scales are powers of two
    method: str | None = None  # "gptq" where the codes were chosen for the layer's output, at the weights' cost
    rescaled_by: str | None = None  # the method, if any, that moved scales between layers before they were rounded
    # Files beside config.json that describe the quantization, each as a dense model has it. None is no file at all.
    side_files: Mapping[str, dict[str, Any] | None] = {}

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.tensors = checkpoint.tensors
        floats = (t.dtype for t in checkpoint.tensors.values() if t.dtype in ("BF16", "F16") and len(t.shape) > 1)
        self.dtype = checkpoint.config.dtype.name if checkpoint.config.dtype else next(floats, "BF16")

    @abstractmethod
    def weight(self, codes: Tensor) -> Quantized | None:
        """The weight whose codes these are, or None for any other tensor. Raises Fault."""

    def warnings(self) -> list[str]:
        """Reasons to doubt that the values are read as their maker meant them."""
        return []

    def is_auxiliary(self, name: str) -> bool:
        """Whether a tensor holds no weight, under a name that only this format has."""
        return False

    def unlisted(self, modules: Collection[str]) -> list[str]:
        """Those of these dense linears in which a loader would look for codes and scales."""
        return []

    def input_scale_names(self, module: str) -> tuple[str, ...]:
        """The names that a quantized module's activation scale may have. Empty if the config asks for none."""
        return ()

    def input_rounding(self, module: str) -> InputRounding | None:
        """How the config has engines round a quantized module's input. None leaves it in 16 bits."""
        return None

    def config_faults(self, modules: Collection[str]) -> Iterator[str]:
        """Where the config would mislead a loader about these quantized modules, though fp8q can read them."""
        return iter(())


class Format(ABC):
    name: str
    schemes: tuple[str, ...]  # the first is its default
    repacked_schemes: tuple[str, ...] = ()  # more that it holds, but only as a conversion that names this format
    fallback: Scheme | None = None  # for a fused set that its scheme does not fit; None leaves it dense
    needs_config = False  # its loaders build the model from config.json, and quantize only its linears
    sole_reader = ""  # of a format that needs no config
    single_file = False
    mixes_schemes = True
    holds_stacks = False
    only_experts_of = ""  # a model type, if it holds all of that family's stacks of experts, whole, and nothing else
    scales_in_model_dtype = False
    turns_on_fp8_cache = False  # its config can make engines keep the KV cache in FP8
    converts_head = False  # its loaders quantize the output head too, unless the config lists it

    def encoding(self, scheme: Scheme) -> Encoding:
        return Encoding(scheme)

    def multiples(self, scheme: Scheme) -> tuple[int, int]:
        """What a weight's rows and columns must be multiples of."""
        return scheme.block[0] or 1, scheme.block[1] or 1

    @abstractmethod
    def module(self, weight_name: str, encoding: Encoding, shape: tuple[int, ...]) -> Module:
        """The tensors that hold a matrix of this stored shape. Each one's name is the module's and a fixed suffix."""

    def input_scale(self, module: str, scheme: Scheme, dtype: DType) -> ActivationScale:
        """The scale of a module's input, for a scheme with static inputs. `dtype` is the model's."""
        raise NotImplementedError(f"{self.name} stores no input scales")

    def cache_scales(self, attention: str, dtype: DType) -> tuple[ActivationScale, ...]:
        """The scales of an attention module's cached keys and values. Empty if the format has no place for them."""
        return ()

    def unpadded(self, weight: Weight, original: Weight) -> Weight:
        """A weight as read, with its original's shape if it is only padded."""
        return weight

    def constant(self, role: Role, weight: Quantized) -> bytes:
        """The bytes of a stored tensor that does not depend on the values. All of a weight's modules have the same."""
        raise NotImplementedError(f"{self.name} stores no {role}")

    def metadata(self, weights: Iterable[Weight]) -> dict[str, str]:
        """What the header of a shard with these weights must say."""
        return {}

    def quantization_config(self, layout: Layout) -> dict[str, Any] | None:
        return None

    def side_files(self, quantization_config: dict[str, Any], source: Checkpoint) -> dict[str, dict[str, Any]]:
        """JSON files that repeat the config for loaders that look elsewhere."""
        return {}

    @abstractmethod
    def reader(self, checkpoint: Checkpoint) -> Reader | None:
        """None if the checkpoint is not in this format."""


class ReadOnlyFormat(Format):
    """Another tool's format, which fp8q reads but does not write."""

    schemes = ()
    needs_config = True

    def module(self, weight_name: str, encoding: Encoding, shape: tuple[int, ...]) -> Module:
        raise NotImplementedError(f"fp8q does not write {self.name}")


def codes_tensor(name: str, encoding: Encoding, shape: tuple[int, ...]) -> Tensor:
    return Tensor(name, encoding.word, (*shape[:-1], encoding.words(shape[-1])))


def scales_shape(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, ...]:
    grid = scheme.grid(*shape[-2:])
    return (*shape[:-2], *(swizzled_shape(*grid) if scheme.swizzled else grid))


def strings(value: Any) -> list[str]:
    """A list of names from a config."""
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []
