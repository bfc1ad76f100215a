"""A checkpoint run as a transformers model, with one layer in memory at a time.

The model is built on the meta device, and its own `forward` is called once for each batch, each in a greenlet. Every
batch waits before each layer. When all have arrived, the last layer is freed, this one is loaded, and the next is read
in the background. Masks, rotary embeddings, shared keys and values and any other input of a layer stay in the waiting
forward passes, so nothing is traced, captured or replayed, and no model family is named.

A caller can have the batches wait before any other module too, look at their inputs, and replace weights:

    with StreamedModel(model, architecture, device, torch.bfloat16, budget) as streamed, closing(
        streamed.run(batches, pause_at={streamed.places[name].module for name in names}, with_source=True)
    ) as events:
        for event in events:
            if isinstance(event, Pause):
                inputs = [call.inputs[0] for call in event.calls]  # these met the weights replaced so far
                exact = [call.inputs[0] for call in event.source_calls]  # these met the source's weights
                streamed.replace({name: rounded(streamed.weight(name), inputs, exact) for name in event.weights})

Weights go by their names, shapes and orientation on disk. `places` says which parameter each lies in, and where.

- During a pause the whole layer is loaded, so any of its weights can be read or replaced, and its modules called.
- Replaced values last until the batches leave the layer. A module that the model calls twice pauses twice.
- Every batch's activations are in memory at once, and a pause within a layer holds that layer's temporaries too.
- Where a layer exceeds the budget, its stacked experts are loaded in parts. Their module then pauses once for each
  part, with the same calls, and `Pause.experts` is the range that is loaded.
"""

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from fp8q._errors import CheckpointError
from fp8q._executor.smoothing import Smoothing
from fp8q._folds import Fold
from fp8q._formats.reading import Model
from fp8q._inference.architecture import Architecture
from fp8q._inference.loader import Loader
from fp8q._inference.lockstep import Call, ModuleState, Pass, current_pass
from fp8q._inference.memory_plan import plan_memory
from fp8q._inference.residency import Matrices, Residency
from fp8q._inference.skeleton import bind, build_skeleton, find_text_model
from fp8q._inference.transformers_extra import failing_clearly
from fp8q._inference.weight_map import WeightMap
from fp8q._inference.weight_reader import WeightReader
from fp8q._text import listed


@dataclass(frozen=True)
class Pause:
    """The batches are paused before a module. The lists are emptied when the run goes on, to free the activations."""

    name: str
    module: torch.nn.Module
    calls: list[Call]  # of the batches that run on replaced weights
    source_calls: list[Call]  # of those that run on the source's weights; empty unless `with_source`
    weights: list[str]  # the module's own weights, biases included, as far as they are loaded
    experts: range | None  # the loaded part of a module of experts; None if the module is loaded whole


@dataclass(frozen=True)
class Finished:
    """A batch has come out of the model. The next one goes through the head only when the run goes on."""

    batch: int
    replaced: bool  # False for the second pass that `with_source` adds
    logits: torch.Tensor  # [windows, tokens, vocabulary]


class _Turn(NamedTuple):
    """A sort key for the modules at which passes wait. Those that a batch may skip come first."""

    is_always_called: bool
    position: int  # in the model
    module: str


