"""How far one model's predictions lie from another's, summed over a text."""

from dataclasses import dataclass
from math import exp

import torch

_ROWS = 64  # positions at a time: a whole window's fp32 probabilities would be several copies of its logits
_MOST_NATS = 700.0  # exp() of more would overflow


@dataclass
class Predictor:
    loss: float = 0.0  # Σ −log p(the token that follows)

    def add(self, logits: torch.Tensor, following: torch.Tensor) -> torch.Tensor:
        """Add the loss of predicting `following` from `logits`, and return the log-probabilities."""
        log_p = logits.float().log_softmax(-1)
        self.loss -= log_p.gather(-1, following[:, None].to(log_p.device)).sum().item()
        return log_p


class Divergence:
    def __init__(self) -> None:
        self._source, self._quantized = Predictor(), Predictor()
        self._kl = 0.0
        self._agreed = self.tokens = 0

    def add(self, source_logits: torch.Tensor, logits: torch.Tensor, following: torch.Tensor) -> None:
        """Logits are [windows, tokens, vocabulary], and the tokens that they should predict [windows, tokens]."""
        slices = (tensor.flatten(0, 1).split(_ROWS) for tensor in (source_logits, logits, following))
        for source_rows, rows, tokens in zip(*slices, strict=True):
            log_p, log_q = self._source.add(source_rows, tokens), self._quantized.add(rows, tokens)
            p = log_p.exp()
            self._kl += torch.where(p > 0, p * (log_p - log_q), 0).sum().item()
            self._agreed += int((log_p.argmax(-1) == log_q.argmax(-1)).sum())
            self.tokens += len(tokens)

    @property
    def kl(self) -> float:
        """KL(source ‖ quantized), in nats a token. Rounding alone could take it below zero."""
        return max(0.0, self._kl / self.tokens)

    @property
    def top1_agreement(self) -> float:
        return self._agreed / self.tokens

    @property
    def perplexity(self) -> float:
        return exp(min(self._quantized.loss / self.tokens, _MOST_NATS))

    @property
    def source_perplexity(self) -> float:
        return exp(min(self._source.loss / self.tokens, _MOST_NATS))
