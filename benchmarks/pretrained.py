"""The figures of docs/pretrained.md.

    python -m benchmarks.pretrained agree PHOTOS MODEL...    outputs, gradients and ONNX, beside timm or Transformers
    python -m benchmarks.pretrained rank MODEL FOLDER...     a backbone's accuracy on folders of classes, and its time
    python -m benchmarks.pretrained race STL10 [--each 20] [--test 1000]    photos.yaml beside a script in PyTorch

`agree` and `race` need PyTorch, timm and Transformers, and `agree` ONNX Runtime too.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import minidnn as md
from minidnn import data
from minidnn.config import Config

CONFIDENT = 0.5
GRADIENT_PHOTOS = 4
DRAWS = 5


def error(ours: Any, theirs: Any) -> float:
    return float(np.abs(ours - theirs).max() / np.abs(theirs).max())


def agree(photos: Path, address: str, count: int) -> None:
    import onnxruntime
    import torch

    from benchmarks import peers

    folder = peers.folder_of(address)
    peer, net = peers.load(folder), md.load(address, precision="fp32")
    paths = np.random.default_rng(0).permutation(data.find_images([photos]))[:count]
    x = np.stack([data.read_image(path, net.input_shape, net.image_fit) for path in paths])
    assert net.normalization
    tensor = torch.from_numpy((x - net.normalization.mean) / net.normalization.std).permute(0, 3, 1, 2)
    with torch.no_grad():
        theirs = torch.cat([peer.forward(batch) for batch in tensor.split(8)])
    figures = [f"outputs {error(net.logits(x), theirs.numpy()):.1e}"]

    fast = md.load(address).logits(x)
    figures.append(f"by default {error(fast, theirs.numpy()):.1e}")
    if net.loss != "none":
        sure = (theirs.softmax(1).amax(1) >= CONFIDENT).numpy()
        figures.append(f"confident labels {(fast.argmax(1) == theirs.argmax(1).numpy())[sure].sum()}/{sure.sum()}")
    few = slice(GRADIENT_PHOTOS)
    with tempfile.TemporaryDirectory() as scratch:
        net.export(exported := Path(scratch, "model.onnx"))
        session = onnxruntime.InferenceSession(exported)
        answers = session.run(None, {session.get_inputs()[0].name: x[few].astype(np.float32)})[0]
        figures.append(f"ONNX {error(answers, net.predict(x[few])):.1e}")
        copy = shutil.copytree(folder, Path(scratch, "gradients"), ignore=shutil.ignore_patterns("*.safetensors"))
        figures.append(f"gradients {gradient_error(net, peer, x[few], tensor[few], copy):.1e}")
    print(f"{address}: {', '.join(figures)}", flush=True)


def gradient_error(net: md.Network, peer: Any, x: Any, tensor: Any, folder: Path) -> float:
    """The largest difference, over the largest gradient. The peer's are saved as its weights, and so take our names."""
    import torch
    from safetensors.torch import save_file

    peer.model.train().double()  # In fp32, its batch normalisation's own error reaches 1e-2.
    outputs, labels = peer.forward(tensor.double()), np.arange(len(x))
    if net.loss == "none":
        net = net.fine_tune(len(x))
        outputs = outputs @ torch.from_numpy(net.parameters()[f"{net.layer_names[-1]}.weight"]).double()
    torch.nn.functional.cross_entropy(outputs, torch.from_numpy(labels)).backward()
    gradients = {name: value.grad for name, value in peer.model.named_parameters() if value.grad is not None}
    save_file(peer.model.state_dict() | gradients, folder / "model.safetensors")
    ours, theirs = net.gradients(x, labels)[1], md.load(folder).parameters()
    # Resampling the embeddings does not resample their gradient.
    names = [name for name in theirs if not name.endswith(".positions")]
    return error(*(np.concatenate([side[name].ravel() for name in names]) for side in (ours, theirs)))


