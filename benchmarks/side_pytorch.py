"""PyTorch's side of each task, at its best.

Channels-last, fused optimisers, autocast for bf16 and flushed denormals; on a GPU also cudnn.benchmark and the whole
step in one CUDA graph. Its bare steps get a batch that is already gathered and normalised, and compiling is never
timed. fp32 means true fp32: TF32 is off.
"""

import itertools
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MethodType
from typing import Any

import numpy as np
import torch
import torch._dynamo  # Every optimiser imports it at its first step; here it counts among the imports.
import torch._inductor.config
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.job import CHECKED_SAMPLES, QUIET_RATE, Job, Measurement, Runner, logits_of, looping
from benchmarks.translate import attribute, translate
from minidnn import SGD, AdamW, Augment, data
from minidnn.nn.blueprint import Blueprint
from minidnn.nn.init import draw
from minidnn.training.schedules import Trend

torch.set_flush_denormal(True)
torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
torch._inductor.config.freezing = True  # In inference only: folds and repacks the weights once.


class Model(nn.Module):  # type: ignore[misc]
    """A network's translation, with the given weights or else with its first ones."""

    def __init__(self, blueprint: Blueprint, exact: bool = False, weights: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        translation, graph = translate(blueprint, exact), blueprint.graph()
        weights = weights or draw(blueprint.init, graph, blueprint.seed)
        for name, layout in translation.layouts.items():
            values = torch.from_numpy(layout(weights[name]))
            order = torch.channels_last if values.ndim == 4 else torch.contiguous_format
            values = values.clone(memory_format=order)
            if graph.variables[name].role == "statistic":
                self.register_buffer(attribute(name), values)
            else:
                self.register_parameter(attribute(name), nn.Parameter(values))
        names: dict[str, Any] = {"torch": torch, "F": functional}
        exec(translation.source, names)
        self.forward = MethodType(names["forward"], self)


class Training:
    """A model and its optimiser."""

    def __init__(self, job: Job) -> None:
        self.job, self.settings, self.device = job, job.settings, _device(job)
        if self.settings.class_weights is not None:
            raise ValueError("class weights have no translation")
        self.model = Model(job.blueprint).to(self.device)
        self.parameters = list(self.model.parameters())
        self.fast_loss = torch.compile(self.loss, dynamic=False) if job.compiled else self.loss
        self.restart()

    def restart(self) -> None:
        """Forget the optimiser's state."""
        spec = self.settings.optimizer
        weights, vectors = ([p for p in self.parameters if (p.ndim > 1) == wanted] for wanted in (True, False))
        groups = [{"params": weights}, {"params": vectors, "weight_decay": 0}]
        lr = min(spec.lr, QUIET_RATE)
        if isinstance(spec, SGD):
            self.optimizer = torch.optim.SGD(
                groups, lr, spec.momentum, weight_decay=spec.l2, nesterov=spec.nesterov, fused=True
            )
        else:
            assert isinstance(spec, AdamW)
            betas, on_card = (spec.momentum, spec.beta2), self.device.type == "cuda"
            self.optimizer = torch.optim.AdamW(
                groups, lr, betas, spec.epsilon, spec.weight_decay, fused=True, capturable=on_card
            )
        self.average = [p.detach().clone() for p in self.parameters] if self.settings.average else []

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(self.model(x), y, label_smoothing=self.settings.label_smoothing)

    def step(self, x: Tensor, y: Tensor, average_rate: float = 0.01) -> Tensor:
        self.optimizer.zero_grad(set_to_none=True)
        # A CUDA graph cannot capture autocast's cache, and each weight is cast only once a step anyway.
        with torch.autocast(self.device.type, torch.bfloat16, self.job.precision == "bf16", cache_enabled=False):
            loss = (self.fast_loss if len(x) == self.job.batch_size else self.loss)(x, y)
        loss.backward()
        if self.settings.optimizer.clip:
            nn.utils.clip_grad_norm_(self.parameters, self.settings.optimizer.clip, foreach=True)
        self.optimizer.step()
        if self.average:
            with torch.no_grad():
                torch._foreach_lerp_(self.average, self.parameters, average_rate)
        return loss.detach()


def result(job: Job) -> list[float]:
    device = _device(job)
    x, y = (torch.from_numpy(array).to(device) for array in job.samples(CHECKED_SAMPLES))
    model = Model(job.blueprint, exact=True).to(device).train(job.task != "predict")
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        logits = model(_batch(x))
    if job.task == "predict":
        return logits_of(logits.softmax(1).cpu().numpy())
    return [functional.cross_entropy(logits, y).item()]


def has_bf16(job: Job) -> bool:
    """If not, it emulates bf16, which can be many times slower than fp32."""
    if job.device == "cpu":
        # oneDNN also answers yes for the first AVX-512 processors, on which it only emulates.
        emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported() and not emulated)
    return bool(torch.cuda.is_bf16_supported(including_emulation=False))


def forget() -> None:
    """Dynamo stops compiling a function after a few shapes, unless it is reset."""
    torch._dynamo.reset()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def step(job: Job) -> Runner:
    training = Training(job)
    x, y = (torch.from_numpy(array).to(training.device) for array in job.samples(job.batch_size))
    x = _batch(x)
    return _replayed(lambda: training.step(x, y), training.device)


def predict(job: Job) -> Runner:
    device, dtype = _device(job), torch.bfloat16 if job.precision == "bf16" else torch.float32
    model = nn.Sequential(Model(job.blueprint), nn.Softmax(1)).to(device, dtype).eval()
    forward = torch.compile(model, dynamic=False) if job.compiled else model
    x = _batch(torch.from_numpy(job.samples(job.batch_size)[0]).to(device, dtype))
    # Freezing needs no_grad; inference mode is the quicker of the two in eager.
    return _replayed((torch.no_grad if job.compiled else torch.inference_mode)()(lambda: forward(x)), device)


