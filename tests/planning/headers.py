"""Checkpoints of any size whose data is a hole in the file, for tests that read only headers."""

import json
from math import prod

import fp8q
from tests.models import CONFIG

BYTES = {"BF16": 2, "F32": 4, "F8_E4M3": 1}


def hollow(folder, shapes, shards=1, **config):
    """A shape may start with its dtype."""
    folder.mkdir(exist_ok=True)
    names, weight_map = list(shapes), {}
    for number in range(shards):
        file, header, end = f"model-{number + 1:05}-of-{shards:05}.safetensors", {}, 0
        for name in names[number * len(names) // shards : (number + 1) * len(names) // shards]:
            dtype, *shape = shapes[name] if shapes[name][0] in BYTES else ("BF16", *shapes[name])
            start, end = end, end + prod(shape) * BYTES[dtype]
            header[name], weight_map[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}, file
        text = json.dumps(header).encode()
        with open(folder / file, "wb") as stream:
            stream.write(len(text).to_bytes(8, "little") + text)
            stream.truncate(8 + len(text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    return folder


def layer(hidden=256, mlp=384, keys=None):
    inside = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (keys or hidden, hidden),
        "self_attn.v_proj": (keys or hidden, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }
    return {f"model.layers.0.{name}.weight": shape for name, shape in inside.items()}


def plan(source, **options):
    return fp8q.quantize(source, dry_run=True, **options)


def schemes(result):
    """By the module's last name."""
    return {tensor.name.split(".")[-2]: tensor.scheme for tensor in result.tensors}
