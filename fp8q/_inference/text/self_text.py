"""Calibration text that the model writes itself, for a run with no --text."""

from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers.cache_utils import DynamicLayer
from transformers.generation.utils import ALL_CACHE_NAMES

from fp8q._errors import CheckpointError, UsageError
from fp8q._inference.text.tokens import start_tokens
from fp8q._inference.text.windows import even_shape, window_length
from fp8q._progress import Advance

_CACHE_BYTES = 2**31
_MOST_AT_ONCE = 256  # windows; each needs a row of probabilities as long as the vocabulary
# Most vocabularies list single bytes first, and then words from the common to the rare.
_COMMON_WORDS = range(256, 20_000)
# Not cuDNN's, which builds a plan for each new length of the keys, and so for every token.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@torch.no_grad()
def self_written_windows(
    model: Any,
    tokenizer: Any,
    max_tokens: int,
    sequence_length: int | None,
    seed: int,
    *,
    cache_bytes: int = _CACHE_BYTES,
    advance: Advance = lambda tokens: None,
) -> torch.Tensor:
    """Sample text from a loaded transformers model: int64 [windows, length] on the CPU, like `calibration_windows`.

    Each window has the start tokens, a random word, and what the model continues with at temperature 1. The same
    arguments give the same tokens on one device. `cache_bytes` bounds the cache, and so sets the batch size.
    `advance` is told how many tokens each step has added.
    """
    config, start = model.config.get_text_config(), start_tokens(tokenizer)
    count, length = written_shape(config, start, max_tokens, sequence_length)
    vocabulary = min(len(tokenizer), config.vocab_size)  # embeddings are often padded beyond the tokenizer

    # All random numbers are drawn first, so that they depend on neither the device nor the batch size.
    generator = torch.Generator().manual_seed(seed)
    words = _first_words(tokenizer, vocabulary)
    chosen = words[torch.randint(len(words), (count, 1), generator=generator, device="cpu")]
    prompts = torch.cat([chosen.new_tensor(start).expand(count, -1), chosen], dim=1)
    draws = torch.rand(count, length - prompts.shape[1], generator=generator, dtype=torch.float32, device="cpu")

    window_bytes = _cache_bytes_per_window(model, prompts[:1], length)
    at_once = max(1, min(_MOST_AT_ONCE, cache_bytes // max(1, window_bytes)))
    batches, _ = even_shape(count, at_once)
    pairs = zip(prompts.tensor_split(batches), draws.tensor_split(batches), strict=True)
    return torch.cat(
        [_continue(model, some_prompts, some_draws, vocabulary, advance) for some_prompts, some_draws in pairs]
    )


def written_shape(config: Any, start: list[int], max_tokens: int, sequence_length: int | None) -> tuple[int, int]:
    """The count and the length of the windows. Each has room for a word after the start tokens."""
    count, length = even_shape(max_tokens, window_length(config, start, sequence_length))
    return count, max(length, len(start) + 1)


class _PreallocatedLayer(DynamicLayer):
    """One layer's KV cache in buffers of their final size.

    transformers' dynamic cache copies itself for each token, and its static one attends to the empty positions too.
    """

    def __init__(self, filled: Any, length: int) -> None:
        super().__init__()
        self._all_keys = filled.keys.new_empty(*filled.keys.shape[:-2], length, filled.keys.shape[-1])
        self._all_values = filled.values.new_empty(*filled.values.shape[:-2], length, filled.values.shape[-1])
        self.lazy_initialization(filled.keys, filled.values)
        self.update(filled.keys, filled.values)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        first = self.get_seq_length()
        end = first + keys.shape[-2]
        self._all_keys[..., first:end, :] = keys
        self._all_values[..., first:end, :] = values
        self.keys, self.values = self._all_keys[..., :end, :], self._all_values[..., :end, :]
        return self.keys, self.values


class _GroupedQueries(TorchFunctionMode):
    """Attention for one new token, with the heads that share a key head passed as rows of a single query.

    The values are the same, but the cache is read once for each group. In bf16 on a CPU that is four times as fast.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not scaled_dot_product_attention or not kwargs.get("enable_gqa") or len(args) != 3:
            return func(*args, **kwargs)
        query, keys, values = args  # the query is [windows, heads, tokens, channels]
        if query.shape[2] > 1 or kwargs.get("attn_mask") is not None:
            return func(*args, **kwargs)
        grouped = query.squeeze(2).unflatten(1, (keys.shape[1], -1))
        return func(grouped, keys, values, scale=kwargs.get("scale")).flatten(1, 2).unsqueeze(2)


def _continue(
    model: Any, prompts: torch.Tensor, draws: torch.Tensor, vocabulary: int, advance: Advance
) -> torch.Tensor:
    """Append a token to each of `prompts` [windows, tokens] for each column of `draws`, which are uniform in [0, 1)."""
    written = [prompts.to(model.device)]
    cache: dict[str, Any] = {}
    advance(prompts.numel())
    for draw in draws.to(model.device).unbind(1):
        with _GroupedQueries(), sdpa_kernel(_ATTENTION_KERNELS):
            output = model(input_ids=written[-1], use_cache=True, **cache)
        if not cache:
            _preallocate(output, prompts.shape[1] + draws.shape[1])
        cache = _cache_of(output)
        written.append(_sample(output.logits[:, -1, :vocabulary], draw))
        advance(len(draw))
    return torch.cat(written, dim=1).cpu()


def _sample(logits: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    """For each row of `logits`, the token [rows, 1] at which the cumulative probability passes the row's draw."""
    cumulative = logits.float().softmax(-1).cumsum(-1)
    totals = cumulative[:, -1:]
    if not totals.isfinite().all():
        raise CheckpointError(
            "The model's predictions hold NaN or Inf, so it cannot write calibration text. Check its weights."
        )
    return torch.searchsorted(cumulative, draws[:, None] * totals)


def _first_words(tokenizer: Any, vocabulary: int) -> torch.Tensor:
    common = range(_COMMON_WORDS.start, min(_COMMON_WORDS.stop, vocabulary))
    has_words = len(common) > _COMMON_WORDS.start  # a vocabulary of bytes has none
    candidates = common if has_words else range(vocabulary)
    added = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    return torch.tensor([token for token in candidates if token not in added], device="cpu")


def _cache_of(output: Any) -> dict[str, Any]:
    """The keyword argument that hands an output's cache to the model's next step."""
    for name in ALL_CACHE_NAMES:
        if output.get(name) is not None:
            return {name: output[name]}
    raise UsageError("This model keeps no cache, so it cannot write its own calibration text. Pass --text.")


def _layers(output: Any) -> list[Any]:
    [cache] = _cache_of(output).values()
    return getattr(cache, "layers", [])


def _preallocate(output: Any, length: int) -> None:
    layers = _layers(output)
    for number, layer in enumerate(layers):
        # Subclasses, such as those of sliding windows and linear attention, have update rules of their own.
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layers[number] = _PreallocatedLayer(layer, length)


def _cache_bytes_per_window(model: Any, prompt: torch.Tensor, length: int) -> int:
    """Measured with one token, since configs describe their attention in many ways.

    Keys and values grow with each token. The states of Mamba and of linear attention do not, but can be larger.
    """
    output = model(input_ids=prompt[:, :1].to(model.device), use_cache=True)
    return sum(
        tensor.nbytes * (length if name in ("keys", "values") else 1)
        for layer in _layers(output)
        for name, held in vars(layer).items()
        for tensor in tree_leaves(held)
        if isinstance(tensor, torch.Tensor) and tensor.ndim
    )
