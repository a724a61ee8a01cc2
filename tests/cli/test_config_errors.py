"""Whatever a config holds, it loads or is refused with its file and line."""

import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from minidnn import InputError
from minidnn.config import Config
from minidnn.config.document import MAX_BYTES
from tests.cli.samples import TINY
from tests.cli.test_config import EVERYTHING, load


def refusal(text, *overrides):
    with pytest.raises(InputError) as error:
        load(text, *overrides)
    return str(error.value)


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("  l2:", "  momentun:", 14, "unknown key 'momentun' under 'train'; did you mean 'momentum'?"),
        ("seed:", "sede:", 16, "unknown key 'sede'; did you mean 'seed'?"),
        ("source", "sorce", 9, "unknown key 'sorce' under 'data'; did you mean 'source'?"),
        ("filters", "filter", 3, "did you mean 'filters'?"),
        ("- arctan", "- arctn", 4, "did you mean 'arctan'?"),
        ("plateau", "plato", 15, "did you mean 'plateau'?"),
        ("equalized", "equalised", 8, "did you mean 'equalized'?"),
        ("  l2: 1e-4", "  optimizer: adam", 14, "did you mean 'adamw'?"),
        ("  lr: 0.05", "  optimizer: adamw", 14, "unknown key 'l2' for AdamW"),
        ("  l2: 1e-4", "  lr: 0.1", 14, "key 'lr' is already set on line 13"),
        ("max_pool: 2", "max_pool:\xa02", 5, "no-break space"),
        ("  lr:", "\tlr:", 13, "tab"),
        ("lr: 0.05", "lr: -1", 13, "lr must be a number of at least 0, not -1"),
        ("lr: 0.05", "lr: 0,05", 13, "not '0,05'"),
        ("lr: 0.05", "lr: .nan", 13, "not nan"),
        ("epochs: 3", "epochs: 2.5", 11, "whole number"),
        ("epochs: 3", "epochs: true", 11, "whole number"),
        ("dropout: 0.1", "dropout: 1", 6, "below 1"),
        ("seed: 0", "seed: -1", 16, "'seed' must be a whole number"),
        ("device: cpu", "device: gpu", 17, "auto, cpu, cuda or cuda:N, not 'gpu'"),
        ("[8, 8, 1]", "[8, 0, 1]", 1, "'input' must be"),
        ("[8, 8, 1]", "[8, 8, 1, 1]", 1, "input"),
        ("[8, 8, 1]", "[3, 3, 1]", 5, "layer 3, MaxPool(2): its input is 1x1"),
        ("- arctan", "- repeat:\n      times: 4\n      layers:\n        - conv: {filters: 2, size: 3}", 7, "layer 4,"),
        ("{source: tiny.npz}", "tiny.npz", 9, "'data' must be a section"),
        ("{source: tiny.npz}", "{validation: 0.1}", 9, "'data.source' is missing"),
        ("tiny.npz", "tiny.npz, validation: 1.5", 9, "'data.validation' must be"),
        ("tiny.npz", r'"D:\train"', 9, "in double quotes, a backslash starts an escape"),
        ("tiny.npz", r'"D:\data"', 9, "in double quotes, a backslash starts an escape"),
        ("seed: 0", r'out: "C:\Users\new"', 16, "in double quotes, a backslash starts an escape"),
        ("input: [8, 8, 1]\n", "", 1, "'input' is missing"),
        ("size: 3}", "size: 3", 5, "from line 3"),
        ("seed: 0", "seed: *nowhere", 16, "undefined alias"),
        ("seed: 0", "seed: !!python/object/apply:print [1]", 16, "tags such as"),
        ("seed: 0", "---\nseed: 0", 16, "single document"),
        ("seed: 0", "[a]: 0", 16, "a key must be a word"),
        ("  l2: 1e-4", "  class_weights: {cat: heavy}", 14, "the weight of class 'cat' must be a number"),
    ],
)
def test_a_fault_is_reported_with_its_line(old, new, line, words):
    assert old in TINY
    message = refusal(TINY.replace(old, new))
    assert message.startswith(f"c.yaml:{line}: ")
    assert words in message


@pytest.mark.parametrize(
    ("content", "start"),
    [
        (b"", "c.yaml:1: it is empty"),
        (b"- a\n", "c.yaml:1: it has no keys"),
        ("seed: 0\n# größe\n".encode("cp1252"), "c.yaml:2: invalid start byte; save"),
        ("# 学習率学習率\n\n\n\nseed: \0\n".encode(), "c.yaml:5: special characters"),
    ],
)
def test_a_file_that_is_no_config(content, start):
    assert refusal(content).startswith(start)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.epoch=3", "did you mean 'epochs'?"),
        ("trian.epochs=3", "did you mean 'train'?"),
        ("epochs=3", "did you mean 'train.epochs'?"),
        ("train.epochs=0", "whole number from 1"),
        ("train.epochs", "key=value"),
        ("train..epochs=1", "key=value"),
        ("train.lr=[1", "not valid YAML"),
        ("input.1=0", "'input' must be a whole number from 1"),
        ("layers.5=relu", "a list of 5"),
        ("layers.conv.size=1", "a list of 5"),
        ("layers.2.max_pool.stride=1", "set it as a whole"),
        ("layers.0.conv.size=9", "smaller than the 9x9 filter"),
    ],
)
def test_a_fault_in_an_override_names_it(override, words):
    message = refusal(TINY, override)
    assert message.startswith(f"override {override!r}: ")
    assert words in message


