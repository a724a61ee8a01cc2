"""Holds a network that computes in bf16, or anything as exact, to what the format's rounding can explain.

Rounding has two effects. It blurs every value a little, and the tolerance for that is measured on the reference, by
letting each operand err at random as far as bf16 could round it. It also changes a few close decisions, such as a max
pool's winner or the side of a ReLU, and each of those moves some gradients far. A tolerance wide enough for that would
hide faults, so the reference is made to take the same decisions as the device, among those that rounding could change.
"""

import numpy as np

from tests.core.reference_network import ReferenceNetwork

RUNS = 8
DEVIATIONS = 5  # A normal error passes so many once in 1.7 million values.
OVERALL = 2.5  # The root of a mean square varies far less than one element does.
FP32_ROUNDING = 1e-6
DOUBT = 3  # A decision is in doubt if errors so many times those of rounding change it in some run.


def blurred(net, scale=1):
    """References of the network as it is now, each with errors of its own."""
    return [ReferenceNetwork(net, np.random.default_rng(seed), scale) for seed in range(RUNS)]


def tolerance(exact, samples):
    """For the elements of an array, from the deviation of the one that varies most over blurred `samples` of it."""
    return DEVIATIONS * _deviations(exact, samples).max() + FP32_ROUNDING * np.abs(exact).max()


def assert_explained(actual, expected, samples):
    """Each named array is within its own tolerance everywhere, and together they err no more than the samples do."""
    ours, theirs = [], []
    for name, wanted in expected.items():
        own = [sample[name] for sample in samples]
        allowed = tolerance(wanted, own)
        np.testing.assert_allclose(actual[name], wanted, rtol=0, atol=allowed, err_msg=name)
        if allowed:
            ours.append(np.mean(np.square((actual[name] - wanted) / allowed)))
            theirs.append(np.mean(np.square(_deviations(wanted, own) / allowed)))
    assert np.sqrt(sum(ours)) <= OVERALL * np.sqrt(sum(theirs)), "the errors as a whole are too large"


def _deviations(exact, samples):
    return np.sqrt(np.mean(np.square(np.array(samples) - exact), axis=0))


class Gradients:
    """The loss and gradients that a network should find for a batch, as it is now."""

    def __init__(self, net, x, y, step=None):
        self.exact, self.blurred, shaken = ReferenceNetwork(net), blurred(net), blurred(net, DOUBT)
        self.loss = self.exact.loss(x, y, step)
        self.loss_tolerance = tolerance(self.loss, [run.loss(x, y, step) for run in self.blurred])
        self.decisions = self.exact.decisions
        self.doubts = set()  # Each is a layer, a place among its decisions, and what could be decided there instead.
        for run in shaken:
            run.forward(x, True, step)
            for layer, decided in run.decisions.items():
                places = np.flatnonzero(decided != self.decisions[layer])
                self.doubts |= {(layer, place, decided.flat[place]) for place in places}

    def assert_explain(self, actual):
        decisions = self._decisions_behind(actual)
        samples = [_backward(run, decisions) for run in self.blurred]
        assert_explained(actual, _backward(self.exact, decisions), samples)

    def _decisions_behind(self, actual):
        """Least squares says which of the decisions in doubt the device took otherwise.

        Their effects add up, unless one opens the way to another. So it is asked again until it finds no more.
        """
        decisions, doubts = self.decisions, sorted(self.doubts)
        samples = [_backward(run, decisions) for run in self.blurred]
        start = _backward(self.exact, decisions)
        units = {name: tolerance(start[name], [sample[name] for sample in samples]) or 1 for name in start}

        def flat(gradients):
            return np.concatenate([gradients[name].ravel() / unit for name, unit in units.items()])

        def outcome(decisions):
            return flat(_backward(self.exact, decisions))

        while doubts:
            here, before = outcome(decisions), decisions
            effects = np.array([outcome(_changed(decisions, doubt)) - here for doubt in doubts])
            # Each share is held toward 0, so that an effect too small to tell from the blur is left alone.
            restraint = np.eye(len(doubts)) / DEVIATIONS
            shares = np.linalg.solve(effects @ effects.T + restraint, effects @ (flat(actual) - here))
            for share, doubt in sorted(zip(shares, doubts, strict=True), reverse=True):
                there = outcome(_changed(decisions, doubt)) if share > 0.3 else here
                if np.linalg.norm(flat(actual) - there) < np.linalg.norm(flat(actual) - here):
                    decisions, here = _changed(decisions, doubt), there
                    doubts.remove(doubt)
            if decisions is before:
                break
        return decisions


def _changed(decisions, doubt):
    layer, place, decided = doubt
    changed = decisions[layer].copy()
    changed.flat[place] = decided
    return decisions | {layer: changed}


def _backward(reference, decisions):
    reference.decisions = decisions
    reference.backward(reference.loss_gradient)
    return dict(reference.gradients)
