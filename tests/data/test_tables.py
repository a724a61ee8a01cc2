import shutil

import numpy as np
import pytest

from minidnn import data
from minidnn.errors import InputError
from tests.data.samples import SHAPE, noise, values, write_image, write_tree


@pytest.fixture
def table(tmp_path):
    """Writes a table, with "/" for a new line, beside images 0 to 3 whose pixels hold their number."""
    write_tree(tmp_path, *(f"train_images/{i}.png" for i in range(4)))

    def write(text, name="labels.csv"):
        (tmp_path / name).write_bytes(text.replace(" / ", "\n").encode())
        return tmp_path / name

    return write


def read(path, task=None, shape=SHAPE, **options):
    loaded = data.load(data.Source(path, **options), shape, task=task, validation=0)
    return loaded.task, loaded.outputs, loaded.train.y.tolist()


@pytest.mark.parametrize(
    "name", ["{}", "{}.png", "train_images/{}", "./train_images/{}.png", "train_images\\{}.PNG", "00{}"]
)
def test_names_with_or_without_their_suffix_and_folder(table, name):
    loaded = data.load(table("id,kind / " + " / ".join(f"{name.format(i)},{c}" for i, c in enumerate("baba"))), SHAPE)
    assert (loaded.classes, values(loaded.train), loaded.train.y.tolist()) == (("a", "b"), [0, 1, 2, 3], [1, 0, 1, 0])


def test_a_kaggle_download_is_read_as_a_folder_or_by_its_table(tmp_path, table, caplog):
    for i in range(4):
        write_image(tmp_path / f"test_images/{i}.png", 100 + i)
    table("image_id,label / 0,a / 1,a", "sample_submission.csv")
    table("image_id,camera / 0,x / 1,y", "test.csv")
    path = table("image_id,camera,label / 2,x,cat / 1,y,dog / 0,y,cat", "train.csv")
    for source in (path, tmp_path):
        loaded = data.load(source, SHAPE)
        assert (loaded.classes, values(loaded.train), loaded.test) == (("cat", "dog"), [2, 1, 0], None)
    assert loaded.passed_over == 6 and "test.csv is left out: it has no labels" in caplog.text
    table("label,image_id / dog,1", "test.csv")
    test = data.load(tmp_path, SHAPE).test
    assert (values(test), test.y.tolist()) == ([101], [1])
    assert values(data.load_split(tmp_path / "test.csv", SHAPE, classes=["cat", "dog"])) == [101]


def test_a_missing_file_is_named_with_its_row_and_no_other_stands_in(tmp_path, table):
    write_image(tmp_path / "test_images/7.png", 107)
    path = table("file,label / 0.png,a /  / 7.png,a / 1.png,b", "train.csv")
    with pytest.raises(InputError, match=r"1 of 3 image files.*\n.*train\.csv, row 4: there is no image '7\.png'"):
        data.load(path, SHAPE)
    loaded = data.load(data.Source(path, skip_bad=True), SHAPE)
    assert (values(loaded.train), loaded.train.y.tolist(), len(loaded.skipped)) == ([0, 1], [0, 1], 1)


def test_a_name_in_two_folders_needs_the_folder(tmp_path, table):
    shutil.copytree(tmp_path / "train_images", tmp_path / "masks")
    path = table("file,label / 0,a / 1,b")
    with pytest.raises(InputError, match=r"row 2: '0' could be .*masks/0\.png or .*data\.image_folder"):
        data.load(path, SHAPE)
    assert data.load(data.Source(path, image_folder="masks"), SHAPE).train.paths[0] == f"{tmp_path}/masks/0.png"


def test_images_spread_over_folders_that_are_no_classes(tmp_path, monkeypatch):
    write_tree(tmp_path, "images_part_1/x.jpg", "images_part_2/y.png", "images_part_2/z.png")
    (tmp_path / "metadata.csv").write_text("lesion_id,image_id,dx\nL1,z,mel\nL2,x,mel\nL3,y,nv\n")
    monkeypatch.chdir(tmp_path)
    assert read(".") == read("metadata.csv") == ("classes", ("mel", "nv"), [0, 0, 1])


