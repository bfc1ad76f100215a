"""A text cut into windows of tokens, each of which the model reads in one pass."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby, islice
from math import ceil
from typing import IO, Any

import numpy as np
import torch
import xxhash

from fp8q._errors import CheckpointError, UsageError
from fp8q._inference.architecture import Architecture
from fp8q._inference.text.text_file import TextFile
from fp8q._inference.text.tokens import start_tokens, text_tokens
from fp8q._text import counted

SEQUENCE_LENGTH = 512  # the default
_FEWEST_FOR_IMPORTANCE = 100  # tokens; a mean square per column settles quickly
FEWEST_FOR_HESSIANS = 4096  # tokens; a Hessian is singular with fewer than the layer has inputs
_TOKEN = np.dtype(np.int32)


@dataclass
class Windows:
    """Windows to predict a text with. The model reads `window[:-1]`, and predicts `window[given:]`.

    Every token of the text is predicted once. A window opens with the model's start tokens or, if it has none, with
    the last token of the window before. The tokens wait in a temporary file, so a longer text needs no more memory.
    """

    _file: IO[bytes]  # the start tokens, and then the text's
    _start: list[int]
    length: int  # the tokens that the model reads in a full window
    tokens: int  # how many are predicted in all

    @property
    def given(self) -> int:
        """How many tokens open each window and are not predicted."""
        return max(1, len(self._start))

    def digest(self) -> str:
        """Identifies the tokens, and how they are cut."""
        hasher = xxhash.xxh3_64(seed=self.length)
        for window in self._windows():
            hasher.update(np.array(window, _TOKEN).tobytes())
        return hasher.hexdigest()

    def batches(self, size: int) -> Iterator[torch.Tensor]:
        """[windows, length + 1], with at most `size` windows. A shorter last window comes alone."""
        for _, alike in groupby(self._windows(), key=len):
            while batch := list(islice(alike, size)):
                yield torch.tensor(batch)

    def _windows(self) -> Iterator[list[int]]:
        step = self.length + 1 - self.given
        for first in range(0, self.tokens, step):
            self._file.seek(first * _TOKEN.itemsize)
            count = self.given + min(step, self.tokens - first)
            window = np.frombuffer(self._file.read(count * _TOKEN.itemsize), _TOKEN).tolist()
            yield self._start + window[len(self._start) :]


@contextmanager
def tokenized(
    text: TextFile, architecture: Architecture, max_tokens: int | None, sequence_length: int | None = None
) -> Iterator[Windows]:
    """The windows that predict the first `max_tokens` tokens of the text, or all of it."""
    config, start = architecture.config.get_text_config(), start_tokens(architecture.tokenizer)
    length = window_length(config, start, sequence_length)
    with tempfile.TemporaryFile() as file:
        file.write(np.array(start, _TOKEN).tobytes())
        count = 0 if start else -1  # without start tokens, nothing predicts the text's first token
        for tokens in text_tokens(text, architecture.tokenizer):
            _require_known(start + tokens, config, text)
            file.write(np.array(tokens, _TOKEN).tobytes())
            count += len(tokens)
            if max_tokens and count >= max_tokens:
                count = max_tokens
                break
        if count < 1:
            raise UsageError(f"{text.label}: too short to predict a token. Pass a few thousand words or more.")
        yield Windows(file, start, length, count)


def calibration_windows(
    text: TextFile, architecture: Architecture, max_tokens: int | None, sequence_length: int | None = None
) -> torch.Tensor:
    """The model's inputs for calibrated rounding: int64 [windows, length], `max_tokens` at most, start tokens included.

    Where the tokens do not fill the last window, all windows are shortened alike, so that none needs padding.
    What the user should know is added to `text.notices`.
    """
    with tokenized(text, architecture, max_tokens, sequence_length) as windows:
        repeated = windows.given - 1  # the tokens that a window holds beyond its share of the text
        needed = ceil(windows.tokens / (windows.length - repeated))
        total = windows.tokens + needed * repeated
        count, length = even_shape(min(total, max_tokens or total), windows.length)
        share = max(1, length - repeated)
        even = replace(windows, length=share + repeated, tokens=count * share)
        inputs = next(even.batches(count))[:, :-1].contiguous()
    _warn_if_short(text, inputs.numel(), FEWEST_FOR_HESSIANS)
    return inputs


def warn_if_short_for_importance(text: TextFile, windows: Windows) -> None:
    _warn_if_short(text, windows.tokens, _FEWEST_FOR_IMPORTANCE)


def even_shape(tokens: int, longest: int) -> tuple[int, int]:
    """The count and the length of the fewest equal windows for that many tokens. Under one token a window is lost."""
    count = ceil(tokens / longest)
    return count, tokens // count


def window_length(config: Any, start: list[int], sequence_length: int | None) -> int:
    """--sequence-length, checked against a model's text config and its start tokens, or the default that fits it."""
    positions = getattr(config, "max_position_embeddings", None)
    limit = positions if isinstance(positions, int) and positions > 0 else None
    if sequence_length is None:
        return min(SEQUENCE_LENGTH, limit or SEQUENCE_LENGTH)
    if limit and sequence_length > limit:
        raise UsageError(
            f"--sequence-length {sequence_length}: the model reads at most {limit:,} tokens at once. Pass that or less."
        )
    if sequence_length <= len(start):
        raise UsageError(
            f"--sequence-length {sequence_length}: the model's {counted(len(start), 'start token')} would leave no "
            f"room for text. Pass more, such as {SEQUENCE_LENGTH}."
        )
    return sequence_length


def _require_known(tokens: list[int], config: Any, text: TextFile) -> None:
    if (highest := max(tokens, default=0)) >= getattr(config, "vocab_size", np.inf):
        raise CheckpointError(
            f"The tokenizer turns {text.label} into token {highest}, but the model knows only "
            f"{config.vocab_size:,} tokens. Put the model's own tokenizer files beside its weights."
        )


def _warn_if_short(text: TextFile, tokens: int, fewest: int) -> None:
    if tokens < fewest:
        text.add_notice(
            f"Calibrating on only {counted(tokens, 'token')} of {text.label}, which is too few: the result may be "
            f"worse than with no calibration. Use {fewest:,} or more, with a longer text or a higher --max-tokens."
        )
