"""A small bundle with two entry points, shared weights, a state and a tokenizer, and ways to tamper with it."""

import hashlib
import json
import os
import shutil
from functools import cache

import torch
from torch import nn

from tracemark import Converter

WIDTH = 48


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.layer(x).tanh()


class Tally(nn.Module):
    """Adds what it encodes to a running total."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(WIDTH, 32)
        self.register_buffer("total", torch.arange(32.0))

    def forward(self, x):
        self.total.add_(self.head(self.encoder(x)).sum(0))
        return self.total * 2


@cache
def converted():
    """The model and its program. Copy the model before calling it."""
    model, example = Tally(Encoder()).requires_grad_(False), (torch.ones(3, WIDTH),)
    shapes = ({0: torch.export.Dim("batch")},)
    converter = Converter().add_pytorch_module(model.encoder, example, dynamic_shapes=shapes, entrypoint_name="encode")
    return model, converter.add_pytorch_module(model, example, dynamic_shapes=shapes, entrypoint_name="tally").convert()


def save_release(parent):
    (parent / "tokenizer" / "extra").mkdir(parents=True)
    (parent / "tokenizer" / "vocab.txt").write_text("a\nb\n")
    (parent / "tokenizer" / "extra" / "café.txt").write_text("")
    (parent / "labels.json").write_text('["no", "yes"]')
    files = {"tokenizer": parent / "tokenizer", "labels": parent / "labels.json"}
    converted()[1].save_bundle(parent / "release", files=files)
    return parent / "release"


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def sign(folder, encoded):
    (folder / "manifest.json").write_bytes(encoded)
    (folder / "manifest.sha256").write_text(hashlib.sha256(encoded).hexdigest())


def edit_manifest(folder, edit):
    """Change it, then make its total and its digest right again."""
    manifest = manifest_of(folder)
    edit(manifest)
    manifest["total_bytes"] = sum(one["bytes"] for one in manifest["files"])
    sign(folder, json.dumps(manifest).encode())


def replace_file(folder, path, content):
    """Change a file, and the manifest to match."""
    (folder / path).write_bytes(content)
    facts = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    edit_manifest(folder, lambda manifest: next(one for one in manifest["files"] if one["path"] == path).update(facts))


def cache_snapshot(folder, repository, subfolder=""):
    """The folder as the Hugging Face cache holds it: relative links to files that are named by their digests."""
    snapshot = repository / "snapshots" / "0123abcd" / subfolder
    (repository / "blobs").mkdir(parents=True)
    for path, content in contents(folder).items():
        blob = shutil.copy(folder / path, repository / "blobs" / hashlib.sha256(content).hexdigest())
        (snapshot / path).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / path).symlink_to(os.path.relpath(blob, (snapshot / path).parent))
    return snapshot
