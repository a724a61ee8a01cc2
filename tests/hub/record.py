"""Writes expected.json: `python -m tests.hub.record`, with PyTorch, timm and Transformers installed."""

import json
import tempfile
from pathlib import Path

import torch

from benchmarks import checkpoints, peers
from tests.hub import cases


def outputs(folder):
    peer = peers.load(folder)
    with torch.inference_mode():
        values = peer.forward(peer.prepare(cases.photo())[None])[0]
    return {int(index): float(f"{values[index]:.7g}") for index in values.argsort(descending=True)[: cases.KEPT]}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: checkpoints.write(Path(scratch, name), model) for name, model in cases.TINY.items()}
        folders |= {address: peers.folder_of(address) for address in cases.REAL}
        lines = [f"{json.dumps(name)}: {json.dumps(outputs(folder))}" for name, folder in folders.items()]
    cases.EXPECTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
