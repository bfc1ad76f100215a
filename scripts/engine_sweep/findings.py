"""From a model's linears and its loader's source to its row in an engine's table."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

from fp8q._planning.engines.tables import FusedSet, ModelRules, unwrapped
from fp8q._planning.model.families import FUSED_SETS
from fp8q._planning.model.names import layer_pattern
from fp8q._planning.model.selection import is_table_or_router
from scripts.engine_sweep.constructors import NUMBER, UNKNOWN, Linear, Model
from scripts.engine_sweep.wheel import (
    Definition,
    Module,
    constant_items,
    dotted_name,
    is_class,
    lineage,
    member,
    strings_in,
)

LOADER_CODE = re.compile(r"\.(models|model_loader)\b")
DRAFT_LAYER = re.compile(r"model(\.layers\.#)?\.\w+")
PARAMETER = re.compile(r"\.(weight|bias)$")
ATTENTIONS = ("Attention", "RadixAttention")
CACHE_SCALE_RENAMERS = {
    "vllm": {"maybe_remap_kv_scale_name", "AutoWeightsLoader"},
    "sglang": {"maybe_remap_kv_scale_name"},
}
MODULE_NAME = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*")


def learn(model: Model) -> ModelRules:
    linears = {path: built for path, built in model.linears.items() if not is_table_or_router(path)}
    loaders = [function for cls in model.classes for function in loader_functions(cls)]
    replacements = [pair for function in loaders for pair in replaced(function.node)]
    replacements += [pair for cls in model.classes for pair in mapped(cls)]
    sets = fused_sets(model, linears)
    return ModelRules(
        sets=sets,
        dense=collapsed([path for path, built in linears.items() if is_dense(path, built)], linears),
        unnamed=sorted({unwrapped(path) for path, built in linears.items() if is_unnamed(path, built)}),
        renamed=dict(renamed_on_load(replacements, model, sets)) | dict(renamed_in_config(linears)),
        traits=sorted(traits(model, loaders, replacements)),
    )


def model_files(model: Model) -> list[Module]:
    """The engine's model files that define the model's classes and their bases."""
    modules = dict.fromkeys(base.module for cls in model.classes for base in lineage(cls) if is_class(base))
    return [module for module in modules if ".models" in module.name]


def asked_as(built: list[Linear]) -> list[str]:
    """The names under which the engine asks the config about a linear."""
    return sorted({layer_pattern(name, NUMBER) for each in built if each.quantizable for name in each.prefixes})


def is_dense(path: str, built: list[Linear]) -> bool:
    """A head is quantized only if the config targets its name, so one that is built without its name stays dense."""
    if all(each.is_head for each in built):
        return not any(name.endswith((path.rpartition(".")[2], UNKNOWN)) for name in asked_as(built))
    return not any(each.quantizable for each in built)


def is_unnamed(path: str, built: list[Linear]) -> bool:
    """Whether the engine asks about a linear under a name that no config could single out."""
    names = asked_as(built)
    if not names or any(each.is_head for each in built) or any(UNKNOWN in name for name in names):
        return False
    return not any(NUMBER in name if NUMBER in path else name for name in names)


def collapsed(dense: list[str], linears: Iterable[str]) -> list[str]:
    """The paths, with one name for a whole tower in which every linear is dense."""
    others = {unwrapped(path).partition(".")[0] for path in linears if path not in dense}
    found = set()
    for path in map(unwrapped, dense):
        first, _, rest = path.partition(".")
        found.add(path if first in others or rest.startswith(NUMBER) else first)
    return sorted(found - {""})


def fused_sets(model: Model, linears: dict[str, list[Linear]]) -> list[FusedSet]:
    """The sets that the model's files declare and that it builds, without those that fp8q assumes of every model."""
    parents = defaultdict(set)
    for path in linears:
        *_, parent, leaf = f".{path}".split(".")
        parents[leaf].add(parent)
    declared = {each for module in model_files(model) for each in declared_sets(module)}
    built = [(name, members) for name, members in sorted(declared) if name in parents]
    sets = []
    for name, members in built:
        if set(members) <= set(FUSED_SETS.get(name, ())):
            continue
        # `g_proj` may be joined in one kind of attention and stand alone in another.
        rivals = {*members, *(other for other, others in built if other != name and set(others) & set(members))}
        elsewhere = {parent for rival in rivals - {name} for parent in parents.get(rival, ())} - parents[name]
        sets.append(FusedSet(name, list(members), sorted(parents[name]) if elsewhere else []))
    return sets


