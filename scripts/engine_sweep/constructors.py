"""Follow a model class's constructors, without running them, to the linears that they build.

Every branch is taken, so a variable holds each expression that it may have been given.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

from scripts.engine_sweep.wheel import (
    Definition,
    Module,
    dotted_name,
    is_class,
    lineage,
    member,
    statements,
    strings_in,
)

NUMBER = "#"
UNKNOWN = "?"  # in a prefix, text that could not be worked out

HEAD = "ParallelLMHead"
# Their constructors' `quant_config` and `prefix` are what the quantization config is asked with.
LINEARS = (
    "ReplicatedLinear", "ColumnParallelLinear", "MergedColumnParallelLinear", "QKVParallelLinear",
    "RowParallelLinear", "LinearBase", HEAD,
)  # fmt: skip
LISTS = ("make_layers", "make_pp_layers", "ModuleList", "Sequential")
FOREIGN_MODEL = re.compile(r"transformers\.(.*\.)?(Auto\w+\.from_config|(?!PreTrained)\w+(Model|Encoder|Projector))")
# These classes build transformers' own model, and then replace each of its linears with one that can be quantized.
TRANSFORMERS_BACKEND = ".models.transformers"
MOST_DEPTH = 24


class Linear(NamedTuple):
    quantizable: bool
    prefixes: frozenset[str]  # the names under which the engine may ask the config about it
    is_head: bool
    where: str  # the line that builds it


class Value(NamedTuple):
    """An expression, and the scope to read it in."""

    node: ast.AST
    scope: "Scope"


@dataclass(frozen=True)
class Scope:
    module: Module
    variables: dict[str, list[Value]] = field(default_factory=dict)  # `self.x` too
    keywords: dict[str, list[Value]] = field(default_factory=dict)  # what `**kwargs` holds
    bases: tuple[Definition | str, ...] = ()  # the lineage of `self`
    owner: Definition | None = None  # the class whose method this is
    path: str = ""  # of `self` in the model
    start: int = 0  # how many linears had been found before `self` was constructed

    def frozen(self) -> "Scope":
        return replace(self, variables=dict(self.variables))


def values(node: ast.AST, scope: Scope) -> list[Value]:
    """The expressions that one stands for, after variables, conditionals and tables are looked through."""
    match node:
        case ast.IfExp(_, first, second):
            return values(first, scope) + values(second, scope)
        case ast.BoolOp(_, options):
            return [value for option in options for value in values(option, scope)]
        case ast.Subscript(table) | ast.Call(ast.Attribute(table, "get")):
            tables = [value for value in values(table, scope) if isinstance(value.node, ast.Dict)]
            found = [value for each in tables for entry in each.node.values for value in values(entry, each.scope)]
            return found or [Value(node, scope)]
        case ast.Name() | ast.Attribute():
            return _named(node, scope)
    return [Value(node, scope)]


def _named(node: ast.Name | ast.Attribute, scope: Scope) -> list[Value]:
    name = dotted_name(node)
    if name in scope.variables:
        return [value for held in scope.variables[name] for value in values(*held)]
    if name.startswith("self.") and (found := member(scope.bases, name.removeprefix("self."))):
        owner, definition = found
        if isinstance(definition, ast.FunctionDef):
            return [Value(definition, replace(scope, module=owner.module, owner=owner))]
        return values(definition, Scope(owner.module))
    if isinstance(definition := scope.module.lookup(name), Definition):
        is_expression = isinstance(definition.node, ast.IfExp | ast.Dict | ast.Constant)
        outer = Scope(definition.module)
        return values(definition.node, outer) if is_expression else [Value(definition.node, outer)]
    return [Value(node, scope)]


def is_none(held: list[Value]) -> bool:
    found = [value.node for each in held for value in values(*each)]
    return all(isinstance(node, ast.Constant) and node.value is None for node in found)


def texts(node: ast.AST, scope: Scope) -> set[str]:
    """The strings that a prefix expression may give."""
    return {text for value in values(node, scope) for text in _texts(*value)}


def _texts(node: ast.AST, scope: Scope) -> set[str]:
    match node:
        case ast.Constant(value):
            return {NUMBER if type(value) is int else value or ""} if not isinstance(value, float | bool) else set()
        case ast.JoinedStr(parts):
            return {"".join(choice) for choice in product(*(texts(part, scope) for part in parts))}
        case ast.FormattedValue(value):
            is_prefix = "prefix" in ast.unparse(value) or "name" in ast.unparse(value)
            return {text if is_prefix or UNKNOWN not in text else NUMBER for text in texts(value, scope)}
        case ast.BinOp(left, ast.Add(), right):
            return {start + end for start, end in product(texts(left, scope), texts(right, scope))}
        case ast.Call(ast.Name("maybe_prefix"), [prefix, name]) | ast.Call(ast.Name("add_prefix"), [name, prefix]):
            return {join(start, end) for start, end in product(texts(prefix, scope), texts(name, scope))}
    return {UNKNOWN}


def join(*parts: str) -> str:
    return ".".join(filter(None, parts))


class Model:
    """The linears of one model class, by their attribute paths with `#` for a number."""

    def __init__(self, cls: Definition, registry: dict[str, Definition]) -> None:
        self._found: list[tuple[str, Linear]] = []
        self.classes: dict[Definition, None] = {}  # every class that the model holds, in the order met
        self.calls: list[ast.Call] = []  # every call that might build a part
        self._registry = registry
        self._built: dict[tuple[ast.AST, int], Scope] = {}
        self._where = ""
        self._active: list[ast.AST] = []
        self._construct(cls, _root_call(), Scope(cls.module), "")
        self.linears: dict[str, list[Linear]] = {}  # a path has several where it is built in several ways
        for path, linear in self._found:
            self.linears.setdefault(path, []).append(linear)

    def _construct(self, cls: Definition, call: ast.Call, caller: Scope, path: str) -> None:
        bases = lineage(cls)
        self.classes[cls] = None
        if TRANSFORMERS_BACKEND in cls.module.name:
            return
        self._where = f"{caller.module.name}:{call.lineno}"
        self._initialize(bases, call, caller, Scope(cls.module, bases=bases, path=path, start=len(self._found)))

    def _initialize(self, bases: tuple[Definition | str, ...], call: ast.Call, caller: Scope, instance: Scope) -> Scope:
        """Run the first `__init__` among the bases, and return its scope."""
        found = member(bases, "__init__")
        if found is None:
            if any(isinstance(base, str) and is_foreign_linear(base) for base in bases):
                self._add(instance.path)
            return instance
        owner, function = found
        scope = _bind(function, call, caller, replace(instance, module=owner.module, owner=owner))
        if owner.name in LINEARS:
            prefixes = (text for held in scope.variables.get("prefix", []) for text in texts(*held))
            quantizable = not is_none(scope.variables.get("quant_config", []))
            self._add(scope.path, quantizable, frozenset(prefixes), is_head=owner.name == HEAD)
        else:
            self._run(function, scope, None)
        return scope

    def _add(
        self, path: str, quantizable: bool = False, prefixes: frozenset[str] = frozenset(), is_head: bool = False
    ) -> None:
        self._found.append((path, Linear(quantizable, prefixes, is_head, self._where)))

    def _run(self, function: ast.FunctionDef, scope: Scope, path: str | None) -> None:
        """Follow a function's statements. What it returns is built at `path`."""
        if function in self._active or len(self._active) > MOST_DEPTH:
            return
        self._active.append(function)
        for statement in statements(function.body):
            match statement:
                case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, value) if value:
                    self._assign(target, value, scope, certain=statement in function.body)
                case ast.FunctionDef(name):
                    scope.variables[name] = [Value(statement, scope.frozen())]
                case ast.ImportFrom():
                    _import_locally(statement, scope)
                case ast.Return(value) if value and path is not None:
                    self._build(value, scope, path)
                case ast.Expr(ast.Call() as call):
                    self._perform(call, scope)
        self._active.pop()

    def _assign(self, target: ast.expr, value: ast.expr, scope: Scope, certain: bool) -> None:
        if isinstance(target, ast.Tuple):  # make_layers also returns the first and last layer's numbers
            target = next((each for each in target.elts if not dotted_name(each).endswith("_layer")), target)
        name, held = dotted_name(target), Value(value, scope.frozen())
        scope.variables[name] = [held] if certain else [*scope.variables.get(name, []), held]
        if isinstance(target, ast.Attribute) and name.startswith("self."):
            path = join(scope.path, name.removeprefix("self."))
            if certain:  # a subclass replaces what its base built
                self._found[scope.start :] = [old for old in self._found[scope.start :] if not is_under(old[0], path)]
            self._build(*held, path)

    def _perform(self, call: ast.Call, scope: Scope) -> None:
        """A call whose result is dropped: a base's constructor, a helper method, or one more entry for a list."""
        match call.func:
            case ast.Attribute(receiver, "__init__"):
                base = scope.module.lookup(dotted_name(receiver))
                if is_class(base):
                    bases, call = lineage(base), ast.Call(call.func, call.args[1:], call.keywords)
                else:
                    is_super = isinstance(receiver, ast.Call) and scope.owner in scope.bases
                    bases = scope.bases[scope.bases.index(scope.owner) + 1 :] if is_super else ()
                instance = replace(scope, variables=_attributes(scope))
                scope.variables.update(_attributes(self._initialize(bases, call, scope.frozen(), instance)))
            case ast.Attribute(receiver, "append") if call.args:
                name = dotted_name(receiver)
                if name.startswith("self."):
                    self._build(call.args[0], scope, join(scope.path, name.removeprefix("self."), NUMBER))
                else:
                    scope.variables[name] = [*scope.variables.get(name, []), Value(call.args[0], scope.frozen())]
            case ast.Attribute(ast.Name("self")):
                for method, home in values(call.func, scope):
                    if isinstance(method, ast.FunctionDef):
                        self._run(method, _bind(method, call, scope.frozen(), home), None)

    def _build(self, node: ast.AST, scope: Scope, path: str) -> None:
        """Record the linears of whatever module an expression makes."""
        for value, home in values(node, scope):
            match value:
                case ast.Call():
                    self._call(value, home, path)
                case ast.List(items) | ast.Tuple(items):
                    for item in items:
                        self._build(item, home, path)
                case ast.ListComp(item) | ast.GeneratorExp(item) | ast.Starred(item) | ast.DictComp(_, item):
                    self._build(item, home, path)

    def _call(self, call: ast.Call, scope: Scope, path: str) -> None:
        if (call, id(scope)) in self._built:  # one module under a second name
            return
        self._built[call, id(scope)] = scope
        self.calls.append(call)
        name = dotted_name(call.func)
        if name.endswith((*LISTS, "ModuleDict")):
            self._build_list(call, scope, join(path, NUMBER))
        elif name == "init_vllm_registered_model":
            self._build_registered(call, scope, path)
        elif isinstance(outside := scope.module.lookup(name), str) and is_foreign_linear(outside):
            self._where = f"{scope.module.name}:{call.lineno}"
            self._add(path)
        else:
            for callee, home in _callees(call.func, scope):
                if isinstance(callee, ast.ClassDef):
                    self._construct(Definition(home.module, callee), call, scope, path)
                elif isinstance(callee, ast.FunctionDef) and (home.owner or ".models" in home.module.name):
                    self._run(callee, _bind(callee, call, scope, home), path)

    def _build_list(self, call: ast.Call, scope: Scope, path: str) -> None:
        given = next((keyword.value for keyword in call.keywords if keyword.arg == "prefix"), ast.Constant(UNKNOWN))
        prefix = ast.Call(ast.Name("maybe_prefix"), [given, ast.Constant(NUMBER)], [])
        layer_call = ast.Call(call.func, [], [ast.keyword("prefix", prefix)])
        for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
            self._build(argument, scope, path)
            for factory, home in values(argument, scope):
                if isinstance(factory, ast.Lambda):
                    self._build(factory.body, _bind(factory, layer_call, scope, home), path)
                elif isinstance(factory, ast.FunctionDef):
                    self._run(factory, _bind(factory, layer_call, scope, home), path)

    def _build_registered(self, call: ast.Call, scope: Scope, path: str) -> None:
        """vLLM's multimodal models name their language model, or leave that to the checkpoint's config."""
        named = [name for keyword in call.keywords if keyword.arg == "architectures" for name in strings_in(keyword)]
        for architecture in named:
            if architecture in self._registry:
                self._construct(self._registry[architecture], call, scope, path)


