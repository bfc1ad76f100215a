"""Changing a checkpoint after it was written."""

import json

from safetensors.torch import load_file, save_file

MANIFEST = "fp8q-manifest.json"


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def edit_tensors(folder, name, change):
    path = next(path for path in folder.glob("*.safetensors") if name in load_file(path))
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    change(tensors)
    with open(path, "rb") as file:
        metadata = json.loads(file.read(int.from_bytes(file.read(8), "little"))).get("__metadata__")
    save_file(tensors, path, metadata)


def disown(folder):
    """Make it look like another tool's output."""
    (folder / MANIFEST).unlink()
    for path in folder.glob("*.index.json"):
        path.unlink()