@cache
def declared_sets(module: Module) -> set[tuple[str, tuple[str, ...]]]:
    """Each fused name with its members, from the three kinds of table that the engines' model files use."""
    found = set()
    for node in ast.walk(module.tree):
        members = defaultdict(set)
        for fused, member_name in joined_pairs(node):
            members[last_name(fused)].add(last_name(member_name))
        for name, names in members.items():
            linears = sorted(each for each in names if each.isidentifier() and not each.startswith("_"))
            found |= {(name, tuple(linears))} if len(linears) > 1 else set()
    return found


def joined_pairs(node: ast.AST) -> Iterator[tuple[str, str]]:
    """From `packed_modules_mapping`, `{member: (fused, shard)}` or `[(fused, member, shard)]`."""
    match node:
        case ast.Assign([ast.Subscript(table, ast.Constant(str(fused)))], value) if is_packed(table):
            yield from ((fused, name) for name in strings_in(value))
        case ast.Assign([target], value) | ast.AnnAssign(target, _, value) if is_packed(target):
            for fused, names in constant_items(value):
                yield from ((fused, name) for name in strings_in(names))
        case ast.Dict():
            for name, entry in constant_items(node):
                match entry:
                    case ast.Tuple([ast.Constant(str(fused)), _]):
                        yield fused, name
        case ast.List(items) | ast.Tuple(items):
            for item in items:
                match item:
                    case ast.Tuple([ast.Constant(str(fused)), ast.Constant(str(name)), _]):
                        yield fused, name


def is_packed(target: ast.AST) -> bool:
    return "packed" in dotted_name(target).lower()


def last_name(text: str) -> str:
    return PARAMETER.sub("", text.strip(".")).rpartition(".")[2]


@cache
def loader_functions(cls: Definition) -> list[Definition]:
    """A class's `load_weights`, with the methods and the models' functions that it calls."""
    bases = lineage(cls)
    first = member(bases, "load_weights")
    found = [Definition(first[0].module, first[1])] if first else []
    for function in found:
        for name in calls_in(function.node):
            for callee in called(name, function, bases):
                is_loader_code = isinstance(callee.node, ast.FunctionDef) and LOADER_CODE.search(callee.module.name)
                if is_loader_code and callee not in found:
                    found.append(callee)
    return found


@cache
def calls_in(function: ast.AST) -> list[str]:
    return [dotted_name(node.func) for node in ast.walk(function) if isinstance(node, ast.Call)]


def called(name: str, caller: Definition, bases: tuple[Definition | str, ...]) -> Iterator[Definition]:
    receiver, dot, method = name.rpartition(".")
    if dot and not receiver:  # super()
        owners = [number for number, base in enumerate(bases) if is_class(base) and caller.node in base.node.body]
        bases = bases[owners[0] + 1 :] if owners else ()
    if dot and receiver in ("", "self", "cls"):
        if found := member(bases, method):
            yield Definition(found[0].module, found[1])
    elif isinstance(function := caller.module.lookup(name), Definition):
        yield function


@cache
def replaced(function: ast.AST) -> list[tuple[str, str]]:
    """The arguments of each `name.replace("old", "new")`."""
    found = []
    for node in ast.walk(function):
        match node:
            case ast.Call(ast.Attribute(_, "replace"), [ast.Constant(str(old)), ast.Constant(str(new)), *_]):
                found.append((old, new))
    return found


