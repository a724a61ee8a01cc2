"""OpenVINO's side: the exported network at a fixed batch size, on inputs that need no normalisation."""

from dataclasses import replace
from typing import Any

import openvino

from benchmarks.job import CHECKED_SAMPLES, Job, Runner, exported, logits_of, looping

_core = openvino.Core()


def _request(job: Job) -> Any:
    model = _core.read_model(exported(job.blueprint))
    model.reshape([job.batch_size, *job.blueprint.input_shape])
    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": job.threads,
        "INFERENCE_PRECISION_HINT": "bf16" if job.precision == "bf16" else "f32",
    }
    return _core.compile_model(model, "CPU", options).create_infer_request()


def has_bf16(job: Job) -> bool:
    return "BF16" in _core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def result(job: Job) -> list[float]:
    x, _ = job.samples(CHECKED_SAMPLES)
    return logits_of(_request(replace(job, batch_size=len(x))).infer(x)[0])


def predict(job: Job) -> Runner:
    request, (x, _) = _request(job), job.samples(job.batch_size)
    return looping(lambda: request.infer(x, share_inputs=True, share_outputs=True))
