"""Plan every model type that transformers knows, and hold each plan against the model that would load it.

    python scripts/sweep_model_types.py [TYPE ...]           report what would load wrongly
    python scripts/sweep_model_types.py --learn [TYPE ...]   first rewrite their rows of fp8q/_formats/model_types.json

Models are built on the meta device, so this needs no weights and little memory.
"""

import argparse
import contextlib
import copy
import json
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
import transformers
from compressed_tensors.utils.match import match_name
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.models.auto import modeling_auto
from transformers.quantizers.quantizers_utils import should_convert_module

from fp8q import Error
from fp8q._checkpoint.checkpoint import Checkpoint
from fp8q._checkpoint.config import Config
from fp8q._checkpoint.folder import LocalFolder
from fp8q._checkpoint.header import Shard, Tensor
from fp8q._formats import model_types
from fp8q._formats.model_types import NUMBER, LoaderRules, split_at_number
from fp8q._formats.reading import read_model
from fp8q._planning.choices import parse_choices
from fp8q._planning.faults import find_faults
from fp8q._planning.model.experts import expert_layer, stack_layer
from fp8q._planning.model.names import layer_pattern
from fp8q._planning.model.selection import Selector
from fp8q._planning.plan import Plan
from fp8q._planning.quantization import plan_quantization
from fp8q._weights import module_name, scheme_name

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
FEW_EXPERTS = 8
# Some default configs leave these for a checkpoint to fill in.
BLANKS = {
    "head_dim": 128, "num_key_value_heads": 4, "n_routed_experts": FEW_EXPERTS, "n_shared_experts": 1,
    "num_experts_per_tok": 2, "vocab_size": 1024, "prediction_length": 8, "context_length": 8,
}  # fmt: skip
ONE_SIZE_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")
SCENARIOS = {
    "no flags": {},
    "fp8 dialect": {"scheme": "mxfp8", "format": "fp8"},
    "skip and rule": {"skip": ["*.0.*"], "rules": ["*.1.*=fp8-tensor"]},
}


@dataclass
class Built:
    """A model class: what it saves, and what it makes of those names when it loads them."""

    model_type: str
    name: str
    config: dict
    saved: dict[str, tuple[int, ...]]
    loaded_as: dict[str, list[str]]  # a saved matrix's names in memory; several if it is split
    conversions: dict[str, list[str]]  # what is done to it on the way
    owners: dict[str, str]  # the class that owns each parameter; "Linear" for a subclass too
    subclassed: set[str]  # linears that are not plain nn.Linear
    tied: dict[str, str]
    in_fp32: list[str]
    needs_weights: bool

    @cached_property
    def linears(self) -> list[str]:
        return [key for key, owner in self.owners.items() if owner == "Linear" and key.endswith(".weight")]


def classes_of(model_type: str) -> list[str]:
    tables = [table for name, table in vars(modeling_auto).items() if name.endswith("_MAPPING_NAMES")]
    found = [table.get(model_type, ()) for table in tables if table is not modeling_auto.CONFIG_MAPPING_NAMES]
    names = dict.fromkeys(name for entry in found for name in ([entry] if isinstance(entry, str) else entry))
    return [name for number, name in enumerate(names) if not (number and name.endswith(ONE_SIZE_HEADS))]


def adjusted(config: transformers.PreTrainedConfig, fill: bool) -> transformers.PreTrainedConfig:
    """With few experts, since hundreds show nothing more, and optionally with its blanks filled."""
    for key, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            adjusted(value, fill)
        elif key in EXPERT_COUNTS and type(value) is int:
            setattr(config, key, min(value, FEW_EXPERTS))
        elif fill and value is None and key in BLANKS:
            setattr(config, key, BLANKS[key])
    return config


def build(model_type: str, name: str, fill: bool) -> Built:
    config = adjusted(transformers.AutoConfig.for_model(model_type), fill)
    with torch.device("meta"):
        model = getattr(transformers, name)._from_config(copy.deepcopy(config))
    state, tied = model.state_dict(), dict(model.all_tied_weights_keys)
    saved = loading.revert_weight_conversion(model, {key: value for key, value in state.items() if key not in tied})
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_source = {source: converter for converter in converters for source in converter.source_patterns}
    loaded_as, conversions = {}, {}
    for key in sorted(saved, key=loading.dot_natural_key):
        target, source = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if target not in state and key in state:
            target, source = key, None
        loaded_as[key] = [target]
        if source:
            ends = by_source[source].target_patterns
            loaded_as[key] = [target.replace(ends[0], end) for end in ends]
            conversions[key] = [type(operation).__name__ for operation in by_source[source].operations]
    modules = dict(model.named_modules(remove_duplicate=False))
    linears = {path for path, module in modules.items() if isinstance(module, torch.nn.Linear)}
    parents = {key: key.rpartition(".")[0] for key in state}
    return Built(
        model_type=model_type,
        name=name,
        config=config.to_dict() | {"architectures": [name], "dtype": "bfloat16"},
        saved={key: tuple(value.shape) for key, value in saved.items()},
        loaded_as=loaded_as,
        conversions=conversions,
        owners={k: "Linear" if p in linears else type(modules.get(p)).__name__ for k, p in parents.items()},
        subclassed={path for path in linears if type(modules[path]) is not torch.nn.Linear},
        tied=tied,
        in_fp32=sorted(model._keep_in_fp32_modules or ()),
        needs_weights=model.can_generate() and needs_weights(model),
    )