def is_under(path: str, parent: str) -> bool:
    return f"{path}.".startswith(f"{parent}.")


def is_foreign_linear(name: str) -> bool:
    """torch's own linear, or a whole model from transformers. The engine quantizes neither."""
    return name == "torch.nn.Linear" or bool(FOREIGN_MODEL.fullmatch(name))


def _root_call() -> ast.Call:
    """How an engine constructs a model: with a quantization config, and no prefix."""
    return ast.parse("model(quant_config=quant_config)", mode="eval").body


def _callees(node: ast.expr, scope: Scope) -> Iterator[Value]:
    """The classes and functions that a call may reach, with those that a function picks and returns."""
    for value, home in values(node, scope):
        if not isinstance(value, ast.Call):
            yield Value(value, home)
            continue
        for picker, outer in values(value.func, home):
            if isinstance(picker, ast.FunctionDef):
                returns = (each.value for each in statements(picker.body) if isinstance(each, ast.Return))
                for returned in filter(None, returns):
                    yield from values(returned, Scope(outer.module))


def _import_locally(statement: ast.ImportFrom, scope: Scope) -> None:
    for name, origin in scope.module.defined_by(statement):
        if isinstance(found := scope.module.wheel.lookup(origin), Definition):
            scope.variables[name] = [Value(found.node, Scope(found.module))]


