"""Which of a plan's weights calibration can round, and where they are in the running model."""

from collections import defaultdict
from collections.abc import Iterable
from math import prod

from fp8q._inference.skeleton import find_layers, find_text_model
from fp8q._inference.streaming import StreamedModel
from fp8q._kernels.config import KernelConfig
from fp8q._planning.plan import Round, Step
from fp8q._weights import Quantized


class Candidates:
    """The weights that GPTQ can round: those with a `Round` step, in any scheme that is not stored transposed.

    A fused set is taken whole, if the model uses any of its members and has those in one layer.
    """

    def __init__(self, steps: list[Step], model: StreamedModel) -> None:
        self._model = model
        self.targets: dict[str, Quantized] = {}
        self.configs: dict[str, KernelConfig] = {}
        self.layer_of: dict[str, str] = {}  # by weight
        self.layers: dict[str, list[Quantized]] = defaultdict(list)
        self._sets: dict[str, tuple[str, ...]] = {}
        layer_of_parameter = {name: layer for layer, names in find_layers(model.module).items() for name in names}
        for members in _fused_sets(steps):
            places = [model.places[target.name] for target, _ in members if target.name in model.places]
            layers = {layer_of_parameter[place.parameters[0]] for place in places}
            if len(layers) != 1:
                continue
            [layer] = layers
            names = tuple(target.name for target, _ in members)
            self._sets |= dict.fromkeys(names, names)
            for target, config in members:
                self.targets[target.name], self.layer_of[target.name] = target, layer
                self.configs[target.name] = config._replace(search_range=target.encoding.scheme.feedback_search_range)
                self.layers[layer].append(target)
        self.modules = {model.places[name].module for name in self.targets if name in model.places}
        head = find_text_model(model.module).get_output_embeddings()
        self.head = next((name for name, module in model.module.named_modules() if module is head), None)

    @property
    def weights(self) -> int:
        """The total number of values in the target weights."""
        return sum(prod(target.shape) for target in self.targets.values())

    @property
    def stops(self) -> set[str]:
        """The modules before which a run must pause: the layers, the linears in them, and the head."""
        return {*self.layers, *self.modules, *filter(None, [self.head])}

    def fused_set(self, name: str) -> tuple[str, ...]:
        return self._sets[name]

    def is_expert(self, name: str) -> bool:
        """Whether the model holds this weight in a stack of experts."""
        place = self._model.places.get(name)
        return len(self.targets[name].shape) == 3 or (place is not None and place.expert is not None)

    def matrix_modules(self, layer: str) -> list[str]:
        """The modules of a layer that have a weight matrix, quantized or not."""
        modules = self._model.module.get_submodule(layer).named_modules(prefix=layer)
        return [name for name, module in modules if any(p.ndim > 1 for p in module.parameters(recurse=False))]


def _fused_sets(steps: list[Step]) -> Iterable[list[tuple[Quantized, KernelConfig]]]:
    sets = defaultdict(list)
    for step in steps:
        target, method = step.target, step.method
        if isinstance(target, Quantized) and isinstance(method, Round) and not target.encoding.scheme.transposed:
            sets[step.fused_set].append((target, method.config))
    return sets.values()
