"""What is called held out was never trained on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import minidnn as md
from minidnn.config import Config
from minidnn.runs import RunFolder, splits
from tests import released
from tests.cli.samples import class_folders
from tests.cli.test_train import train

pytestmark = pytest.mark.usefixtures("no_plots")


def files(run, split):
    """The names of the photos that `eval RUN --split SPLIT` measures."""
    return set(splits.for_evaluation(RunFolder(Path(run)), md.load(run), split).paths)


def add_photos(names, count=5):
    class_folders("more", names, count, seed=7)
    for file in Path("more").glob("*/*.png"):
        file.rename(Path("photos", file.parent.name, f"-{file.name}"))


@pytest.fixture
def run():
    class_folders("photos", ["a", "b"], count=30)
    return train("data.source=photos", "data.validation=0.2", "out=run").folder


def test_eval_keeps_the_split_when_photos_come_and_go(cli, run):
    held, trained = files(run, "validation"), sorted(files(run, "train"))
    assert (len(held), len(trained)) == (12, 48)
    Path(trained[0]).unlink()
    shutil.copy(trained[1], "photos/a/copy.png")
    add_photos(["a", "b"])
    assert files(run, "validation") == held
    Path(held.pop()).unlink()
    report = json.loads(cli("eval", run, "--json").out)
    assert (report["split"], report["samples"], report["trained_on"]) == ("validation", 11, 0)
    assert "not the data that run was trained on" in cli("train", "--resume", run, code=1).err


def test_eval_on_given_data_tells_or_leaves_out_what_was_trained_on(cli, run):
    assert "Split: all, 60 samples, of which the model was trained on 48" in cli("eval", run, "photos").out
    class_folders("split/train", ["a", "b"], count=2, seed=5)
    shutil.copytree("photos", "split/test")
    report = json.loads(cli("eval", run, "split", "--json").out)
    assert (report["split"], report["samples"], report["trained_on"]) == ("test", 12, 0)


def test_what_a_start_model_trained_on_stays_out_of_validation(cli, run):
    trained = files(run, "train")
    add_photos(["a", "b"])
    for number, start in enumerate([run, "next-0"]):
        train("data.source=photos", f"start.model={start}", f"seed={number + 1}", f"out=next-{number}")
        assert not files(f"next-{number}", "validation") & trained
        trained |= files(f"next-{number}", "train")
    shutil.rmtree(run)
    cli("train", "--resume", "next-0")


def test_a_damaged_split_file(cli, run):
    Path(run, "held-out.npy").write_bytes(b"junk")
    assert "held-out.npy: the file is damaged" in cli("eval", run, code=1).err


class TestFormat1:
    RUN = "classes-finished"

    @pytest.fixture(autouse=True)
    def old_runs(self, folder):
        released.unpack(folder)

    def validation_after(self, source="photos"):
        overrides = [f"start.model={self.RUN}", f"data.source={source}", "layers=null", "input=null", "seed=1"]
        config = Config.load("tiny.yaml", overrides)
        held = splits.drawn(config, config.start_model(), progress=False).validation
        return {Path(path).name for path in held.paths} if held else set()

    def test_a_run_whose_data_has_changed_is_refused(self, cli):
        Path("photos/flat/2.png").unlink()
        assert "not the data that classes-finished was trained on" in cli("eval", self.RUN, code=1).err
        Path(self.RUN, "last.safetensors").unlink()
        assert "give DATA" in cli("eval", self.RUN, code=1).err

    def test_its_folder_says_what_a_start_model_trained_on(self):
        held = {Path(path).name for path in files(self.RUN, "validation")}
        assert set() < self.validation_after() <= held
        Path("photos").rename("moved")
        assert set() < self.validation_after("moved") <= held

    def test_if_its_data_has_changed_all_of_that_counts_as_trained_on(self):
        add_photos(released.CLASSES)
        assert self.validation_after() == set()

    def test_a_run_that_seems_to_start_from_itself(self):
        with Path(self.RUN, "config.yaml").open("a") as config:
            config.write("start: {model: .}\n")
        assert len(self.validation_after()) == 6


def test_the_model_stores_how_its_images_were_fitted(run):
    assert md.load(run).image_fit == md.data.load("photos", (8, 8, 1)).image_fit
    assert np.isin(md.data.load("photos", (8, 8, 1), validation=0.2).train.hashes, md.load(run).trained_on).all()