def test_class_folders_win_over_a_table_unless_it_plainly_contradicts_them(tmp_path):
    write_tree(tmp_path, "north/1.png", "north/2.png", "south/3.png")
    (tmp_path / "sizes.csv").write_text("file,width\n1.png,4\n2.png,5\n")
    (tmp_path / "labels.csv").write_text("file,label\n1.png,0\n2.png,0\n3.png,1\n")
    assert read(tmp_path)[1] == ("north", "south")
    (tmp_path / "labels.csv").write_text("file,label\n1.png,cat\n2.png,dog\n3.png,cat\n")
    with pytest.raises(InputError, match="gives other labels than the folders"):
        read(tmp_path)


SEVERAL = ("labels", ("rain", "sun"), [[1, 1], [0, 1], [1, 0]])


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("file,x / 0,10 / 1,2.0 / 2,10 / 3,2", {}, ("classes", ("2", "10"), [1, 0, 1, 0])),
        ("file,x / 0,hot dog / 1,dog / 2,sea dog", {}, ("classes", ("dog", "hot dog", "sea dog"), [1, 0, 2])),
        ("file,a,b / 0,1,0 / 1,0,1", {}, ("classes", ("a", "b"), [0, 1])),
        ("photo,2023 / 0,a / 1,b", {}, ("classes", ("a", "b"), [0, 1])),
        ("id,2023 / 0.png,1.5 / 1.png,2", {}, ("numbers", ("2023",), [[1.5], [2]])),
        ("0,cat / 1,dog", {}, ("classes", ("cat", "dog"), [0, 1])),
        ("0.png,cat / 1.png,dog", {}, ("classes", ("cat", "dog"), [0, 1])),
        (",file,label,label_name / 0,3.png,1,b / 1,2.png,0,a", {}, ("classes", ("0", "1"), [1, 0])),
        ("age,id / 3,0 / 2,1", {"task": "numbers"}, ("numbers", ("age",), [[3], [2]])),
        ("file,weight / 0,1.5 / 1,-2", {}, ("numbers", ("weight",), [[1.5], [-2]])),
        ("file,age / 0,23 / 1,61 / 2,40", {}, ("numbers", ("age",), [[23], [61], [40]])),
        ("file;price / 0;1.200,5 € / 1;3 €", {}, ("numbers", ("price",), [[1200.5], [3]])),
        ('file,price / 0,"$1,200.5" / 1,$3', {}, ("numbers", ("price",), [[1200.5], [3]])),
        ("file,stars / 0,1 / 1,2", {"task": "numbers"}, ("numbers", ("stars",), [[1], [2]])),
        ("file,x,z,by / 0,1,2,me / 1,3,4,me", {"label_columns": ["z", "X"]}, ("numbers", ("z", "x"), [[2, 1], [4, 3]])),
        ("file,rain,sun / 0,1,1 / 1,0,1 / 2,1,0", {}, SEVERAL),
        ("file,rain,sun,by / 0,TRUE,yes,me / 1,FALSE,1,me / 2,1.0,No,me", {"ignore_columns": "by"}, SEVERAL),
        ("file,x / 0,sun rain / 1,sun / 2,rain", {}, SEVERAL),
        ("file,x / 0,sun|rain / 1,sun / 2,rain", {}, SEVERAL),
        ('file,x / 0,"sun, rain" / 1,sun / 2,rain', {}, SEVERAL),
        ("file,x / 0,\"['sun', 'rain']\" / 1,['sun'] / 2,['rain']", {}, SEVERAL),
        ("file,x / 0,sun+rain / 1,sun / 2,rain", {"label_separator": "+"}, SEVERAL),
        ("file,x / 0,sun / 1,sun / 0,rain / 2,rain", {"task": "labels"}, SEVERAL),
        ("file,tags / 0,sun rain / 1, / 2,rain", {}, ("labels", ("rain", "sun"), [[1, 1], [0, 0], [1, 0]])),
        ("file,ill / 0,1 / 1,0", {"task": "labels"}, ("labels", ("ill",), [[1], [0]])),
    ],
)
def test_what_the_labels_are(table, text, options, expected):
    assert read(table(text), **options) == expected


