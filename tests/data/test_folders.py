import unicodedata

import numpy as np
import pytest

from minidnn import data
from minidnn.errors import InputError
from tests.data.samples import SHAPE, values, write_image, write_tree


def test_class_folders_alone_are_training_data(tmp_path):
    loaded = data.load(write_tree(tmp_path, "b/1.png", "a/1.png", "a/deeper/2.png"), SHAPE)
    assert loaded.classes == ("a", "b")
    assert (values(loaded.train), loaded.train.y.tolist()) == ([1, 2, 0], [0, 0, 1])
    assert loaded.train.paths[2] == str(tmp_path / "b/1.png")
    assert loaded.validation is None and loaded.test is None


@pytest.mark.parametrize(
    "names",
    [
        "train val test",
        "Train VALID Test",
        "training Validation testing",
        "seg_train val2017 test_set",
        "trainset valset testset",
        "trainingSet ValData TESTIMAGES",
        "seg_train/seg_train seg_val/images seg_test/seg_test",
        "test_data/train test_data/val test_data/test",
        "archive/set/train archive/set/val archive/set/test",
    ],
)
def test_splits_are_found_and_labels_map_by_name(tmp_path, names):
    train, val, test = names.split()
    write_tree(tmp_path, *(f"{train}/{c}/1.png" for c in "abc"), f"{val}/a/1.png", f"{val}/c/1.png", f"{test}/b/1.png")
    loaded = data.load(tmp_path, SHAPE)
    assert (values(loaded.validation), loaded.validation.y.tolist()) == ([3, 4], [0, 2])
    assert (values(loaded.test), loaded.test.y.tolist()) == ([5], [1])