class StreamedModel:
    """A model to enter and run. The constructor reads no tensor's data, so a dry run can ask for `plan.bytes`.

    budget: the bytes of parameters that may be loaded at once. Replaced values take as much again.
    source: the unquantized model. Weights that a format has padded are cut to its shapes.
    experts_implementation: "eager", or transformers' "grouped_mm", which is faster on a GPU. Parts are always eager.
    """

    def __init__(
        self,
        model: Model,
        architecture: Architecture,
        device: torch.device,
        dtype: torch.dtype,
        budget: int | None = None,
        *,
        source: Model | None = None,
        experts_implementation: str = "eager",
    ) -> None:
        self.label, self.device, self.dtype = model.checkpoint.folder.label, device, dtype
        self._checkpoint, reader = model.checkpoint, WeightReader(model, source)
        with failing_clearly(self.label, "load"):
            self.module = build_skeleton(architecture, dtype)
            weight_map = WeightMap(self.module, reader.weights.values())
        if weight_map.unfit:
            raise CheckpointError(
                f"{self.label}: {type(self.module).__name__} needs {listed(weight_map.unfit)}, missing here or of "
                "another shape. Check that the config and all the weights are of one model."
            )
        self.places = weight_map.places  # by weight; those that the model has no use for are absent
        self.interceptor: AbstractContextManager[object] = nullcontext()  # around the passes on replaced weights
        self._map, self._reader = weight_map, reader
        self._loader = Loader(self.module, weight_map, reader, device)
        self._experts_implementation = experts_implementation
        self.limit(budget)
        self._weights_of: dict[str, list[str]] = {}
        for name, place in self.places.items():
            self._weights_of.setdefault(place.module, []).append(name)
        self._state, self._exits = ModuleState(self.module), ExitStack()

    def limit(self, budget: int | None) -> None:
        """Change the budget, before the model is entered. With a budget of 1, `plan.bytes` is the least possible."""
        self.plan = plan_memory(self.module, self._loader.is_divisible, budget)

    def __enter__(self) -> "StreamedModel":
        with failing_clearly(self.label, "load"):
            can_choose = not self.plan.stacks and self.module._can_set_experts_implementation()
            if self._experts_implementation != "eager" and can_choose:
                self.module.set_experts_implementation(self._experts_implementation)
            for name, buffer in list(self.module.named_buffers(remove_duplicate=False)):
                if name not in self._loader.meta_tensors:
                    bind(self.module, name, buffer.to(self.device))
            self._residency = Residency(self.module, self._map, self._loader, self.plan, self.device)
        self._exits.enter_context(self._checkpoint.folder.fetching([shard.name for shard in self._checkpoint.shards]))
        self._exits.callback(self._residency.close)
        return self

    def __exit__(self, *error: Any) -> None:
        self._exits.__exit__(*error)

    def run(
        self,
        batches: Sequence[torch.Tensor],
        pause_at: Collection[str] = (),
        with_source: bool = False,
        replaced_at: Callable[[int, str], bool] | None = None,
    ) -> Generator[Pause | Finished, None, None]:
        """Run batches of tokens, each [windows, tokens]. Close the generator to stop early.

        It yields a Pause before each module named in `pause_at`, and then a Finished for each batch.
        `with_source` runs every batch a second time, on the source's weights.
        `replaced_at` is asked at each wait whether a batch goes on from that module with the replaced weights.
        """
        passes = [
            Pass(partial(self._forward, tokens), batch, replaced, self.device)
            for replaced in ([True, False] if with_source else [True])
            for batch, tokens in enumerate(batches)
        ]
        with ExitStack() as cleanup:
            cleanup.callback(self._residency.free)
            turns = self._add_hooks({*self.plan.layers, *self.plan.stacks, *pause_at}, cleanup)
            for one in passes:
                cleanup.callback(one.abandon)
            yield from self._advance(passes)
            while waiting := [(one.layers_entered, turns[one.waiting.module]) for one in passes if one.waiting]:
                _, turn = min(waiting)  # the passes that are furthest behind go first
                name = turn.module
                for one in passes:
                    if replaced_at and one.waiting and one.waiting.module == name:
                        one.replaced = replaced_at(one.batch, name)
                yield from self._serve(name, passes, name in pause_at)

    def weight(self, name: str) -> torch.Tensor:
        """A weight's source values, in the model's dtype. It is usually a view of the parameter: do not write to it.

        For a stack on disk whose module is loaded in parts, it has the loaded experts only.
        """
        if name not in self.places:
            [(_, unused)] = self._reader.read({name: None})
            return unused.to(self.device, self.dtype)
        return self._residency.weight(name, replaced=False)

    def replace(self, values: dict[str, torch.Tensor]) -> None:
        """Have the batches go on with these values, shaped as `weight` gives them, in place of the source's.

        Weights that share a parameter and have no `Place.slice` must be given in one call.
        """
        self._residency.replace(values)

    def parameter(self, name: str, replaced: bool = True) -> torch.Tensor:
        """A parameter as the model holds it. For a stack that is loaded in parts, it has the loaded experts only."""
        return self._residency.value(name, replaced)

    def find(self, view: torch.Tensor) -> Matrices | None:
        """Which loaded parameter a tensor is a view of."""
        return self._residency.find(view)

    @contextmanager
    def smoothed(self, folds: Sequence[Fold]) -> Iterator[None]:
        """Within this, the source's weights are read with these folds applied. Those that are loaded do not change."""
        self._reader.smoothing = Smoothing(folds)
        try:
            yield
        finally:
            self._reader.smoothing = Smoothing()

    @contextmanager
    def resident(self) -> Iterator[Any]:
        """The model for ordinary use, such as `generate`. Whatever it calls is loaded, and stays until the end."""

        def load(names: list[str], module: torch.nn.Module, args: object) -> None:
            for name in names:
                self._residency.value(name)

        stacks = {module: stacks.parameters for module, stacks in self.plan.stacks.items()}
        with ExitStack() as cleanup, torch.no_grad(), failing_clearly(self.label, "run"):
            cleanup.callback(self._residency.free)
            for path, names in (*self.plan.layers.items(), *stacks.items()):
                cleanup.enter_context(self.module.get_submodule(path).register_forward_pre_hook(partial(load, names)))
            yield find_text_model(self.module)

    def _forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return find_text_model(self.module)(input_ids=tokens.to(self.device), use_cache=False).logits

    def _add_hooks(self, names: set[str], cleanup: ExitStack) -> dict[str, _Turn]:
        """Have passes wait before these modules. Returns each one's turn, for when passes wait at different ones."""
        turns = {}
        for index, (name, module) in enumerate(self.module.named_modules()):
            if name in names:
                cleanup.enter_context(module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                if name in self.plan.layers:
                    cleanup.enter_context(module.register_forward_hook(self._leave_layer))
                # Batches part ways where each calls its own choice from a list of experts, so those go first.
                in_expert_list = sum(segment.isdigit() for segment in name.split(".")[1:]) > 1
                turns[name] = _Turn(is_always_called=not in_expert_list, position=index, module=name)
        return turns

    def _enter(self, name: str, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (running := current_pass()) is not None:
            running.wait_before(name, args, kwargs)
            if name in self.plan.layers:
                running.layers.append(name)
                running.layers_entered += 1

    def _leave_layer(self, module: torch.nn.Module, args: object, output: object) -> None:
        if (running := current_pass()) is not None:
            running.layers.pop()

    def _serve(self, name: str, passes: list[Pass], pause: bool) -> Iterator[Pause | Finished]:
        """Take the passes that wait before this module to their next wait."""
        group = [one for one in passes if one.waiting and one.waiting.module == name]
        if name in self.plan.layers:
            with failing_clearly(self.label, "load"):
                self._residency.load_layer(name, keep={layer for one in passes for layer in one.layers})
        calls, source_calls = (_calls(group, replaced) if pause else [] for replaced in (True, False))
        parts: Sequence[range | None] = self.plan.stacks[name].parts if name in self.plan.stacks else [None]
        for experts in parts:
            if experts:
                with failing_clearly(self.label, "load"):
                    self._residency.load_experts(name, experts)
            if pause:
                self._residency.select(replaced=True)
                module, weights = self.module.get_submodule(name), self._loaded_weights(name, experts)
                yield Pause(name, module, calls, source_calls, weights, experts)
            if experts == parts[-1]:
                calls.clear()
                source_calls.clear()
            yield from self._advance(group)
            group = [one for one in group if one.expert is not None]
        if name in self.plan.stacks:
            self._residency.free(self.plan.stacks[name].parameters)

    def _advance(self, passes: list[Pass]) -> Iterator[Finished]:
        for one in passes:
            self._residency.select(one.replaced)
            self._state.restore(one)
            with failing_clearly(self.label, "run"), self.interceptor if one.replaced else nullcontext():
                logits = one.advance()
            if one is passes[0]:  # the others run the same code
                self._state.scan()
            self._state.save(one)
            if one.dead:
                yield Finished(one.batch, one.replaced, logits)
            del logits

    def _loaded_weights(self, module: str, experts: range | None) -> list[str]:
        """The names of a module's weights in this range of experts. Weights that are not stacked go with the first."""
        names = self._weights_of.get(module, [])
        if experts is None:
            return names
        divided, loaded = self.plan.stacks[module].parameters, []
        for name in names:
            place = self.places[name]
            if place.parameters[0] not in divided:
                in_part = experts.start == 0
            else:
                in_part = place.expert is None or place.expert in experts
            if in_part:
                loaded.append(name)
        return loaded


def _calls(passes: list[Pass], replaced: bool) -> list[Call]:
    return [one.waiting.call for one in passes if one.waiting and one.replaced == replaced]