def test_a_table_is_described_without_decoding_and_matched_to_a_model_by_name(tmp_path, table):
    path = table("file,rain,sun / 0,1,1 / 1,0,1")
    assert data.load_split(path, SHAPE, classes=["sun", "rain"]).y.tolist() == [[1, 1], [1, 0]]
    with pytest.raises(InputError, match="no column for 'snow', which the model has"):
        data.load_split(path, SHAPE, classes=["sun", "rain", "snow"])
    (tmp_path / "train_images/0.png").write_bytes(b"")
    assert data.describe(path) == ("labels", ("rain", "sun"))


@pytest.mark.parametrize(
    "text",
    [
        "﻿file,weight\r\n0,1.5\r\n1,20\r\n",
        "sep=;\nfile;weight\n0;1,5\n1;20\n",
        "file\tweight\r0\t1.5\r1\t20",
        'Weights of May,,\n,,\nFile , weight,\n"0", 1.50 ,\n,,\n1,2E+01,\n,,\n',
        "file,weight,Notes\n0,1.5,checked\n1,20\n",
        "file,weight\n0,1.5\nfile,weight\n1,20\n",
    ],
)
def test_forms_that_spreadsheets_save(table, text):
    assert read(table(text)) == ("numbers", ("weight",), [[1.5], [20]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,colour,size / 0,red,big / 1,blue,small", "which of 'colour', 'size' is to be predicted"),
        ("left,right,label / 0.png,1.png,a / 2.png,3.png,b", "which of 'left', 'right' names the images"),
        ("file,label / 0,a / 1, / 2,b", "row 3, column 'label': the cell is empty"),
        ("file,label / 0,a / 1,#N/A / 2,b", "row 3, column 'label': '#N/A' is no label"),
        ("file,x / 0,1.5 / 1,2.5 / 2,heavy", "row 4, column 'x': 'heavy' is not a number"),
        ('file,x / 0,"1,234" / 1,7', "row 2, column 'x': cannot tell what number '1,234' is"),
        ("file,label / 0,a / 1,b,c / 2,b", "row 3: it has 3 cells, but the table has 2 columns"),
        ('file,label / 0,a / 1,"b / 2,b', "row 3: its quotes do not pair up"),
        ("file;x / 0;1.234 / 1;7", "row 2, column 'x': cannot tell what number '1.234' is"),
        ("file,a,b / 0,0,1 / 1,1,? / 2,1,1 / 3,0,0 / 3,0,0", r"row 3, column 'b': '\?' is not 0 or 1"),
        ("file,x,x / 0,a,b", "two columns are named 'x'"),
        ("file,label / x.png,a / y.png,b", r"row 2: neither 'x\.png' nor any other image"),
        ("file,label,split / 0,a,train / 1,b,later", "row 3: 'later' is not train, val or test"),
        ("file,target / " + " / ".join(f"0,{i}" for i in range(30)), "could be classes or a quantity"),
        ("a,b,label / 1,2,x / 3,n,y", "row 3, column 'b': 'n' is not a number.*data.ignore_columns"),
        ("file,label", "no rows below its header"),
        ("", "found no table"),
    ],
)
def test_a_table_that_is_ambiguous_or_wrong_says_where(table, text, message):
    with pytest.raises(InputError, match=message):
        data.load(table(text))


def test_another_encoding_and_an_unknown_column_are_named(table):
    path = table("file,label / 0,é / 1,b")
    with pytest.raises(InputError, match=r"no column 'lable' \(data\.label_columns\); did you mean 'label'"):
        read(path, label_columns="lable")
    path.write_bytes(path.read_text(encoding="utf-8").encode("cp1252"))
    with pytest.raises(InputError, match="save it as 'CSV UTF-8'"):
        read(path)


