"""What an engine should compute, from transformers in fp32, and how far its answer is from that."""

from pathlib import Path

import numpy as np
import torch
import transformers

import fp8q
from fp8q._checkpoint.checkpoint import open_folder, read_checkpoint
from fp8q._formats.reading import read_model
from fp8q._inference.architecture import find_architecture
from fp8q._inference.placement import find_device
from fp8q._inference.served import Serving
from fp8q._inference.streaming import StreamedModel
from scripts.serve_check.engines import DEVICE, model_class, run_model, select

# SGLang returns each log-probability as a Python object, which is too slow for a whole vocabulary.
MAX_CANDIDATES = 1024

_IN_FP32 = {"dtype": torch.float32, "experts_implementation": "eager"}


class Reference:
    """A source model's prompts [P, T], the likeliest tokens [P, C] in each, and their logprobs [P, T - 1, C]."""

    def __init__(self, source: Path, prompts: torch.Tensor) -> None:
        self.source = source
        self.prompts = prompts.numpy()
        self._model_class = model_class(source)
        model = self._model_class.from_pretrained(source, **_IN_FP32).to(DEVICE)
        self.candidates = np.stack([_likeliest_tokens(model, prompt) for prompt in prompts])
        self.logprobs = run_model(model, self.prompts, self.candidates)

    def decoded_logprobs(self, checkpoint: Path) -> np.ndarray:
        """The same for the weights that a quantized checkpoint holds, as fp8q reads them."""
        config = transformers.AutoConfig.from_pretrained(self.source)
        weights = fp8q.load(checkpoint, dtype=torch.float32)
        model = self._model_class.from_pretrained(None, config=config, state_dict=weights, **_IN_FP32)
        return run_model(model, self.prompts, self.candidates)

    def served_logprobs(self, checkpoint: Path) -> np.ndarray:
        """The same as `fp8q eval` runs the checkpoint, with activations and the KV cache rounded as its config asks."""
        source, model = (read_model(read_checkpoint(open_folder(folder))) for folder in (self.source, checkpoint))
        streamed = StreamedModel(model, find_architecture(source.checkpoint), find_device("auto"), torch.float32)
        Serving(model).attach(streamed)
        with streamed:
            finished = streamed.run(torch.from_numpy(self.prompts).split(1))
            answers = {each.batch: select(each.logits[0, :-1], self.candidates[each.batch]) for each in finished}
        return np.stack([answers[prompt] for prompt in sorted(answers)])


@torch.no_grad()
def _likeliest_tokens(model: torch.nn.Module, prompt: torch.Tensor) -> np.ndarray:
    totals = model(prompt[None].to(DEVICE)).logits[0].softmax(-1).sum(0)
    return totals.topk(min(MAX_CANDIDATES, len(totals))).indices.cpu().numpy()


def sqnr_db(expected: np.ndarray, actual: np.ndarray) -> float:
    """The SQNR of the median position's logits, centred because softmax ignores an offset. NaN if any value is NaN.

    The median ignores the few positions at which rounding makes a router choose another expert.
    """
    signal = expected.var(-1)
    noise = (expected - actual).var(-1)
    return float(-10 * np.log10(np.median(noise / signal) + 1e-12))


def kl_divergence(expected: np.ndarray, actual: np.ndarray) -> float:
    """The mean KL(expected ‖ actual) in nats, with all tokens other than the candidates counted as one."""
    p, q = _with_remainder(expected), _with_remainder(actual)
    return float((p * np.log(p / q)).sum(-1).mean())


def _with_remainder(logprobs: np.ndarray) -> np.ndarray:
    probabilities = np.exp(logprobs.astype(np.float64))
    remainder = np.maximum(1 - probabilities.sum(-1, keepdims=True), 1e-6)
    return np.concatenate([probabilities, remainder], axis=-1)
