"""A wheel's Python source, parsed and never run: its modules, what their names refer to, and its classes' bases."""

import ast
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from email.parser import BytesHeaderParser
from functools import cache, cached_property
from pathlib import Path

# fp8q's claims are for NVIDIA GPUs, so code for the other platforms is left out.
OTHER_PLATFORM = re.compile(r"(^|[._])(amd|rocm|hip|npu|xpu|tpu|cpu|musa)($|[._])")


@dataclass(frozen=True)
class Definition:
    """A class, a function, or the expression that a module-level name holds."""

    module: "Module"
    node: ast.AST

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "")


class Module:
    def __init__(self, wheel: "Wheel", name: str, file: str) -> None:
        self.wheel, self.name = wheel, name
        self.package = name if file.endswith("__init__.py") else name.rpartition(".")[0]
        self.tree = ast.parse(wheel.archive.read(file), file)

    @cached_property
    def names(self) -> dict[str, ast.AST | str]:
        """Each name's first definition, or the dotted name that it is imported from."""
        names: dict[str, ast.AST | str] = {}
        for statement in statements(self.tree.body):
            for name, value in self.defined_by(statement):
                names.setdefault(name, value)
        return names

    def defined_by(self, statement: ast.stmt) -> Iterator[tuple[str, ast.AST | str]]:
        match statement:
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
                yield name, statement
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value) if value:
                yield name, value
            case ast.Import(aliases):
                yield from ((alias.asname or alias.name, alias.name) for alias in aliases)
            case ast.ImportFrom(source, aliases, level):
                package = self.package.rsplit(".", level - 1)[0] if level else None
                origin = ".".join(filter(None, (package, source)))
                if not OTHER_PLATFORM.search(origin):
                    yield from ((alias.asname or alias.name, f"{origin}.{alias.name}") for alias in aliases)

    def lookup(self, dotted: str) -> Definition | str:
        """What a name means in this module. One from outside the wheel comes back as its full dotted name."""
        first, dot, rest = dotted.partition(".")
        found = self.names.get(first)
        if isinstance(found, str):
            return self.wheel.lookup(found + dot + rest)
        if isinstance(found, ast.Name) and found.id != first:
            return self.lookup(found.id + dot + rest)
        return Definition(self, found) if found and not rest else dotted


class Wheel:
    def __init__(self, path: Path) -> None:
        self.archive = zipfile.ZipFile(path)
        files = self.archive.namelist()
        metadata = next(file for file in files if file.endswith(".dist-info/METADATA"))
        headers = BytesHeaderParser().parsebytes(self.archive.read(metadata))
        self.name, self.version = headers["Name"].lower(), headers["Version"]
        sources = (file for file in files if file.endswith(".py"))
        self.files = {file.removesuffix(".py").removesuffix("/__init__").replace("/", "."): file for file in sources}
        self._modules: dict[str, Module] = {}

    def module(self, name: str) -> Module:
        if name not in self._modules:
            self._modules[name] = Module(self, name, self.files[name])
        return self._modules[name]

    def modules(self, package: str) -> list[Module]:
        return [self.module(name) for name in self.files if f"{name}.".startswith(f"{package}.")]

    def lookup(self, dotted: str) -> Definition | str:
        owner, _, name = dotted.rpartition(".")
        return self.module(owner).lookup(name) if owner in self.files and dotted not in self.files else dotted


def statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements of a block, with those of every branch and loop in it."""
    for statement in body:
        yield statement
        if not isinstance(statement, ast.ClassDef | ast.FunctionDef):
            for block in ("body", "orelse", "handlers"):
                yield from statements(getattr(statement, block, []))


def dotted_name(node: ast.AST) -> str:
    """`a.b.c` as text, or nothing for any other kind of expression."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(owner, name):
            return f"{dotted_name(owner)}.{name}"
    return ""


@cache
def lineage(cls: Definition) -> tuple[Definition | str, ...]:
    """A class, then its bases, depth first."""
    found: list[Definition | str] = [cls]
    for base in cls.node.bases:
        parent = cls.module.lookup(dotted_name(base.value if isinstance(base, ast.Subscript) else base))
        found += lineage(parent) if is_class(parent) and parent != cls else [parent]
    return tuple(dict.fromkeys(found))


def is_class(found: object) -> bool:
    return isinstance(found, Definition) and isinstance(found.node, ast.ClassDef)


@cache
def members(cls: Definition) -> dict[str, ast.AST | str]:
    return {name: value for statement in statements(cls.node.body) for name, value in cls.module.defined_by(statement)}


def member(classes: tuple[Definition | str, ...], name: str) -> tuple[Definition, ast.AST] | None:
    """The first of these classes that has a method or an attribute of this name, and its definition."""
    return next(((cls, members(cls)[name]) for cls in classes if is_class(cls) and name in members(cls)), None)


def strings_in(node: ast.AST) -> list[str]:
    return [each.value for each in ast.walk(node) if isinstance(each, ast.Constant) and isinstance(each.value, str)]


def constant_items(table: ast.AST | None) -> Iterator[tuple[str, ast.expr]]:
    """The entries of a dict literal whose keys are plain strings."""
    pairs = zip(table.keys, table.values, strict=True) if isinstance(table, ast.Dict) else ()
    return ((key.value, value) for key, value in pairs if isinstance(key, ast.Constant) and isinstance(key.value, str))
