"""What photos.yaml does, as a PyTorch user would do it at best: python -m benchmarks.probe_pytorch MODEL PHOTOS OUT

Features in channels-last bf16 where the processor has it, then a logistic regression whose penalty is tuned on a fifth
of the training photos, and which is refitted on them all. It saves no model.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from benchmarks import peers

BATCH = 8
PENALTIES = [10 ** (power / 2) for power in range(2, -9, -1)]


def features(peer: peers.Peer, folder: Path) -> tuple[Any, Any]:
    dtype = torch.bfloat16 if torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32
    peer.model.to(dtype, memory_format=torch.channels_last)
    paths, classes, rows = sorted(folder.glob("*/*")), sorted(folder.iterdir()), []
    with torch.inference_mode():
        for first in range(0, len(paths), BATCH):
            x = torch.stack([peer.prepare(Image.open(path).convert("RGB")) for path in paths[first : first + BATCH]])
            rows.append(peer.forward(x.to(dtype, memory_format=torch.channels_last)).float())
    return torch.cat(rows).clone(), torch.tensor([classes.index(path.parent) for path in paths])


def fit(head: Any, x: Any, y: Any, penalty: float) -> None:
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Any:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(head(x), y) + penalty / 2 / len(x) * head.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(objective)


def tuned_accuracy(x: Any, y: Any, test_x: Any, test_y: Any) -> float:
    mean, scale = x.mean(0), x.var(0).sum().sqrt()
    x, test_x, held = (x - mean) / scale, (test_x - mean) / scale, torch.arange(len(x)) % 5 == 0
    torch.manual_seed(0)
    head, merits = torch.nn.Linear(x.shape[1], int(y.max()) + 1), {}
    for penalty in PENALTIES:
        fit(head, x[~held], y[~held], penalty)
        logits = head(x[held]).detach()
        loss = torch.nn.functional.cross_entropy(logits, y[held])
        merits[penalty] = int((logits.argmax(1) == y[held]).sum()), -float(loss)
    head.reset_parameters()
    fit(head, x, y, max(PENALTIES, key=merits.__getitem__))
    return float((head(test_x).argmax(1) == test_y).float().mean())


if __name__ == "__main__":
    model, photos, out = map(Path, sys.argv[1:])
    backbone = peers.load(model, head=False)
    accuracy = tuned_accuracy(*features(backbone, photos / "train"), *features(backbone, photos / "test"))
    out.mkdir()
    (out / "result.json").write_text(json.dumps({"test_accuracy": accuracy}))