def mapped(cls: Definition) -> Iterator[tuple[str, str]]:
    """What a class's `WeightsMapper` replaces inside names, or at their end."""
    for attribute in ("hf_to_vllm_mapper", "hf_to_sglang_mapper"):
        found = member(lineage(cls), attribute)
        for node in ast.walk(found[1]) if found else ():
            if isinstance(node, ast.keyword) and node.arg in ("orig_to_new_substr", "orig_to_new_suffix"):
                yield from ((old, new) for old, value in constant_items(node.value) for new in strings_in(value))


def renamed_on_load(
    replacements: list[tuple[str, str]], model: Model, sets: list[FusedSet]
) -> Iterator[tuple[str, str]]:
    """The replacements that turn a name that the language model, or a tower, lacks into one that it has."""
    parts = defaultdict(str)
    for path in model.linears:
        if not is_table_or_router(path):
            parts[unwrapped(path).partition(".")[0]] += f".{path}.\n"
    members = {name for each in sets for name in each.members}.union(*FUSED_SETS.values())
    for pair in sorted(set(replacements)):
        old, new = (PARAMETER.sub("", text.strip(".")) for text in pair)
        if MODULE_NAME.fullmatch(old) and MODULE_NAME.fullmatch(new):
            is_joining = last_name(old) in members and last_name(new) != last_name(old)
            is_draft = "mtp" in old  # its new names are those of the main model's layers
            having = (paths.replace(f".{new}.", "\n") for paths in parts.values() if f".{new}." in paths)
            is_new = any(f".{old}." not in rest for rest in having)
            if is_new and not (is_joining or is_draft):
                yield old, new


def renamed_in_config(linears: dict[str, list[Linear]]) -> Iterator[tuple[str, str]]:
    """Where, inside a layer, a linear's name in the config differs from its path."""
    for path, built in linears.items():
        names = [name for name in asked_as(built) if NUMBER in name and UNKNOWN not in name]
        if path.count(NUMBER) != 1 or not names:
            continue
        tail = path[path.index(NUMBER) :]
        if not any(name.endswith(tail) for name in names):
            yield tail, names[0][names[0].index(NUMBER) :]


def traits(model: Model, loaders: list[Definition], replacements: list[tuple[str, str]]) -> Iterator[str]:
    pairs = {(old.strip("."), new.strip(".")) for old, new in replacements}
    keywords = {ast.unparse(each) for call in model.calls for each in call.keywords if each.arg == "serves_fused_mxfp4"}
    if ("weight_scale_inv", "weight_scale") in pairs:
        yield "renames_fp8_scales"
    if ("weight_packed", "weight") in pairs or "serves_fused_mxfp4=False" in keywords:
        yield "reads_packed_experts"
    if any(name.endswith("kv_b_proj.scheme.dequantize_weight") for each in loaders for name in calls_in(each.node)):
        yield "unpacks_int4_kv_b"
    if member(lineage(next(iter(model.classes))), "shared_experts_fusion_disable_reason"):
        yield "fuses_shared_experts"
    if drops_cache_scales(model, loaders):
        yield "drops_cache_scales"


def drops_cache_scales(model: Model, loaders: list[Definition]) -> bool:
    """Whether attention is built with no place for the KV cache's scales, or no loader gives them its names."""
    if any(dotted_name(call.func) == "init_vllm_registered_model" for call in model.calls):
        return False  # the language model's own row tells
    attentions = [call for call in model.calls if dotted_name(call.func) in ATTENTIONS]
    if not all("quant_config" in ast.unparse(call) for call in attentions):
        return True
    renamers = CACHE_SCALE_RENAMERS[next(iter(model.classes)).module.name.partition(".")[0]]
    return renamers.isdisjoint(name for loader in loaders for name in calls_in(loader.node))


def draft_layers(model: Model) -> set[str]:
    """What a draft model calls its decoder layer, where a checkpoint has `layers.N`."""
    names = (name for path, built in model.linears.items() if path.endswith(".o_proj") for name in asked_as(built))
    layers = {name.removesuffix(".self_attn.o_proj").strip(".") for name in names}
    return {layer for layer in layers if DRAFT_LAYER.fullmatch(layer)}
