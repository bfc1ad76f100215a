"""A text as windows of tokens. The tokens wait in a temporary file, so a longer text needs no more memory."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby, islice
from typing import IO

import numpy as np
import torch

from fp8q._errors import CheckpointError, UsageError
from fp8q._inference.architecture import Architecture
from fp8q._inference.text_file import TextFile

CONTEXT = 512  # the most tokens that a prediction sees
_TOKEN = np.dtype(np.int32)


@dataclass
class Windows:
    """Each window is a leading token and those to be predicted after it. Every token is predicted once."""

    _file: IO[bytes]
    _context: int
    _start: int | None  # the token that the model expects first, if any; else windows overlap by one token
    tokens: int  # how many are predicted

    def batches(self, size: int) -> Iterator[torch.Tensor]:
        """[windows, tokens], with at most `size` windows."""
        for _, alike in groupby(self._windows(), key=len):
            while batch := list(islice(alike, size)):
                yield torch.tensor(batch)

    def _windows(self) -> Iterator[list[int]]:
        for first in range(0, self.tokens, self._context):
            self._file.seek(first * _TOKEN.itemsize)
            count = min(self._context, self.tokens - first) + 1
            window = np.frombuffer(self._file.read(count * _TOKEN.itemsize), _TOKEN).tolist()
            yield window if self._start is None else [self._start, *window[1:]]


@contextmanager
def tokenized(text: TextFile, architecture: Architecture, max_tokens: int | None) -> Iterator[Windows]:
    tokenizer, config = architecture.tokenizer, architecture.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    context = min(CONTEXT, positions) if isinstance(positions, int) and positions > 0 else CONTEXT
    lead = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id]
    with tempfile.TemporaryFile() as file:
        file.write(np.array(lead, _TOKEN).tobytes())
        count = len(lead) - 1
        for piece in text.pieces():
            tokens = np.array(tokenizer.encode(piece, add_special_tokens=False), _TOKEN)
            if (highest := tokens.max(initial=0)) >= getattr(config, "vocab_size", np.inf):
                raise CheckpointError(
                    f"The tokenizer turns {text.label} into token {highest}, but the model knows only "
                    f"{config.vocab_size:,} tokens. Put the model's own tokenizer files beside its weights."
                )
            file.write(tokens.tobytes())
            count += len(tokens)
            if max_tokens and count >= max_tokens:
                count = max_tokens
                break
        if count < 1:
            raise UsageError(f"{text.label}: too short to predict a token. Pass a few thousand words or more.")
        yield Windows(file, context, lead[0] if lead else None, count)
