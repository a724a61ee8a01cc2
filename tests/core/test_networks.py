"""Whole networks against NumPy float64, and against finite differences."""

import numpy as np
import pytest

import minidnn as md
from minidnn.engine.model import model_of
from minidnn.training.probe import Probe
from tests.core import examples, rounding
from tests.core.examples import assert_close, assert_same_bits, data, shaken, state
from tests.core.reference_network import ReferenceNetwork
from tests.kernels import cases, targets
from tests.kernels.test_loss import expected_softmax_loss

NETWORKS = examples.NETWORKS | cases.NETWORKS

STEPPED = ["paper", "resnet", "smooth", *cases.NETWORKS]
RATE, MOMENTUM, L2 = 0.02, 0.9, 0.01

every_network = pytest.mark.parametrize("name", NETWORKS)
in_fp32 = pytest.mark.parametrize("target", [t for t in targets.every_target() if t.precision == "fp32"], ids=str)
in_the_fast_precision = pytest.mark.parametrize(
    "target", [t for t in targets.every_target() if t.precision != "fp32"], ids=str
)


def build(name, **options):
    layers, shape, loss = NETWORKS[name]
    return md.Network(layers, shape, **{"loss": loss, "device": "cpu", "precision": "fp32", "threads": 1, **options})


def prepared(name, count=6, **options):
    net = shaken(build(name, **options))
    x, y = data(net, count)
    net.adapt(x)
    return net, ReferenceNetwork(net), x, y


def predictions(net, logits):
    return logits if net.loss == "mse" else expected_softmax_loss(logits)["probabilities"]


def decay(key, values):
    return L2 * values if key.endswith(".weight") and values.ndim > 1 else 0


@every_network
@in_fp32
def test_inference_and_gradients(name, target):
    net, expected, x, y = prepared(name, **target.where)
    logits = expected.forward(x)
    assert_close(net.logits(x), logits)
    assert_close(net.predict(x), predictions(net, logits))

    before = state(net)
    loss, gradients = net.gradients(x, y)
    assert loss == pytest.approx(expected.loss(x, y), rel=1e-4)
    assert list(gradients) == list(net.parameters())
    assert_close(gradients, expected.gradients)
    assert_same_bits(state(net), before)


@every_network
@in_the_fast_precision
def test_inference_and_gradients_with_rounding(name, target):
    net, exact, x, y = prepared(name, **target.where)
    assert net.precision != "fp32"

    def outputs(reference):
        logits = reference.forward(x)
        return {"logits": logits, "predictions": predictions(net, logits)}

    actual = {"logits": net.logits(x), "predictions": net.predict(x)}
    rounding.assert_explained(actual, outputs(exact), [outputs(run) for run in rounding.blurred(net)])

    expected, before = rounding.Gradients(net, x, y), state(net)
    loss, gradients = net.gradients(x, y)
    assert loss == pytest.approx(expected.loss, abs=expected.loss_tolerance)
    expected.assert_explain(gradients)
    assert_same_bits(state(net), before)


@pytest.mark.parametrize("fault", ["one array 10% too large", "one filter left out", "no shortcut"])
def test_rounding_explains_no_fault(fault):
    net, _, x, y = prepared("resnet")
    expected, gradients = rounding.Gradients(net, x, y), net.gradients(x, y)[1]
    expected.assert_explain(gradients)
    if fault == "one array 10% too large":
        gradients["residual1.conv2.weight"] *= 1.1
    elif fault == "one filter left out":
        gradients["conv1.weight"][..., 4] = 0
    else:
        gradients["residual2.shortcut.conv1.weight"] *= 0
    with pytest.raises(AssertionError):
        expected.assert_explain(gradients)


@pytest.mark.parametrize("name", STEPPED)
@in_fp32
def test_training_steps(name, target):
    """The second step reads what the first one wrote: momentum, running statistics and the clock."""
    net, expected, x, y = prepared(name, seed=3, **target.where)
    optimizer, start, velocity = md.SGD(RATE, MOMENTUM, l2=L2), dict(expected.values), {}
    for step in range(2):
        assert net.train_step(x, y, optimizer) == pytest.approx(expected.loss(x, y, step), rel=1e-4)
        for key, gradient in expected.gradients.items():
            velocity[key] = MOMENTUM * velocity.get(key, 0) + gradient + decay(key, expected.values[key])
            expected.values[key] = expected.values[key] - RATE * velocity[key]
    moved, wanted = ({key: values[key] - start[key] for key in velocity} for values in (state(net), expected.values))
    assert_close(moved, wanted)
    for key, statistic in net.statistics().items():
        assert_close(statistic, expected.values[key])


@pytest.mark.parametrize("name", STEPPED)
@in_the_fast_precision
def test_training_steps_with_rounding(name, target):
    """Each step's gradients are worked back from how the parameters moved. The second reads the rounded copy."""
    net, _, x, y = prepared(name, seed=3, **target.where)
    optimizer, velocity = md.SGD(RATE, MOMENTUM, l2=L2), {}
    for step in range(2):
        expected, before, gradients = rounding.Gradients(net, x, y, step), net.parameters(), {}
        assert net.train_step(x, y, optimizer) == pytest.approx(expected.loss, abs=expected.loss_tolerance)
        for key, after in net.parameters().items():
            moved = (before[key].astype(np.float64) - after) / RATE
            gradients[key] = moved - MOMENTUM * velocity.get(key, 0) - decay(key, before[key])
            velocity[key] = moved
        expected.assert_explain(gradients)
        statistics = {key: expected.exact.values[key] for key in net.statistics()}
        rounding.assert_explained(net.statistics(), statistics, [run.values for run in expected.blurred])


