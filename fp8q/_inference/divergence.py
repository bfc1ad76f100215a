"""How far one model's predictions lie from another's, summed over a text."""

from dataclasses import dataclass
from math import exp, sqrt

import torch

_ROWS = 64  # positions at a time: a whole window's fp32 probabilities would be several copies of its logits
_MOST_NATS = 700.0  # exp() of more would overflow


@dataclass
class _Loss:
    total: float = 0.0  # Σ −log p(the token that follows)

    def add(self, logits: torch.Tensor, following: torch.Tensor) -> torch.Tensor:
        """Add the loss of predicting `following` from `logits`, and return the log-probabilities."""
        log_p = logits.float().log_softmax(-1)
        self.total -= log_p.gather(-1, following[:, None].to(log_p.device)).sum().item()
        return log_p


class Divergence:
    def __init__(self) -> None:
        self._source, self._quantized = _Loss(), _Loss()
        self._kl = 0.0
        self._agreed = self.tokens = self._windows = 0
        # For the standard error: Σ kl², Σ kl·tokens and Σ tokens², over the windows.
        self._kl_squares = self._kl_tokens = self._token_squares = 0.0

    def add(self, source_logits: torch.Tensor, logits: torch.Tensor, following: torch.Tensor) -> None:
        """Logits are [windows, tokens, vocabulary], and the tokens that they should predict [windows, tokens]."""
        for window in zip(source_logits, logits, following, strict=True):
            kl, tokens = self._add_window(*window), following.shape[1]
            self._kl += kl
            self._windows += 1
            self._kl_squares += kl * kl
            self._kl_tokens += kl * tokens
            self._token_squares += tokens * tokens

    def _add_window(self, source_logits: torch.Tensor, logits: torch.Tensor, following: torch.Tensor) -> float:
        """Returns the sum of its tokens' KL."""
        kl = 0.0
        slices = (tensor.split(_ROWS) for tensor in (source_logits, logits, following))
        for source_rows, rows, tokens in zip(*slices, strict=True):
            log_p, log_q = self._source.add(source_rows, tokens), self._quantized.add(rows, tokens)
            p = log_p.exp()
            kl += torch.where(p > 0, p * (log_p - log_q), 0).sum().item()
            self._agreed += int((log_p.argmax(-1) == log_q.argmax(-1)).sum())
            self.tokens += len(tokens)
        return kl

    @property
    def kl(self) -> float:
        """KL(source ‖ quantized), in nats a token. Rounding alone could take it below zero."""
        return max(0.0, self._kl / self.tokens)

    @property
    def kl_standard_error(self) -> float | None:
        """From the spread between windows, since the tokens of one are not independent. None with a single window."""
        if self._windows < 2:
            return None
        mean = self._kl / self.tokens
        squares = self._kl_squares - 2 * mean * self._kl_tokens + mean * mean * self._token_squares
        return sqrt(max(0.0, squares) * self._windows / (self._windows - 1)) / self.tokens

    @property
    def top1_agreement(self) -> float:
        return self._agreed / self.tokens

    @property
    def perplexity(self) -> float:
        return exp(min(self._quantized.total / self.tokens, _MOST_NATS))

    @property
    def source_perplexity(self) -> float:
        return exp(min(self._source.total / self.tokens, _MOST_NATS))
