"""A checkpoint as a running transformers model, with the weights that fp8q itself reads from it."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from fp8q._checkpoint.disk import unwritable
from fp8q._errors import CheckpointError, DeviceError, Error
from fp8q._formats.reading import Model
from fp8q._inference.architecture import Architecture
from fp8q._inference.placement import Placement
from fp8q._inference.state_dict import LazyTensor
from fp8q._inference.transformers_extra import first_line
from fp8q._text import listed


@dataclass
class LanguageModel:
    module: Any
    label: str
    device: torch.device

    def logits(self, tokens: torch.Tensor) -> torch.Tensor:
        """[windows, tokens, vocabulary] for [windows, tokens]."""
        with torch.no_grad(), _failing_clearly(self.label, "run"):
            logits = self.module(input_ids=tokens.to(self.device), use_cache=False).logits
        if not logits.amax(-1).isfinite().all():  # minus infinity is how some models rule a token out
            raise CheckpointError(
                f"{self.label}: its predictions hold NaN or Inf. Its weights are damaged: fetch or make them again."
            )
        return logits


@contextmanager
def running(
    model: Model, tensors: Mapping[str, LazyTensor], architecture: Architecture, placement: Placement
) -> Iterator[LanguageModel]:
    folder = model.checkpoint.folder
    with tempfile.TemporaryDirectory(prefix="fp8q-offload-") as offload_folder:
        with folder.fetching([shard.name for shard in model.checkpoint.shards]), _failing_clearly(folder.label, "load"):
            module, loader = architecture.model_class.from_pretrained(
                None,
                config=architecture.config,
                state_dict=dict(tensors),
                dtype=placement.dtype,
                device_map="sequential" if placement.budgets else {"": placement.device},
                max_memory=dict(placement.budgets) or None,
                offload_folder=offload_folder,
                experts_implementation="eager",  # one product for each expert, which calibration can watch
                use_kernels=False,  # they would come from the Hub
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        # transformers has filled these with random numbers.
        if unfit := sorted({*loader["missing_keys"], *(name for name, *_ in loader["mismatched_keys"])}):
            raise CheckpointError(
                f"{folder.label}: {type(module).__name__} needs {listed(unfit)}, missing here or of another shape. "
                "Check that the config and all the weights are of one model."
            )
        # Where not one layer fits the GPU's budget, the whole model runs on the CPU.
        on_device = any(weight.device == placement.device for weight in module.parameters())
        yield LanguageModel(module, folder.label, placement.device if on_device else torch.device("cpu"))


@contextmanager
def _failing_clearly(label: str, verb: str) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except torch.OutOfMemoryError:
        raise DeviceError(f"{label}: the GPU is out of memory. Pass a lower --max-memory, or --device cpu.") from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise unwritable(f"The folder for offloaded weights in {tempfile.gettempdir()}", error) from None
        raise CheckpointError(
            f"{label}: transformers cannot {verb} it ({first_line(error)}). Check that the config and all the weights "
            "are of one model, or upgrade transformers."
        ) from error