@pytest.mark.parametrize("column", ["split,train,Train,val,valid", "is_valid,False,False,True,True"])
def test_a_column_of_splits(table, column):
    rows = zip(["file,x", "0,a", "1,b", "2,b", "3,a"], column.split(","), strict=True)
    loaded = data.load(table(" / ".join(map(",".join, rows))), SHAPE)
    assert (values(loaded.train), values(loaded.validation), loaded.validation.y.tolist()) == ([0, 1], [2, 3], [1, 0])


def test_one_table_for_the_images_of_several_split_folders(tmp_path, table):
    write_image(tmp_path / "test_images/9.png", 9)
    loaded = data.load(table("file,x / 0,a / 9,b / 1,b"), SHAPE)
    assert (values(loaded.train), values(loaded.test)) == ([0, 1], [9])


def test_a_table_in_each_split_folder(tmp_path):
    write_tree(tmp_path, "train/0.png", "train/1.png", "valid/0.png")
    (tmp_path / "train/metadata.csv").write_text("file_name,label\n0.png,a\n1.png,b\n")
    (tmp_path / "valid/metadata.csv").write_text("file_name,label\n0.png,b\n")
    validation = data.load(tmp_path, SHAPE).validation
    assert (values(validation), validation.y.tolist()) == ([2], [1])


@pytest.mark.parametrize("label", ["label", "which", None])
def test_rows_of_pixels(tmp_path, label):
    x, y = noise(5, 9, 9, 1), [3, 1, 3, 1, 1]
    x[:, -1, -1] = 0
    header = ",".join([label, *(f"pixel{i}" for i in range(81))]) if label else ""
    np.savetxt(tmp_path / "train.csv", np.column_stack([y, x.reshape(5, -1)]), "%d", ",", header=header, comments="")
    loaded = data.load(tmp_path, (9, 9, 3))
    np.testing.assert_array_equal(loaded.train.x, x, strict=True)
    assert (loaded.classes, loaded.train.y.tolist()) == (("1", "3"), [1, 0, 1, 0, 0])


def test_rows_of_features_keep_their_digits_and_lose_their_identifiers(tmp_path, caplog):
    path = tmp_path / "t.csv"
    path.write_text("Id;time;Species;size;set\n1;1700000001;b;0,5;train\n2;1700000002;a;2;train\n3;7;a;1;test\n")
    loaded = data.load(path, (2,))
    assert (loaded.train.x.tolist(), loaded.test.x.tolist()) == ([[1700000001, 0.5], [1700000002, 2]], [[7, 1]])
    assert loaded.train.y.tolist() == [1, 0] and "identifier: 'Id'" in caplog.text


def test_class_folders_are_read_beside_a_table_about_something_else(tmp_path):
    write_tree(tmp_path, "cat_images/1.png", "dog_images/1.png")
    (tmp_path / "results.csv").write_text("epoch,loss\n1,0.5\n")
    assert read(tmp_path)[1] == ("cat_images", "dog_images")


@pytest.mark.parametrize("text", ['a,b,y\n0.5,"1,400",p\n1,7,q\n', "a;b;y\n0,5;1.400;p\n1;7;q\n"])
def test_one_columns_decimals_show_what_anothers_thousands_are(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    assert data.load(tmp_path / "t.csv").train.x.tolist() == [[0.5, 1400], [1, 7]]


def test_features_are_matched_by_name_in_a_table_that_has_them_in_another_order(tmp_path):
    (tmp_path / "first.csv").write_text("a,b,label\n1,2,p\n3,4,q\n")
    (tmp_path / "later.csv").write_text("b,new,label,a\n6,0,p,5\n")
    source = data.Source(tmp_path / "later.csv", feature_columns=data.load(tmp_path / "first.csv").features)
    assert data.load_split(source, (2,)).x.tolist() == [[5, 6]]