def _attributes(scope: Scope) -> dict[str, list[Value]]:
    return {name: held for name, held in scope.variables.items() if name.startswith("self.")}


def _bind(function: ast.FunctionDef | ast.Lambda, call: ast.Call, caller: Scope, home: Scope) -> Scope:
    """The scope in which a function's body runs for this call."""
    signature = function.args
    positional = [argument.arg for argument in signature.args if argument.arg not in ("self", "cls")]
    defaults = dict(zip(reversed(positional), reversed(signature.defaults), strict=False))
    defaults |= {arg.arg: default for arg, default in zip(signature.kwonlyargs, signature.kw_defaults, strict=True)}
    given = {name: [Value(argument, caller)] for name, argument in zip(positional, call.args, strict=False)}
    given |= {keyword.arg: [Value(keyword.value, caller)] for keyword in call.keywords if keyword.arg}
    # After `*args`, or a dict built elsewhere, any parameter may have been given.
    opaque = any(isinstance(argument, ast.Starred) for argument in call.args)
    for keyword in call.keywords:
        if keyword.arg is None:
            given = caller.keywords | given
            opaque |= dotted_name(keyword.value) != "kwargs" or "kwargs" in caller.variables
    variables = dict(home.variables)
    parameters = [*positional, *(argument.arg for argument in signature.kwonlyargs)]
    for name in parameters:
        default = defaults.get(name) if not opaque else None
        variables[name] = given.get(name) or [Value(default or ast.Starred(ast.Constant(UNKNOWN)), Scope(home.module))]
    extra = {name: held for name, held in given.items() if name not in parameters}
    return replace(home, variables=variables, keywords=extra)
