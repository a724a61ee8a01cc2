"""`eval`, `predict` and `export`, on a model whose answers are known."""

import csv
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import minidnn as md
from minidnn.study import plots, reports
from minidnn.util import figures
from tests.cli.samples import class_folders
from tests.cli.test_train import train

# In natural order. Markup for Rich, mathtext that does not parse, and a formula.
NAMES = ["$\\frac$ é猫", "=1+1", "[bold]a"]
# Images whose bar says `predicted`, filed under `true`.
CONFUSION = [[3, 1, 0], [2, 2, 0], [0, 1, 0]]


@pytest.fixture(autouse=True)
def model():
    """Its logit for a class is the brightness of that class's bar."""
    net = md.Network([md.Dense(3)], (8, 8, 1), class_names=NAMES, device="cpu")
    weight = np.zeros((8, 8, 3), np.float32)
    for label in range(3):
        weight[2 * label, :, label] = 1 / 800
    net.set_parameters({"dense1.weight": weight.reshape(64, 3)})
    net.save("model.safetensors")
    brightness = iter(range(100, 255, 10))
    for true, row in enumerate(CONFUSION):
        Path("photos", NAMES[true]).mkdir(parents=True)
        for predicted in np.repeat(range(3), row):
            image = np.zeros((8, 8), np.uint8)
            image[2 * predicted] = value = next(brightness)
            Image.fromarray(image).save(f"photos/{NAMES[true]}/{value}.png")


def softmax(brightness, label):
    logits = np.eye(3)[label] * brightness / 100
    return np.exp(logits) / np.exp(logits).sum()