def rank(address: str, folders: list[Path]) -> None:
    """Balanced accuracy on the images that each draw leaves out. Features are computed once, on one thread."""
    net, figures, seconds, count = md.load(address, threads=1).fine_tune(2), [], 0.0, 0
    for folder in folders:
        split = data.load_split(folder, net.input_shape, rule=net.image_fit)
        start = time.process_time()
        features, y = net.output(split.x, -2), split.y
        seconds, count = seconds + time.process_time() - start, count + len(y)
        means = (np.mean([few_shot(features, y, each, seed) for seed in range(DRAWS)]) for each in (5, 20))
        figures.append(f"{folder.name} {' / '.join(f'{100 * mean:.1f}' for mean in means)}")
    print(f"{address}: {', '.join(figures)}; {1000 * seconds / count:.1f} ms an image", flush=True)


def few_shot(features: Any, y: Any, each: int, seed: int) -> float:
    chosen = np.isin(np.arange(len(y)), some_of_each(y, each, seed))
    layers = [md.ChannelScale(), md.Dense(y.max() + 1)]  # The first does nothing, and stands for the backbone.
    head = md.Network(layers, features.shape[1], normalization=(0, 1), precision="fp32", threads=1)
    head.fit(features[chosen], y[chosen], solve_head=True, progress=False)
    return head.evaluate(features[~chosen], y[~chosen]).balanced_accuracy or 0


def some_of_each(y: Any, each: int, seed: int) -> Any:
    order = np.random.default_rng(seed).permutation(len(y))
    return np.concatenate([order[y[order] == label][:each] for label in np.unique(y)])


def race(stl10: Path, each: int, test: int) -> None:
    """Each side is a whole process, from PNG files to its test accuracy, with the model downloaded already."""
    from minidnn.formats.hub import files

    weights = files.Repository(str(Config.load("photos.yaml").start)).find(files.WEIGHTS)
    assert weights
    with tempfile.TemporaryDirectory() as scratch:
        photos = Path(scratch, "photos")
        for name, count in {"train": each, "test": test // 10}.items():
            split = data.load_split(stl10, split=name)
            for row in some_of_each(split.y, count, seed=0):
                (folder := photos / name / str(split.y[row])).mkdir(parents=True, exist_ok=True)
                Image.fromarray(split.x[row]).save(folder / f"{row}.png", compress_level=1)
        ours = [sys.executable, "-c", "import minidnn_command as c; c.main()", "train", "photos.yaml"]
        environment = os.environ | {"MINIDNN_CACHE": f"{scratch}/cache"}
        for side in ("minidnn", "minidnn again", "PyTorch"):
            out = Path(scratch, side)
            theirs = [sys.executable, "-m", "benchmarks.probe_pytorch", str(weights.parent), str(photos), str(out)]
            command = theirs if side == "PyTorch" else [*ours, f"data.source={photos}", f"out={out}"]
            start = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment) as child:
                usage = os.wait4(child.pid, 0)[2]
            cost = f"{time.perf_counter() - start:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU"
            accuracy = json.loads((out / "result.json").read_text())["test_accuracy"]
            print(f"{side}: {accuracy:.2%}, {cost}, {usage.ru_maxrss / 1000:,.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["agree", "rank", "race"])
    parser.add_argument("first")
    parser.add_argument("others", nargs="*")
    parser.add_argument("--photos", type=int, default=100, help="how many `agree` compares on")
    parser.add_argument("--each", type=int, default=20, help="training photos a class in `race`; 500 is all")
    parser.add_argument("--test", type=int, default=1000, help="test photos in `race`; 8000 is all")
    options = parser.parse_args()
    if options.what == "agree":
        for address in options.others:
            agree(Path(options.first), address, options.photos)
    elif options.what == "rank":
        rank(options.first, list(map(Path, options.others)))
    else:
        race(Path(options.first), options.each, options.test)


if __name__ == "__main__":
    main()