def test_the_largest_seed_is_that_of_the_python_api():
    assert load(TINY, f"seed={2**64 - 1}").network(3).seed == 2**64 - 1
    assert "'seed' must be" in refusal(TINY, f"seed={2**64}")
    with pytest.raises(InputError, match="seed must be"):
        load(TINY).network(3, seed=2**64)


def test_changing_the_kind_drops_only_the_files_arguments():
    assert "override 'init.beta=1': unknown key 'beta' for He" in refusal(TINY, "init.beta=1", "init.method=he")


def test_faults_that_need_the_data():
    with pytest.raises(InputError, match=r"c.yaml:7: the last layer has 10 outputs, but the data has 3 classes"):
        load(TINY.replace("classes", "10")).network(3)
    with pytest.raises(InputError, match=r"c.yaml:9: data source .*minst' is no file"):
        load(TINY.replace("tiny.npz", "minst")).dataset()
    with pytest.raises(InputError, match="no class 'cats'; did you mean 'cat'"):
        load(TINY, "train.class_weights.cats=2").settings(["cat", "dog"])
    with pytest.raises(InputError, match="3 class weights, but the data has 2 classes"):
        load(TINY, "train.class_weights=[1, 2, 3]").settings(["cat", "dog"])


def doubled(template):
    return "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {template.replace('@', f'*a{n}')}\n" for n in range(28))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("#" * (MAX_BYTES + 1), "larger than a config may be"),
        ("a: " + "[" * 100_000, "nested more than 32"),
        ("- " * 100_000, "nested more than 32"),
        ("a: &a [*a]", "nested more than 32"),
        ("a: &a {<<: *a}", "nested more than 32"),
        (doubled("[@, @]"), "more than 20,000 values"),
        (doubled("{<<: [@, @]}"), "more than 20,000 values"),
        (
            "input: [1]\nlayers: " + "[repeat: {times: 1000, layers: " * 5 + "[relu]" + "}]" * 5,
            "more than 50,000 layers",
        ),
        (TINY.replace("seed: 0", "seed: " + "9" * 100_000), "'seed' must be"),
        (TINY.replace("seed: 0", "seed: 0x" + "9" * 100_000), "'seed' must be"),
        (TINY.replace("seed: 0", f"seed: [[&s {'x' * 100_000}], [{'*s, ' * 2000}]]"), "'seed' must be"),
        (TINY.replace("[8, 8, 1]", "[1000000, 1000000, 1000]"), "input"),
    ],
    ids=lambda value: value[:20],
)
def test_limits(text, words):
    message = refusal(text)
    assert words in message
    assert len(message) < 1000


def test_a_file_without_end_is_refused():
    with pytest.raises(InputError, match="larger than a config may be"):
        Config.load("/dev/zero")


def loads_or_is_refused(content, *overrides):
    try:
        config = load(content, *overrides)
    except InputError as error:
        assert re.match(r"c\.yaml(:\d+)?: |override ", str(error))
    else:
        resolved = config.to_yaml()
        assert load(resolved).to_yaml() == resolved


fuzz = settings(max_examples=250, suppress_health_check=[HealthCheck.function_scoped_fixture])
WORDS = sorted(
    {*re.findall(r"[\w.]+", TINY + EVERYTHING), "start", "model", "frozen", "out", "loss", "method", "0", "-1"}
)
PIECES = st.sampled_from(
    [*WORDS, *"[]{}:,-#&*!|>'\"%@?=~\t\n\\", ": ", "<<: ", "*wide", "null", ".inf", "0x_", "1e999"]
)
VALUES = st.recursive(
    PIECES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]"),
        st.tuples(st.sampled_from(WORDS), inner).map(lambda pair: "{{{}: {}}}".format(*pair)),
    ),
    max_leaves=4,
)


@fuzz
@given(st.sampled_from([TINY, EVERYTHING]), st.lists(st.tuples(st.integers(0, 999), VALUES), min_size=1, max_size=2))
def test_fuzzed_edits(text, edits):
    tokens = re.findall(r"[\w.]+|\W", text)
    for place, replacement in edits:
        tokens[place % len(tokens)] = replacement
    loads_or_is_refused("".join(tokens))


@fuzz
@given(st.binary(max_size=40) | st.lists(PIECES, max_size=12).map("".join))
def test_fuzzed_files(content):
    loads_or_is_refused(content)


STEMS = ["", "train.", "init.", "data.", "start.", "layers.", "layers.0.conv.", "train.schedule.", "train.augment."]


@fuzz
@given(st.lists(st.tuples(st.sampled_from(STEMS), st.sampled_from(WORDS), VALUES), min_size=1, max_size=2))
def test_fuzzed_overrides(overrides):
    loads_or_is_refused(TINY, *(f"{stem}{key}={value}" for stem, key, value in overrides))


def test_nothing_is_written_for_a_bad_config(cli):
    assert cli("train", "tiny.yaml", "train.lr=fast", code=1).err.startswith("error: override 'train.lr=fast': ")
    assert not Path("runs").exists()