def test_a_class_called_train_is_a_class(tmp_path):
    assert data.load(write_tree(tmp_path, "bus/1.png", "train/1.png"), SHAPE).classes == ("bus", "train")
    assert data.count_classes(write_tree(tmp_path / "rail", "slow_train/1.png", "fast_train/1.png")) == 2


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("train/a/1.png train/b/1.png val/zebra/1.png", "val: the training split has no class 'zebra'"),
        ("train/a/1.png train/b/1.png val/a/1.png valid/a/1.png", "both the validation split"),
        ("train/cat.1.png test/1.png", "train: its images have no classes"),
        ("train/steam/1.png bus/1.png", "could be a split, or a class"),
        ("cat/train/1.png cat/test/1.png dog/train/1.png", "cat holds splits"),
        ("train_images/1.png test_images/1.png", "train_images: its images have no classes"),
        ("seg_train/1.png seg_test/1.png extra/1.png", "seg_train: its images have no classes"),
        ("learn/a/1.png learn/b/1.png check/a/1.png check/b/1.png", "'check', 'learn' could be splits or classes"),
        ("1.png", "its images have no classes"),
        ("a/1.png a/2.png", "only one class, 'a'"),
        ("test/a/1.png test/b/1.png", "no train split, only test"),
        ("", "found no labelled data"),
    ],
)
def test_layouts_that_cannot_train_say_why(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        data.load(write_tree(tmp_path, *files.split()), SHAPE)


@pytest.mark.parametrize("source", ["mnsit", ""])
def test_an_unknown_source_lists_the_names(source):
    with pytest.raises(InputError, match="none of mnist, fashion-mnist"):
        data.load(source)


def test_names_are_kept_as_text_in_natural_order(tmp_path, capsys):
    names = ("0", "1", "2", "10", "$x off", "=1+1", "[red]", "café", "Dog 9", "dog 10", "no")
    root = write_tree(tmp_path / "[" / "b]", *(f"{name}/1.png" for name in names))
    assert data.load(root, SHAPE, progress=True).classes == names
    assert str(root) in capsys.readouterr().err


def test_accents_match_however_the_file_system_stores_them(tmp_path):
    write_tree(tmp_path, "train/a/1.png", "train/é/1.png", f"val/{unicodedata.normalize('NFD', 'é')}/1.png")
    assert data.load(tmp_path, SHAPE).validation.y.tolist() == [1]


def test_clutter_is_neither_a_class_nor_an_image(tmp_path):
    write_tree(tmp_path, "a/1.png", "b/1.png", ".ipynb_checkpoints/1.png", "a/.ipynb_checkpoints/1.png")
    write_tree(tmp_path, "__MACOSX/a/1.png", "runs/first/curves.png")
    for name in "a/._1.png a/.DS_Store b/Thumbs.db README.md runs/first/config.yaml runs/first/metrics.csv".split():  # noqa: SIM905
        (tmp_path / name).write_text("clutter")
    loaded = data.load(tmp_path, SHAPE)
    assert (loaded.classes, values(loaded.train)) == (("a", "b"), [0, 1])


def test_images_that_are_left_out_are_reported(tmp_path, caplog):
    write_tree(tmp_path, "train/a/1.png", "train/b/1.png", "train/stray.png", "test/1.png", "extra/1.png")
    (tmp_path / "train/\x1b[2Jempty").mkdir()
    loaded = data.load(tmp_path, SHAPE)
    assert (loaded.classes, loaded.test) == (("a", "b"), None)
    for words in ("extra is left out", "test is left out", "in no class folder", r"\x1b[2Jempty is not a class"):
        assert words in caplog.text


@pytest.mark.parametrize("options", [{"shape": 4}, {"shape": (4, 4.5, 3)}, {"validation": "0.5"}, {"seed": -1}])
def test_wrong_arguments_are_named(tmp_path, options):
    write_tree(tmp_path, "a/1.png", "a/2.png", "b/1.png", "b/2.png")
    with pytest.raises(InputError, match=f"{next(iter(options))} must be"):
        data.load(tmp_path, **{"validation": 0.5, **options})


def test_data_that_is_not_split_is_evaluated_whole(tmp_path):
    whole = data.load_split(write_tree(tmp_path, "a/1.png", "b/1.png"))
    assert (whole.name, len(whole)) == ("all", 2)


def test_links_are_followed_but_not_in_circles(tmp_path):
    write_tree(tmp_path, "set/a/1.png", "elsewhere/1.png")
    (tmp_path / "set/b").symlink_to(tmp_path / "elsewhere")
    assert values(data.load(tmp_path / "set", SHAPE).train) == [0, 1]
    (tmp_path / "set/a/up").symlink_to(tmp_path / "set")
    with pytest.raises(InputError, match="up is a link to a folder that contains it"):
        data.load(tmp_path / "set", SHAPE)


def test_all_bad_files_of_all_splits_are_listed(tmp_path):
    write_tree(tmp_path, "train/a/1.png", "train/b/1.png", "test/a/1.png")
    half = write_image(tmp_path / "train/a/half.jpg", size=(200, 200))
    half.write_bytes(half.read_bytes()[:900])
    (tmp_path / "test/a/empty.png").touch()
    (tmp_path / "train/b/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    (tmp_path / "train/b/link.png").symlink_to("nowhere")
    for _ in range(2):  # The cache must not hide them the second time.
        with pytest.raises(InputError, match="4 of 7 image files") as caught:
            data.load(tmp_path, SHAPE)
        for line in ("half.jpg: image file is truncated", "empty.png: the file is empty", "phone.HEIC: ", "link.png: "):
            assert line in str(caught.value)


def test_without_a_shape_images_must_agree(tmp_path):
    for name in "ab":
        write_image(tmp_path / name / "1.png", size=(5, 3))
    assert data.load(tmp_path).train.x.shape == (2, 3, 5, 3)
    write_image(tmp_path / "b/2.png")
    with pytest.raises(InputError, match=r"is 3x5 but .*2\.png is 4x4; give a shape"):
        data.load(tmp_path)


def test_evaluation_reads_one_split_and_maps_it_onto_a_model(tmp_path):
    write_tree(tmp_path, "train/a/1.png", "train/b/1.png", "train/c/1.png", "test/a/1.png", "test/c/1.png")
    (tmp_path / "train/a/bad.png").touch()
    split = data.load_split(tmp_path, SHAPE, classes=["c", "b", "a"])
    assert (split.name, values(split), split.y.tolist()) == ("test", [3, 4], [2, 0])
    assert data.load_split(tmp_path, SHAPE).y.tolist() == [0, 2]
    assert data.count_classes(tmp_path) == 3
    with pytest.raises(InputError, match="the model has no class 'c'"):
        data.load_split(tmp_path, SHAPE, classes=["a", "b"])
    with pytest.raises(InputError, match="no validation split"):
        data.load_split(tmp_path, SHAPE, split="val")


def test_loose_files_and_folders_are_found_in_order(tmp_path):
    write_tree(tmp_path, "f/10.png", "f/9.png", "f/sub/1.png", "f/.hidden.png", "one.png")
    found = data.find_images([tmp_path / "one.png", str(tmp_path / "f")])
    assert found == [str(tmp_path / name) for name in ("one.png", "f/9.png", "f/10.png", "f/sub/1.png")]
    with pytest.raises(InputError, match="gone: no such file"):
        data.find_images([tmp_path / "gone"])
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="empty: no images"):
        data.find_images([tmp_path / "empty"])


def test_a_validation_split_keeps_images_labels_and_paths_together(tmp_path):
    write_tree(tmp_path, *(f"{'ab'[i // 10]}/{i}.png" for i in range(20)))
    loaded = data.load(tmp_path, SHAPE)
    assert loaded.validation.y.tolist() == [0, 1]
    for split in (loaded.train, loaded.validation):
        assert isinstance(split.x, data.Rows)
        assert split.paths == tuple(str(tmp_path / f"{'ab'[i // 10]}/{i}.png") for i in values(split))
        np.testing.assert_array_equal(split.y, np.array(values(split)) // 10)


def test_classes_that_hold_the_same_folders_train_once_they_are_in_a_split(tmp_path):
    write_tree(tmp_path / "train", "cat/in/1.png", "cat/out/1.png", "dog/in/1.png", "dog/out/1.png")
    assert data.load(tmp_path, SHAPE).classes == ("cat", "dog")
    assert data.load(tmp_path / "train", SHAPE, format_1=True).classes == ("cat", "dog")


def test_an_unlabelled_test_folder_is_left_out_however_it_is_wrapped(tmp_path):
    write_tree(tmp_path, "trainingSet/trainingSet/0/1.png", "trainingSet/trainingSet/1/1.png", "testSet/testSet/1.png")
    (tmp_path / "notes.txt").touch()
    loaded = data.load(tmp_path, SHAPE)
    assert (loaded.classes, loaded.test, loaded.passed_over) == (("0", "1"), None, 2)


@pytest.mark.parametrize("where", ["flowers", "backup/flowers", "rose/old"])
def test_a_copy_of_the_set_inside_it_is_left_out(tmp_path, caplog, where):
    for root in (tmp_path, tmp_path / where):
        write_tree(root, "daisy/1.png", "rose/1.png")
    loaded = data.load(tmp_path, SHAPE)
    assert (loaded.classes, values(loaded.train), loaded.passed_over) == (("daisy", "rose"), [0, 1], 2)
    assert f"{where} looks like a copy" in caplog.text


def test_a_folder_of_all_the_pictures_is_no_class(tmp_path):
    write_tree(tmp_path, *(f"{'ab'[i % 2]}/{i}.png" for i in range(6)))
    write_tree(tmp_path, *(f"all/{i}.png" for i in range(6)))
    with pytest.raises(InputError, match="the class 'all' is a copy of the others"):
        data.load(tmp_path, SHAPE)


@pytest.mark.parametrize("link", ["train/c", "train/st.bernard", "val", "train/a/more"])
def test_a_link_to_a_folder_that_is_gone_is_an_error(tmp_path, link):
    write_tree(tmp_path, "train/a/1.png", "train/b/1.png")
    (tmp_path / link).symlink_to("unplugged")
    with pytest.raises(InputError, match=f"{link} is a link to a folder that is not there"):
        data.load(tmp_path, SHAPE)


def test_going_on_without_the_bad_files(tmp_path, caplog):
    write_tree(tmp_path, "a/1.png", "a/3.png", "b/1.png")
    (tmp_path / "a/2.png").touch()
    with pytest.raises(InputError, match=r"data\.skip_bad=true"):
        data.load(tmp_path, SHAPE)
    source = data.Source(tmp_path, skip_bad=True)
    loaded = data.load(source, SHAPE)
    assert (values(loaded.train), loaded.train.y.tolist()) == ([0, 1, 2], [0, 0, 1])
    assert loaded.skipped == (f"{tmp_path}/a/2.png: the file is empty",) and loaded.skipped[0] in caplog.text
    assert data.load_split(source, SHAPE).paths == loaded.train.paths
    (tmp_path / "b/1.png").write_bytes(b"")
    with pytest.raises(InputError, match="no image of 'b' can be read"):
        data.load(source, SHAPE)
