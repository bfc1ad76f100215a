"""The fields of `config.json` that fp8q uses. A value of the wrong type counts as absent."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from fp8q._dtypes import FLOATS, DType

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_EXPERT_DTYPE = "expert_dtype"  # DeepSeek V4's loaders take its experts in the fp8 format for FP4, unless this says fp8
_DTYPE_KEYS = ("dtype", "torch_dtype")
_TEXT_KEYS = ("text_config", "llm_config", "language_config", "thinker_config")


class Config:
    def __init__(self, document: dict[str, Any] | None) -> None:
        self.present = document is not None
        self.document = document or {}

    @cached_property
    def _text_sections(self) -> list[dict[str, Any]]:
        """The top level, then the language model's own section."""
        sections = [self.document]
        for section in sections:
            sections.extend(section[key] for key in _TEXT_KEYS if isinstance(section.get(key), dict))
        return sections

    def _values(self, *keys: str) -> Iterator[Any]:
        return (section[key] for section in self._text_sections for key in keys if key in section)

    def number(self, *keys: str) -> int | None:
        """The language model's value for the first of these keys that is a positive whole number."""
        numbers = (value for value in self._values(*keys) if type(value) in (int, float))
        return next((int(number) for number in numbers if number > 0 and number % 1 == 0), None)

    @property
    def model_type(self) -> str | None:
        return next((value for value in self._values("model_type") if isinstance(value, str)), None)

    @property
    def architecture(self) -> str | None:
        """The model's class in transformers."""
        names = self.document.get("architectures")
        name = names[0] if isinstance(names, list) and names else None
        return name if isinstance(name, str) and name.isidentifier() else None

    @property
    def architectures(self) -> list[str]:
        """The model's class, then its language model's where the config names that too."""
        lists = (names for names in self._values("architectures") if isinstance(names, list) and names)
        return [names[0] for names in lists if isinstance(names[0], str)]

    @cached_property
    def model_types(self) -> frozenset[str]:
        """The model's type and those of all its parts."""
        sections = [self.document]
        for section in sections:
            sections.extend(value for value in section.values() if isinstance(value, dict))
        return frozenset(name for section in sections if isinstance(name := section.get("model_type"), str))

    @property
    def linear_attention_layers(self) -> set[int]:
        kinds = next((value for value in self._values("layer_types") if isinstance(value, list)), [])
        return {number for number, kind in enumerate(kinds) if kind == "linear_attention"}

    @property
    def is_diffusers(self) -> bool:
        return "_class_name" in self.document and self.model_type is None

    @property
    def ties_head(self) -> bool:
        return next(self._values("tie_word_embeddings"), None) is True

    @property
    def may_tie_head(self) -> bool:
        """A config leaves the field out where it has its class's default, which may be either."""
        return next(self._values("tie_word_embeddings"), None) is not False

    @property
    def is_encoder_decoder(self) -> bool:
        return self.document.get("is_encoder_decoder") is True

    @property
    def dtype(self) -> DType | None:
        named = [str(value).removeprefix("torch.") for value in self._values(*_DTYPE_KEYS)]
        return next((dtype for name in named for dtype in FLOATS.values() if dtype.torch_name == name), None)

    @property
    def quantization(self) -> dict[str, Any] | None:
        return next((value for value in self._values(*_QUANTIZATION_KEYS) if value and isinstance(value, dict)), None)

    def rewritten(self, quantization: dict[str, Any] | None, dtype: DType | None = None) -> dict[str, Any]:
        """The document with another `quantization_config`, or none, and optionally another dtype."""
        document = _unquantized(self.document, dtype)
        if quantization:
            document["quantization_config"] = quantization
        if dtype and self.model_type and not any(self.document.get(key) for key in _DTYPE_KEYS):
            document["dtype"] = dtype.torch_name
        if "deepseek_v4" in self.model_types and quantization and quantization.get("quant_method") == "fp8":
            document[_EXPERT_DTYPE] = "fp8"
        elif self.quantization:
            document.pop(_EXPERT_DTYPE, None)
        return document


def _unquantized(section: dict[str, Any], dtype: DType | None) -> dict[str, Any]:
    """A copy with no quantization config at any depth, and with `dtype` wherever it names one."""
    copy: dict[str, Any] = {}
    for key, value in section.items():
        if dtype and key in _DTYPE_KEYS and type(value) is str:
            copy[key] = dtype.torch_name
        elif key not in _QUANTIZATION_KEYS:
            copy[key] = _unquantized(value, dtype) if type(value) is dict else value
    return copy