def recipe(job: Job) -> Runner:
    from minidnn.config import Config

    dataset, training, seeds = Config.load(job.recipe).dataset(), Training(job), itertools.count()
    train, test = dataset.train, dataset.test
    images = _Images(np.asarray(train.x), job, training.device)
    labels = torch.from_numpy(train.y.astype(np.int64)).to(training.device)
    for rows in {job.batch_size, len(train) % job.batch_size} - {0}:
        training.step(images.normalized(images.x[:rows]), labels[:rows])

    def run(_: int) -> Measurement:
        seed = next(seeds)
        torch.manual_seed(seed)
        training.model.load_state_dict(Model(replace(job.blueprint, seed=seed)).state_dict())
        training.restart()
        begun = time.perf_counter()
        _fit(training, images, labels)
        seconds = time.perf_counter() - begun
        return Measurement(seconds, _accuracy(training, images, test) if test else None)

    return Runner(run)


def start(job: Job) -> Runner:
    """The first step of a plain script. It reads its data with minidnn's loader, which is quicker than torchvision."""
    train, training = data.load(job.source, tuple(job.blueprint.input_shape), validation=0).train, Training(job)
    images, rows = _Images(np.asarray(train.x), job, training.device), torch.randperm(len(train))[: job.batch_size]
    labels = torch.from_numpy(train.y.astype(np.int64))[rows].to(training.device)
    training.step(images.normalized(images.x[rows]), labels).item()
    os._exit(0)


class _Images:
    """The training images on the device, as bytes, and their statistics."""

    def __init__(self, x: NDArray[Any], job: Job, device: torch.device) -> None:
        self.x, self.channels = torch.tensor(x, device=device), job.blueprint.input_shape[-1]
        self.std, self.mean = torch.std_mean(self.x[:2048].float().flatten(0, -2), 0)

    def normalized(self, x: Tensor, augment: Augment | None = None) -> Tensor:
        x = (x - self.mean) / self.std
        x = _augmented(x, augment) if augment else x
        return _batch(x.expand(*x.shape[:-1], self.channels).contiguous())


def _augmented(x: Tensor, augment: Augment) -> Tensor:
    """Each image gets its own draws, in a few whole-batch operations."""
    n, h, w, _ = x.shape

    def draws(low: int, high: int) -> Tensor:
        return torch.randint(low, high, (n, 1, 1), device=x.device)

    if augment.contrast or augment.brightness:
        gain, offset = torch.empty((2, n, 1, 1, 1), device=x.device).uniform_(-1, 1)
        x = torch.addcmul(augment.brightness * offset, x, 1 + augment.contrast * gain)
    rows, columns = torch.arange(h, device=x.device)[:, None], torch.arange(w, device=x.device)
    if augment.flip or augment.shift:
        reach = augment.shift
        mirrored = torch.where(draws(0, 1 + augment.flip) == 1, w - 1 - columns, columns)
        places = rows + draws(0, 2 * reach + 1), mirrored + draws(0, 2 * reach + 1)
        x = functional.pad(x, (0, 0, *[reach] * 4))[(torch.arange(n, device=x.device)[:, None, None], *places)]
    if side := augment.cutout:
        down, across = rows - draws(0, h) + side // 2, columns - draws(0, w) + side // 2
        x = x.masked_fill(((down >= 0) & (down < side) & (across >= 0) & (across < side))[..., None], 0)
    return x


def _fit(training: Training, images: _Images, labels: Tensor) -> None:
    settings, trend = training.settings, Trend()
    steps, epochs = -(-len(labels) // settings.batch_size), settings.epochs_for(len(labels))
    training.model.train()
    for epoch in range(epochs):
        places = epoch * steps + np.arange(steps)
        rates = settings.optimizer.lr * settings.schedule.factors(places, epochs * steps, trend)
        batches = torch.randperm(len(labels), device=training.device).split(settings.batch_size)
        total = torch.zeros((), device=training.device)
        for place, rate, rows in zip(places.tolist(), rates.tolist(), batches, strict=True):
            for group in training.optimizer.param_groups:
                group["lr"] = rate
            decay = settings.average or 0
            x = images.normalized(images.x[rows], settings.augment)
            total += training.step(x, labels[rows], (1 - decay) / (1 - decay ** (place + 1)))
        trend = settings.schedule.observe(trend, total.item() / steps)


def _accuracy(training: Training, images: _Images, test: data.Split) -> float:
    with torch.no_grad():
        for parameter, average in zip(training.parameters, training.average, strict=False):
            parameter.copy_(average)
        model, x = training.model.eval(), torch.tensor(np.asarray(test.x), device=training.device)
        answers = torch.cat([model(images.normalized(part)).argmax(1) for part in x.split(256)])
    return float((answers.cpu().numpy() == test.y).mean())


def _device(job: Job) -> torch.device:
    torch.set_num_threads(job.threads)
    device = torch.device(job.device)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    return device


def _batch(x: Tensor) -> Tensor:
    """NHWC memory under PyTorch's order of axes, which is what channels-last means."""
    return x.permute(0, 3, 1, 2) if x.ndim == 4 else x


def _replayed(work: Callable[[], object], device: torch.device) -> Runner:
    if device.type == "cpu":
        return looping(work)
    # Compiling, cuDNN's search and the optimiser's first allocations must all be over before the capture.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        work()
    return replace(looping(graph.replay, torch.cuda.synchronize), keeps=[work])  # A graph owns none of its inputs.