def test_eval_as_json(cli):
    report = json.loads(cli("eval", "model.safetensors", "photos", "--json", "--precision", "fp32").out)
    pairs = [(true, predicted) for true, row in enumerate(CONFUSION) for predicted in np.repeat(range(3), row)]
    losses = [-np.log(softmax(100 + 10 * n, predicted)[true]) for n, (true, predicted) in enumerate(pairs)]
    assert report["accuracy"] == pytest.approx(5 / 9)
    assert report["loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    assert report["confusion"] == CONFUSION
    assert report["balanced_accuracy"] == pytest.approx((3 / 4 + 1 / 2 + 0) / 3)
    assert [list(figures.values())[:5] for figures in report["classes"]] == [
        [NAMES[0], 4, 3 / 5, 3 / 4, 2 / 3],
        [NAMES[1], 4, 1 / 2, 1 / 2, 1 / 2],
        [NAMES[2], 1, None, 0, 0],
    ]
    assert list(report["classes"][0]) == ["name", "samples", "precision", "recall", "f1", "average_precision"]
    assert [Path(mistake["path"]).stem for mistake in report["mistakes"]] == ["180", "150", "140", "130"]
    assert (report["mistakes"][0]["label"], report["mistakes"][0]["predicted"]) == (NAMES[2], NAMES[1])
    assert not Path("model-eval").exists()


def test_eval_keeps_names_as_text_everywhere(cli):
    out = cli("eval", "model.safetensors", "photos").out
    assert "Accuracy: 55.56%" in out
    assert all(out.count(name) == 3 for name in NAMES)  # In the figures, and along both sides of the matrix.
    guarded = [NAMES[0], f"'{NAMES[1]}", NAMES[2]]
    with Path("model-eval/confusion.csv").open(encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header[1:] == [row[0] for row in rows] == guarded
    assert [list(map(int, row[1:])) for row in rows] == CONFUSION
    for name in ("confusion.png", "mistakes.png"):
        assert Image.open(f"model-eval/{name}").width > 400


def test_eval_matches_classes_by_name(cli):
    Path("some").mkdir()
    for name in NAMES[1:]:
        Path("photos", name).rename(Path("some", name))
    assert json.loads(cli("eval", "model.safetensors", "some", "--json").out)["confusion"] == [[0] * 3, *CONFUSION[1:]]
    class_folders("other", ["cat", "dog"], count=1)
    assert "no class 'cat'" in cli("eval", "model.safetensors", "other", code=1).err


def test_the_loss_of_a_mistake_so_sure_that_its_probability_is_zero():
    net, split = md.load("model.safetensors", precision="fp32"), md.data.load_split("photos", (8, 8, 1))
    net.set_parameters({"dense1.weight": 100 * net.parameters()["dense1.weight"]})
    assert reports.evaluate(net, split).metrics.loss == pytest.approx((130 + 140 + 150 + 180) / 9)


def test_a_model_without_names_on_data_that_lacks_a_class(cli):
    net = md.load("model.safetensors")
    net.class_names = None
    net.save("bare.safetensors")
    assert json.loads(cli("eval", "bare.safetensors", "photos", "--json").out)["confusion"] == CONFUSION
    Path("some").mkdir()
    for label in (1, 2):
        Path("photos", NAMES[label]).rename(f"some/{label}")
    assert json.loads(cli("eval", "bare.safetensors", "some", "--json").out)["confusion"] == [[0] * 3, *CONFUSION[1:]]


@pytest.mark.usefixtures("no_plots")
def test_eval_without_data_uses_the_runs_own_split(cli):
    result = train("out=run")
    assert json.loads(cli("eval", "run", "--json").out)["loss"] == pytest.approx(result.test_loss, abs=1e-6)
    class_folders("unsplit", ["a", "b"], count=20)
    result = train("out=unsplit-run", "data.source=unsplit")
    report = json.loads(cli("eval", "unsplit-run/best.safetensors", "--json").out)
    assert (report["split"], report["samples"]) == ("validation", 4)
    assert report["loss"] == pytest.approx(result.val_loss, abs=1e-6)
    assert "no test split" in cli("eval", "unsplit-run", "--split", "test", code=1).err
    assert "give DATA" in cli("eval", "model.safetensors", code=1).err


def test_many_classes_and_no_mistakes(monkeypatch):
    monkeypatch.setattr(reports, "MAX_CONFUSION_CLASSES", 2)
    split = md.data.load_split("photos", (8, 8, 1)).subset("test", np.arange(3))
    report = reports.evaluate(md.load("model.safetensors"), split)
    assert (report.metrics.accuracy, report.confusion, report.mistakes) == (1, None, [])
    figures.save(plots.mistake_sheet([], np.array([]), "No mistakes"), "sheet.png")
    assert Image.open("sheet.png").width > 400


def test_predict_takes_files_and_folders(cli):
    file = f"photos/{NAMES[0]}/130.png"
    out = cli("predict", "model.safetensors", file, f"photos/{NAMES[1]}", "--json", "--precision", "fp32").out
    lines = [json.loads(line) for line in out.splitlines()]
    assert [Path(line["path"]).stem for line in lines] == ["130", "140", "150", "160", "170"]
    assert [line["label"] for line in lines] == [NAMES[label] for label in (1, 0, 0, 1, 1)]
    assert lines[0]["classes"] == NAMES
    np.testing.assert_allclose(lines[0]["probabilities"], softmax(130, 1), rtol=1e-5)
    assert cli("predict", "model.safetensors", file).out.startswith(f"{file}  {NAMES[1]}  64.")


def test_predict_as_a_table_and_with_the_top_classes(cli):
    file, command = f"photos/{NAMES[0]}/130.png", ("predict", "model.safetensors", "--precision", "fp32")
    header, *rows = csv.reader(cli(*command, "photos", "--csv").out.splitlines())
    assert (header, len(rows)) == (["path", "label", "probability"], 9)
    assert rows[3][:2] == [file, f"'{NAMES[1]}"]
    assert float(rows[3][2]) == pytest.approx(softmax(130, 1)[1], rel=1e-5)
    _, *rows = csv.reader(cli(*command, file, "--csv", "--top", 9).out.splitlines())
    assert [float(row[2]) for row in rows] == pytest.approx(sorted(softmax(130, 1), reverse=True), rel=1e-5)
    line = json.loads(cli(*command, file, "--json", "--top", 2).out)
    assert [each["label"] for each in line["top"]] == [line["label"], NAMES[0]]
    assert len(cli(*command, file, "--top", 2).out.splitlines()) == 2
    assert "not both" in cli(*command, file, "--csv", "--json", code=2).err


def test_predict_holds_few_large_images_at_once(cli, monkeypatch):
    sizes, predict = [], md.Network.predict
    monkeypatch.setattr("minidnn.cli.predict.BATCH_BYTES", 4 * 64)
    monkeypatch.setattr(md.Network, "predict", lambda net, x: sizes.append(len(x)) or predict(net, x))
    cli("predict", "model.safetensors", "photos")
    assert sizes == [4, 4, 1]


def test_predict_goes_on_past_a_bad_image_and_then_fails(cli):
    Path("photos/0.png").write_bytes(b"")
    _, out, err = cli("predict", "model.safetensors", "photos", code=1)
    assert len(out.splitlines()) == 9
    assert "0.png" in err
    assert "nowhere" in cli("predict", "model.safetensors", "nowhere", code=1).err


def test_a_file_name_cannot_steer_the_terminal(cli):
    odd = "a\x1b[2J\n\udcff.png"
    Path(f"photos/{NAMES[0]}/130.png").rename(odd)
    assert cli("predict", "model.safetensors", odd).out.startswith("a\\x1b[2J\\n\\udcff.png  ")
    assert json.loads(cli("predict", "model.safetensors", odd, "--json").out)["path"] == odd
    assert "\x1b" not in cli("predict", "model.safetensors", f"no{odd}", code=1).err


def test_export(cli):
    cli("export", "model.safetensors", "model.onnx")
    x = np.zeros((2, 8, 8, 1), np.float32)
    x[0, 2], x[1, 4] = 130, 50
    (probabilities,) = onnxruntime.InferenceSession("model.onnx").run(None, {"input": x})
    np.testing.assert_allclose(probabilities, [softmax(130, 1), softmax(50, 2)], rtol=1e-5)
    assert "must end in .onnx" in cli("export", "model.safetensors", "model.safetensors", code=1).err


@pytest.mark.parametrize("command", [("eval", "photos"), ("predict", "photos"), ("export", "out.onnx")])
@pytest.mark.parametrize("file", ["missing.safetensors", "tiny.yaml", "photos"])
def test_a_file_that_is_no_model(cli, command, file):
    assert cli(command[0], file, command[1], code=1).err.startswith(f"error: {file}")
