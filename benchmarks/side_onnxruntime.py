"""ONNX Runtime's side: the exported network, with all graph optimisations, on inputs that need no normalisation."""

import onnxruntime

from benchmarks.job import CHECKED_SAMPLES, Job, Runner, exported, logits_of, looping


def _session(job: Job, batch_size: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.add_free_dimension_override_by_name("batch", batch_size)
    return onnxruntime.InferenceSession(exported(job.blueprint), options, providers=["CPUExecutionProvider"])


def result(job: Job) -> list[float]:
    x, _ = job.samples(CHECKED_SAMPLES)
    return logits_of(_session(job, len(x)).run(None, {"input": x})[0])


def predict(job: Job) -> Runner:
    session, (x, _) = _session(job, job.batch_size), job.samples(job.batch_size)
    return looping(lambda: session.run(None, {"input": x}))