@every_network
def test_finite_differences(name):
    """Along a random direction in each parameter, with the loss in float64 so that the step can be tiny."""
    net, expected, x, y = prepared(name)
    generator = np.random.default_rng(2)
    for key, gradient in net.gradients(x, y)[1].items():
        direction, origin, losses = generator.normal(size=gradient.shape), expected.values[key], []
        for sign in (1, -1):
            expected.values[key] = origin + sign * 1e-7 * direction
            losses.append(expected.loss(x, y))
        expected.values[key] = origin
        assert (gradient * direction).sum() == pytest.approx((losses[0] - losses[1]) / 2e-7, rel=1e-3, abs=2e-5), key


@pytest.mark.parametrize("name", ["smooth", "mlp"])
def test_finite_differences_of_its_own_loss(name):
    net, _, x, y = prepared(name)
    origin, gradients = net.parameters(), net.gradients(x, y)[1]
    norm = np.sqrt(sum(np.square(gradient).sum() for gradient in gradients.values()))
    losses = []
    for sign in (1, -1):
        net.set_parameters({key: origin[key] + sign * 2e-3 * gradients[key] / norm for key in origin})
        losses.append(net.gradients(x, y)[0])
    assert (losses[0] - losses[1]) / 4e-3 == pytest.approx(norm, rel=2e-3)


@every_network
def test_every_layers_output(name):
    net, expected, x, _ = prepared(name)
    expected.forward(x)
    for site in net.graph.sites:
        assert_close(net.output(x, site.name), expected.outputs[site.name].reshape(len(x), *site.output.shape))
    np.testing.assert_array_equal(net.output(x, 1), net.output(x, net.layer_names[1]))


@every_network
def test_probe(name):
    net, expected, x, y = prepared(name)
    before, probe = state(net), Probe(model_of(net), x, y)
    probe.run()
    changed = {key: 1.5 * array for key, array in before.items() if array.ndim > 1}
    probe.set_parameters(changed)
    expected.values |= changed
    trace = probe.run()
    assert trace.loss == pytest.approx(expected.loss(x, y), rel=1e-4)
    assert_close(trace.parameter_gradients(), expected.gradients)
    for site in net.graph.sites:
        shape = (len(x), *site.output.shape)
        assert_close(trace.output(site.name), expected.outputs[site.name].reshape(shape))
        assert_close(trace.gradient(site.name), expected.output_gradients[site.name].reshape(shape))
    assert_same_bits(state(net), before)


@pytest.mark.parametrize("frozen", [[0, 1], ["residual1", "batch_norm1"], [-1]])
def test_frozen_layers(frozen):
    net, expected, x, y = prepared("resnet", frozen=frozen)
    expected.loss(x, y)
    before, gradients = state(net), net.gradients(x, y)[1]
    trained = [key for key in gradients if key.split(".")[0] not in net.frozen]
    assert_close(gradients, {key: expected.gradients[key] for key in trained})
    net.fit(x, y, epochs=2, optimizer=md.AdamW(), average=0.5, progress=False)
    for key, array in state(net).items():
        assert np.array_equal(array, before[key]) == (key.split(".")[0] in net.frozen), key


def test_folded_weights_follow_training_and_set_parameters():
    net, _, x, y = prepared("resnet")
    for change in (lambda: net.train_step(x, y, md.SGD(0.1)), lambda: shaken(net)):
        net.logits(x)
        change()
        assert_close(net.logits(x), ReferenceNetwork(net).forward(x))


def test_flip_averaging_and_metrics():
    net, _, x, y = prepared("paper", 40)
    plain = net.predict(x)
    both = (plain + net.predict(x[:, :, ::-1])) / 2
    assert_close(net.predict(x, flip_average=True), both, 1e-6)
    for net.flip_average, probabilities in ((False, plain), (True, both)):
        metrics = net.evaluate(x, y, batch_size=16)
        assert metrics.loss == pytest.approx(-np.log(probabilities[np.arange(40), y]).mean(), rel=1e-5)
        assert metrics.accuracy == (probabilities.argmax(1) == y).mean()


def test_regression_metrics():
    net, _, x, y = prepared("mlp")
    assert net.evaluate(x, y) == md.Metrics(pytest.approx(np.square(net.predict(x) - y).mean(), rel=1e-5), None)


def test_gradients_are_fp32_unless_bf16_is_named(target):
    net, expected, x, y = prepared("smooth", device=target.backend, precision="auto")
    for _ in range(2):
        expected.loss(x, y)
        assert_close(net.gradients(x, y)[1], expected.gradients)
        expected = ReferenceNetwork(shaken(net))
    assert build("mlp", device=target.backend, precision="auto").precision == "fp32"
