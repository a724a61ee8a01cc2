import io
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

from minidnn import data
from minidnn.data import archives
from minidnn.errors import InputError
from tests.data.samples import SHAPE, noise, values, write_idx, write_tree


def pack(folder, kind="zip"):
    """An archive that holds the folder itself, which is then gone."""
    path = Path(shutil.make_archive(folder, kind, folder.parent, folder.name))
    shutil.rmtree(folder)
    return path


def write_tar(path, *members):
    with tarfile.open(path, "w") as archive:
        for name, facts in members:
            member = tarfile.TarInfo(name)
            for fact, value in facts.items():
                setattr(member, fact, value)
            archive.addfile(member, io.BytesIO(bytes(member.size)))
    return path


@pytest.fixture
def photos(tmp_path):
    return write_tree(tmp_path / "photos", "train/a/1.png", "train/é/1.png", "test/é/1.png")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_gives_what_its_folder_does(photos, kind):
    expected = data.load(photos, SHAPE).fingerprint
    assert data.load(pack(photos, kind), SHAPE).fingerprint == expected


@pytest.mark.parametrize("content", ["idx", "npz", "table", "features"])
def test_anything_that_is_read_can_be_packed(tmp_path, content):
    folder = tmp_path / "set"
    folder.mkdir()
    if content == "idx":
        write_idx(folder, noise(2, 4, 4), [0, 1])
    elif content == "npz":
        np.savez(folder / "set.npz", x=noise(2, 4, 4), y=[0, 1])
    else:
        column = "file" if content == "table" and write_tree(folder, "images/5.png", "images/6.png") else "size"
        (folder / "train.csv").write_text(f"{column},label\n5,a\n6,b\n")
    expected = data.load(folder).fingerprint
    assert data.load(pack(folder)).fingerprint == expected


def test_a_table_can_name_the_images_of_an_archive(tmp_path):
    archive = pack(write_tree(tmp_path / "images", "5.png", "6.png"))
    (tmp_path / "labels.csv").write_text("id,label\n6,a\n5,b\n")
    assert values(data.load(data.Source(tmp_path / "labels.csv", image_folder=archive)).train) == [1, 0]


def test_it_is_unpacked_once_and_again_when_either_side_changes(photos, capsys):
    path = pack(photos)

    def unpacks():
        return data.load(path, SHAPE, progress=True), "Unpacking" in capsys.readouterr().err

    (first, before), (_, again) = unpacks(), unpacks()
    assert (before, again) == (True, False)
    Path(first.test.paths[0]).unlink()
    assert unpacks()[0].fingerprint == first.fingerprint
    pack(write_tree(photos, "x/1.png", "y/1.png"))
    assert unpacks()[0].classes == ("x", "y")


def test_only_the_caches_own_old_folders_are_removed(photos, cache):
    entries = cache / "unpacked"
    for name in ("a" * 32, "b" * 32, "mine"):
        (entries / name).mkdir(parents=True)
        os.utime(entries / name, (0, 0))
    (entries / f"{'a' * 32}.lock").touch()
    data.load(pack(photos), SHAPE)
    assert [(entries / name).exists() for name in ("a" * 32, "b" * 32, "mine")] == [False, True, True]


def test_nothing_is_written_outside_the_cache(tmp_path, cache):
    outside = tmp_path / "outside"
    outside.mkdir()
    up = os.path.relpath(outside, cache / "unpacked/entry/name")
    with zipfile.ZipFile(tmp_path / "up.zip", "w") as archive:
        archive.writestr(f"{up}/a.png", "x")
    link = {"type": tarfile.SYMTYPE, "linkname": str(outside)}
    for path, message in [
        (tmp_path / "up.zip", "leads out of the archive"),
        (write_tar(tmp_path / "up.tar", (f"{up}/a.png", {"size": 1})), "leads out of the archive"),
        (write_tar(tmp_path / "link.tar", ("a", link), ("a/a.png", {"size": 1})), "not a file in the archive"),
        (write_tar(tmp_path / "root.tar", (f"{outside}/a.png", {"size": 1})), "root.tar: "),
    ]:
        with pytest.raises(InputError, match=message):
            data.load(path, SHAPE)
    assert not list(outside.iterdir())


def test_links_between_an_archives_own_files_are_followed(photos):
    os.link(photos / "train/a/1.png", photos / "train/a/2.png")
    (photos / "train/é/2.png").symlink_to("1.png")
    assert values(data.load(pack(photos, "tar"), SHAPE).train) == [0, 0, 1, 1]


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_one_that_unpacks_past_the_limit_is_refused_before_its_file_is_written(photos, cache, monkeypatch, kind):
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 1 << 20)
    written, write = [], archives.Unpacker.write
    monkeypatch.setattr(archives.Unpacker, "write", lambda *given: (written.append(given[1]), write(*given)))
    (photos / "zeros").write_bytes(bytes(2 << 20))
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        data.load(pack(photos, kind), SHAPE)
    assert "photos/zeros" not in written and not list(cache.rglob("*.png"))


def test_a_tar_archive_that_is_cut_between_two_files_is_refused(photos):
    path = pack(photos, "tar")
    with tarfile.open(path) as archive:
        last = archive.getmembers()[-1].offset
    os.truncate(path, last)
    with pytest.raises(InputError, match="cut short"):
        data.load(path, SHAPE)


def test_an_archive_in_an_archive_is_refused(photos, tmp_path):
    (tmp_path / "outer").mkdir()
    shutil.move(pack(photos), tmp_path / "outer")
    with pytest.raises(InputError, match=r"it holds another archive, photos\.zip"):
        data.load(pack(tmp_path / "outer"), SHAPE)


def test_a_zip_whose_size_cannot_be_held_to_its_index_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a/1.png", "x")
    with pytest.raises(InputError, match="unpack it yourself"):
        data.load(tmp_path / "set.zip")
