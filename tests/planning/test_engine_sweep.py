"""scripts/engine_sweep, on tiny wheels that are laid out as vLLM's and SGLang's are."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from scripts.engine_sweep.registries import ENGINES

LINEARS = """
class LinearBase:
    def __init__(self, quant_config=None, prefix=""): ...
class RowParallelLinear(LinearBase):
    def __init__(self, inputs, quant_config=None, prefix=""): ...
class ParallelLMHead:
    def __init__(self, vocabulary, quant_config=None, prefix=""): ...
class Padded(RowParallelLinear):
    def __init__(self, *, padding, **kwargs):
        super().__init__(8 + padding, **kwargs)
"""
MODEL = """
raise SystemExit("A sweep must never run this file.")
from torch import nn
from {package}.linear import Padded, ParallelLMHead, RowParallelLinear as Linear

class SelfAttention:
    def __init__(self, quant_config=None, prefix=""):
        self.qkv_proj = Linear(8, quant_config, prefix=f"{{prefix}}.qkv_proj")
        self.g_proj = Linear(8, quant_config, prefix=f"{{prefix}}.g_proj")
        self.o_proj = Linear(8, quant_config=quant_config, prefix=add_prefix("o_proj", prefix))

class Delta:
    def __init__(self, quant_config=None, prefix=""):
        self.qg_proj = Padded(padding=1, quant_config=quant_config, prefix=f"{{prefix}}.qg_proj")
        self.decay = Padded(padding=1, prefix=f"{{prefix}}.decay")
        self.out = Linear(8, quant_config=quant_config)

class Layer:
    def __init__(self, quant_config, prefix):
        self.self_attn = SelfAttention(quant_config, prefix=maybe_prefix(prefix, "self_attn"))
        self.delta = Delta(quant_config, prefix=f"{{prefix}}.mixer")
        self.side = SelfAttention(prefix=f"{{prefix}}.side") if wide else None
        self.gate = nn.Linear(8, 2)

class OtherLayer:
    def __init__(self, quant_config, prefix):
        self.delta = self.make_delta(quant_config, prefix)

    def make_delta(self, quant_config, prefix):
        return Tower()

class Tower:
    def __init__(self):
        self.blocks = nn.ModuleList([nn.Linear(8, 8) for _ in range(2)])

KINDS = {{"usual": Layer, "other": OtherLayer}}

class Toy:
    packed_modules_mapping = {{"qkv_proj": ["q_proj", "k_proj", "v_proj"], "never_built": ["a", "b"]}}

    def __init__(self, quant_config=None, prefix=""):
        self.start_layer, self.end_layer, self.layers = make_layers(
            2, lambda prefix: KINDS[kind](quant_config, prefix), prefix=maybe_prefix(prefix, "layers")
        )
        self.visual = Tower()
        self.lm_head = ParallelLMHead(8, quant_config=quant_config, prefix=maybe_prefix(prefix, "lm_head"))

    def load_weights(self, weights):
        stacked = [(".qg_proj", ".q_proj", 0), (".qg_proj", ".g_proj", 1)]
        name = self.rename(name).replace(".weight_scale_inv", ".weight_scale")

    def rename(self, name):
        return name.replace(".attention.", ".self_attn.")

class Headless(Toy):
    def __init__(self, quant_config=None):
        super().__init__(quant_config)
        self.lm_head = ParallelLMHead(8, quant_config=quant_config)

    def load_weights(self, weights):
        name = maybe_remap_kv_scale_name(name, parameters)

class ToyNextN:
    def __init__(self, quant_config=None):
        self.decoder = Layer(quant_config, "model.decoder")

EntryClass = [Toy, Headless, ToyNextN]
"""
VLLM_REGISTRY = """
_TEXT = {"Toy": ("toy", "Toy"), "Headless": ("vllm.model_executor.models.toy", "Headless")}
_DRAFTS = {"ToyNextN": ("toy", "ToyNextN")}
_VLLM_MODELS = {**_TEXT, **_DRAFTS}
"""
DRAFTS = 'if is_draft and architectures[0] == "Toy":\n    architectures[0] = "ToyNextN"\n'
SCHEME = """
class {name}:
    def get_min_capability(cls):
        if other_platform:
            return 20
        return {floor}
"""


def make_wheel(folder, engine, model=MODEL):
    package = {"vllm": "vllm.model_executor", "sglang": "sglang.srt"}[engine]
    classes = set(ENGINES[engine].schemes.values())
    modules = {
        f"{package}.linear": LINEARS,
        f"{package}.models.toy": model.format(package=package),
        f"{package}.models.registry": VLLM_REGISTRY,
        ENGINES[engine].drafts: DRAFTS,
        f"{ENGINES[engine].quantization}.all": "".join(
            SCHEME.format(name=name, floor=86 if "Int8" in name else 75) for name in classes
        ),
    }
    with zipfile.ZipFile(path := folder / f"{engine}.whl", "w") as wheel:
        wheel.writestr(f"{engine}-9.1.dist-info/METADATA", f"Name: {engine}\nVersion: 9.1\n")
        for name, source in modules.items():
            wheel.writestr(name.replace(".", "/") + ".py", source)
    return path


def sweep(*arguments):
    command = [sys.executable, "-m", "scripts.engine_sweep", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.mark.parametrize("engine", ENGINES)
def test_what_is_learned(tmp_path, engine):
    done = sweep("--learn", "--tables", tmp_path, make_wheel(tmp_path, engine))
    assert done.returncode == 0, done.stderr
    table = json.loads((tmp_path / f"{engine}.json").read_text())
    assert (table["version"], table["floors"]["int8-row"], table["floors"]["nvfp4"]) == ("9.1", 86, 75)
    assert table["drafts"] == {"Toy": ["model.decoder"]}
    assert list(table["architectures"]) == ["Headless", "Toy"]
    side = [f"layers.#.side.{name}_proj" for name in ("g", "o", "qkv")]
    assert table["architectures"]["Toy"] == {
        "sets": [{"name": "qg_proj", "members": ["g_proj", "q_proj"], "parents": ["delta"]}],
        "dense": ["layers.#.delta.blocks.#", "layers.#.delta.decay", *side, "visual"],
        "unnamed": ["layers.#.delta.out"],
        "renamed": {"attention": "self_attn", "#.delta.qg_proj": "#.mixer.qg_proj"},
        "traits": ["drops_cache_scales", "renames_fp8_scales"],
    }
    headless = table["architectures"]["Headless"]
    assert "lm_head" in headless["dense"] and "traits" not in headless


def test_a_new_release_is_reported_and_not_stored(tmp_path):
    sweep("--learn", "--tables", tmp_path, make_wheel(tmp_path, "sglang"))
    stored = (tmp_path / "sglang.json").read_text()
    assert sweep("--tables", tmp_path, tmp_path / "sglang.whl").returncode == 0
    changed = make_wheel(tmp_path, "sglang", MODEL.replace("self.visual = Tower()", "pass"))
    done = sweep("--tables", tmp_path, changed)
    assert done.returncode == 1 and "2 differences" in done.stdout
    assert (tmp_path / "sglang.json").read_text() == stored
    assert "layers.#.delta.decay: dense (sglang.srt.models.toy:15)" in sweep("--explain", "Toy", changed).stdout