def needs_weights(model: transformers.PreTrainedModel) -> bool:
    """Whether loading fails if the linears that fp8q quantizes have no `weight`, as packed ones do not."""
    selector = Selector(Config(model.config.to_dict()), LoaderRules(), towers=False)
    for path, module in model.named_modules():
        module._is_hf_initialized = False
        is_linear = isinstance(module, torch.nn.Linear)
        if is_linear and selector.keep(Tensor(f"{path}.weight", "BF16", tuple(module.weight.shape))) is None:
            del module.weight
    try:
        model.initialize_weights()
    except AttributeError:
        return True
    return False


def build_all(model_type: str) -> Iterator[Built]:
    """The bare model first, then each task's. One that needs another package, or a fuller config, is left out."""
    for name in classes_of(model_type):
        for fill in (False, True):
            with contextlib.suppress(Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield build(model_type, name, fill)
                break


def prefix_of(built: Built, bare: Built) -> str:
    """What a task's class puts before the bare model's names."""
    wanted = [*bare.owners][len(bare.owners) // 2]
    return next((key.removesuffix(wanted) for key in built.owners if key.partition(".")[2] == wanted), "")


def pattern(name: str) -> str:
    return layer_pattern(module_name(name), NUMBER)


def moves(built: Built) -> Iterator[tuple[str, str]]:
    """Each linear and each layer of experts: its name on disk, and in memory."""
    for key, targets in built.loaded_as.items():
        for target in targets if len(built.saved[key]) > 1 else ():
            if built.owners.get(target) == "Linear":
                yield module_name(key), module_name(target)
            elif (layer := target.rpartition(".")[0]).endswith(".experts"):
                yield expert_layer(key) or stack_layer(key), layer


def renaming(old: str, new: str, prefix: str) -> tuple[str, str]:
    """The most general row that turns one name into the other."""
    if old.startswith(prefix) and new.startswith(prefix):
        old, new = old.removeprefix(prefix), new.removeprefix(prefix)
    (old_stem, number, old_tail), (new_stem, new_number, new_tail) = split_at_number(old), split_at_number(new)
    if not number or number != new_number:
        return old, new
    if old_tail == new_tail:
        return old_stem + NUMBER, new_stem + NUMBER
    return old_stem + NUMBER + old_tail, new_stem + NUMBER + new_tail


def learn(classes: list[Built]) -> LoaderRules:
    renamed, lists = defaultdict(set), defaultdict(set)
    for built in classes:
        prefix = prefix_of(built, classes[0])
        for old, new in (renaming(old, new, prefix) for old, new in moves(built) if old != new):
            renamed[old].add(new)
        for kind, name in observations(built, classes[0], prefix):
            lists[kind].add(pattern(name.removeprefix(prefix)))
    lists["unseen"].discard("lm_head")
    return LoaderRules(
        renamed={old: sorted(new) for old, new in renamed.items()},
        **{kind: sorted(names) for kind, names in lists.items()},
        needs_weights=any(built.needs_weights for built in classes),
    )


def observations(built: Built, bare: Built, prefix: str) -> Iterator[tuple[str, str]]:
    """Pairs of a list in `LoaderRules` and a name that belongs in it."""
    selector = Selector(Config(built.config), LoaderRules(), towers=True)
    yield from (("unseen", key) for key in built.tied if key in built.linears)
    if prefix:  # the bare model has to load a task's checkpoint
        yield from (("unseen", key) for key in bare.linears if prefix + key not in built.owners and "pooler" in key)
    for key, (target, *_) in built.loaded_as.items():
        merged = expert_layer(key) and built.owners.get(target) != "Linear"
        if key in built.conversions and key.endswith(".weight"):
            yield "converted", key
        keep = selector.keep(Tensor(key, "BF16", built.saved[key]))
        if merged or target not in built.owners or (keep and not keep.linear):
            continue
        if key in built.conversions or target in built.tied.values() or built.owners.get(target) != "Linear":
            yield "fragile", key
        elif keep is None and (
            module_name(target) in built.subclassed or not should_convert_module(module_name(target), built.in_fp32)
        ):
            yield "not_fp8", key


def write_rows(rows: dict[str, LoaderRules]) -> None:
    table = json.loads(model_types.TABLE.read_bytes())
    table |= {name: {key: value for key, value in asdict(row).items() if value} for name, row in rows.items()}
    lines = (f"{json.dumps(name)}: {json.dumps(table[name], sort_keys=True)}" for name in sorted(table))
    model_types.TABLE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    model_types.table.cache_clear()


def as_checkpoint(tensors: list[Tensor], config: dict) -> Checkpoint:
    shards = [Shard("model.safetensors", tensors, 0)]
    return Checkpoint(LocalFolder(Path()), shards, {t.name: t for t in tensors}, Config(config), None, [], {}, [])


def make_plan(built: Built, options: dict) -> Plan:
    tensors = [Tensor(key, "BF16", shape, "model.safetensors") for key, shape in built.saved.items()]
    return plan_quantization(read_model(as_checkpoint(tensors, built.config)), parse_choices(options))


def loaders_scheme(declared: dict, module: str) -> str | None:
    """The scheme that transformers gives a linear of this name."""
    if "config_groups" not in declared:
        return "mxfp8" if should_convert_module(module, declared["modules_to_not_convert"]) else None
    if any(match_name(module, entry) for entry in declared["ignore"]):
        return None
    first, *rest = declared["config_groups"].values()
    group = next((group for group in rest if any(match_name(module, t) for t in group["targets"])), first)
    return {"channel": "fp8-row", "tensor": "fp8-tensor"}[group["weights"]["strategy"]]


def mismatches(built: Built, bare: Built, plan: Plan) -> Iterator[tuple[str, str]]:
    config = json.loads(plan.documents["config.json"])
    expects: Callable[[str], str | None] = partial(loaders_scheme, config["quantization_config"])
    stored = {}
    for step in plan.steps:
        key, scheme = step.source.name, scheme_name(step.target)
        stored |= dict.fromkeys(targets := built.loaded_as[key], scheme)
        if scheme and not expert_layer(key) and len(step.source.shape) == 2:
            if key in built.conversions or targets[0] in built.tied.values():
                yield "quantized, but converted or tied on load", key
            elif built.owners.get(targets[0], "Linear") != "Linear":
                yield "quantized, but not a linear", key
    prefix = prefix_of(built, bare)
    cases = [(key, stored.get(key)) for key in built.linears if key in stored or key in built.tied]
    cases += [(key, stored[prefix + key]) for key in bare.linears if prefix and prefix + key in stored]
    for key, scheme in cases:
        if (expected := expects(module_name(key))) != scheme:
            yield f"stored as {scheme or 'dense'}, but loaded as {expected or 'dense'}", key
    tensors = [tensor for shard in plan.shards for tensor in shard.tensors]
    yield from (("inspect objects", fault) for fault in find_faults(read_model(as_checkpoint(tensors, config))))
    if "ignore" in (declared := config["quantization_config"]) and len(declared["config_groups"]) == 1:
        declared["ignore"] = [module_name(key) for key in built.linears if not stored.get(key)]
        faults = find_faults(read_model(as_checkpoint(tensors, config)))
        yield from (("inspect objects to names in memory", fault) for fault in faults)


def check(classes: list[Built]) -> Iterator[str]:
    """One line for each kind of trouble. A refusal or a warning is no trouble: the user has been told."""
    for built in classes:
        for scenario, options in SCENARIOS.items():
            try:
                plan = make_plan(built, options)
            except Error:
                continue
            if "transformers" not in plan.engines or any(text.startswith("Warning: --rule") for text in plan.notices):
                continue
            examples = dict(mismatches(built, classes[0], plan))
            yield from (f"{built.name}, {scenario}: {kind}: {example}" for kind, example in examples.items())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=list(modeling_auto.CONFIG_MAPPING_NAMES))
    parser.add_argument("--learn", action="store_true")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    built = {name: classes for name in arguments.types if (classes := list(build_all(name)))}
    if arguments.learn:
        unbuilt = (name for name in arguments.types if name not in model_types.table() and classes_of(name))
        rows = dict.fromkeys(unbuilt, LoaderRules(unbuilt=True))
        write_rows(rows | {name: learn(classes) for name, classes in built.items()})
    troubles = [line for classes in built.values() for line in check(classes)]
    print(*troubles, f"{len(built)} of {len(arguments.types)} types built; {len(troubles)} troubles", sep="\n")
    return bool(troubles)


if __name__ == "__main__":
    sys.exit(main())
