"""Learn from vLLM's and SGLang's wheels how they build each architecture. Nothing is installed, imported or run.

    pip download --no-deps --only-binary :all: --python-version 3.12 -d wheels vllm sglang
    python -m scripts.engine_sweep wheels/*.whl                   print what differs from the stored tables
    python -m scripts.engine_sweep --explain CLASS wheels/*.whl   print one architecture's linears, with their lines
    python -m scripts.engine_sweep --learn wheels/*.whl           also rewrite fp8q/_planning/engines/tables/*.json

Read each difference in the engine's source before storing it. What the sweep gets wrong, or cannot see, goes in
scripts/engine_sweep/review.py. It follows every branch of a constructor, so it cannot tell a fusion that depends on the
config or the GPU, and it does not see weights that a loader joins or reads by hand.
"""

import argparse
import gc
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from fp8q._planning.engines.tables import FOLDER, EngineTable, ModelRules
from scripts.engine_sweep import findings, registries
from scripts.engine_sweep.constructors import Model
from scripts.engine_sweep.review import CORRECTIONS, Correction
from scripts.engine_sweep.wheel import Wheel

# The engine swaps these in to run a model's multi-token prediction layers. No checkpoint's config names one.
INTERNAL = re.compile("(MTP|MTPModel|NextN)$")


def sweep(wheel: Wheel) -> EngineTable:
    classes = registries.architectures(wheel)
    models = {cls: Model(cls, classes) for cls in dict.fromkeys(classes.values())}
    rows = {name: findings.learn(models[cls]) for name, cls in sorted(classes.items()) if not INTERNAL.search(name)}
    for correction in CORRECTIONS:
        for architecture in correction.architectures if correction.engine == wheel.name else ():
            if architecture in rows:
                rows[architecture] = corrected(rows[architecture], correction)
    drafts = {
        key: sorted({layer for name in names for layer in findings.draft_layers(models[classes[name]])})
        for key, names in sorted(registries.drafts(wheel, classes).items())
    }
    return EngineTable(
        version=wheel.version,
        floors=registries.floors(wheel),
        drafts={key: layers for key, layers in drafts.items() if layers},
        architectures=rows,
    )


def corrected(row: ModelRules, correction: Correction) -> ModelRules:
    add, drop = correction.add, correction.drop
    return ModelRules(
        sets=[each for each in row.sets if each.name not in drop] + add.sets,
        dense=sorted({*row.dense, *add.dense} - {*drop}),
        unnamed=sorted({*row.unnamed, *add.unnamed} - {*drop}),
        renamed={old: new for old, new in (row.renamed | add.renamed).items() if old not in drop},
        traits=sorted({*row.traits, *add.traits} - {*drop}),
    )


def differences(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for section in ("floors", "drafts", "architectures"):
        before, after = old.get(section, {}), new[section]
        for key in sorted({*before, *after}):
            if before.get(key) != after.get(key):
                yield f"{section} {key}: {json.dumps(before.get(key))} -> {json.dumps(after.get(key))}"


def render(table: dict[str, Any]) -> str:
    """JSON with one architecture to a line, so that a new release's diff can be read."""
    rows = ",\n".join(f"{json.dumps(name)}: {json.dumps(row)}" for name, row in table["architectures"].items())
    head = "".join(f"{json.dumps(key)}: {json.dumps(table[key])},\n" for key in ("version", "floors", "drafts"))
    return f'{{\n{head}"architectures": {{\n{rows}\n}}}}\n'


def explain(wheel: Wheel, architecture: str) -> Iterator[str]:
    classes = registries.architectures(wheel)
    linears = Model(classes[architecture], classes).linears if architecture in classes else {}
    for path, built in linears.items():
        for linear in dict.fromkeys(built):
            how = f"asks for {' or '.join(map(repr, sorted(linear.prefixes)))}" if linear.quantizable else "dense"
            yield f"{path}: {how} ({linear.where})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheels", nargs="+", type=Path)
    parser.add_argument("--learn", action="store_true")
    parser.add_argument("--explain", metavar="CLASS")
    parser.add_argument("--tables", type=Path, default=FOLDER, help="the folder of the stored tables")
    arguments = parser.parse_args()
    gc.disable()  # the syntax trees live to the end, and scanning them again and again doubles the time
    changes = 0
    for wheel in map(Wheel, arguments.wheels):
        if wheel.name not in registries.ENGINES:
            parser.error(f"{wheel.name} is not one of {', '.join(registries.ENGINES)}")
        if arguments.explain:
            print(f"{wheel.name} {wheel.version}", *explain(wheel, arguments.explain), sep="\n")
            continue
        file, table = arguments.tables / f"{wheel.name}.json", msgspec.to_builtins(sweep(wheel))
        lines = list(differences(json.loads(file.read_bytes()) if file.exists() else {}, table))
        count = len(table["architectures"])
        print(*lines, f"{wheel.name} {wheel.version}: {count} architectures; {len(lines)} differences", sep="\n")
        changes += len(lines)
        if arguments.learn:
            file.write_text(render(table))
    return int(changes > 0 and not arguments.learn)


if __name__ == "__main__":
    sys.exit(main())
