import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from minidnn import data
from minidnn.data import images
from minidnn.errors import InputError
from tests.data.samples import SHAPE, values, write_image, write_tree


@pytest.fixture
def root(tmp_path):
    return write_tree(tmp_path / "set", "a/0.bmp", "a/1.bmp", "b/2.bmp")


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that have been decoded."""
    names, fit_picture = [], images.fit_picture

    def spy(path, *how):
        names.append(Path(path).name)
        return fit_picture(path, *how)

    monkeypatch.setattr(images, "fit_picture", spy)
    return names


def load_in_a_process(root, before=""):
    code = f"from minidnn import data\n{before}\nprint(data.load({str(root)!r}, (64, 64, 3)).fingerprint)"
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_images_are_decoded_once_into_a_read_only_map(root, decoded):
    first, second = data.load(root, SHAPE), data.load(root, SHAPE)
    assert sorted(decoded) == ["0.bmp", "1.bmp", "2.bmp"]
    for x in (first.train.x, second.train.x):
        assert isinstance(x, np.memmap) and not x.flags.writeable
    assert values(second.train) == [0, 1, 2]
    assert data.load(root, (2, 3, 1)).train.x.shape == (3, 2, 3, 1)


def test_only_their_owner_can_read_the_decoded_images(root, cache):
    data.load(root, SHAPE)
    assert (cache / "decoded").stat().st_mode & 0o077 == 0


def test_added_removed_and_edited_files_are_seen_and_only_they_are_decoded(root, decoded, cache):
    before = data.load(root, SHAPE)
    decoded.clear()
    (root / "a/0.bmp").unlink()
    write_image(root / "b/3.bmp", 3)
    status = (root / "b/2.bmp").stat()
    time.sleep(0.02)  # One tick of the file system's clock.
    write_image(root / "b/2.bmp", 99)
    os.utime(root / "b/2.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))  # The same size and time, as `cp -p` can.
    after = data.load(root, SHAPE)
    assert (values(after.train), sorted(decoded)) == ([1, 99, 3], ["2.bmp", "3.bmp"])
    assert values(before.train) == [0, 1, 2]
    assert len(list(cache.rglob("*.rows"))) == 1


def test_a_bad_file_does_not_cost_the_work_on_the_good_ones(root, decoded):
    (root / "a/bad.png").touch()
    with pytest.raises(InputError, match=r"bad\.png"):
        data.load(root, SHAPE)
    (root / "a/bad.png").unlink()
    assert values(data.load(root, SHAPE).train) == [0, 1, 2]
    assert len(decoded) == 4


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_keeps_what_has_been_decoded(root, decoded, monkeypatch):
    in_parallel = images.in_parallel

    def interrupted(make, items):
        for item in items:
            if item.endswith("2.bmp"):
                signal.raise_signal(signal.SIGINT)
            yield from in_parallel(make, [item])

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(images, "in_parallel", interrupted)
        data.load(root, SHAPE)
    decoded.clear()
    assert values(data.load(root, SHAPE).train) == [0, 1, 2]
    assert decoded == ["2.bmp"]


def test_the_fingerprint_follows_content_and_not_place(root, tmp_path):
    seen = [data.load(root, SHAPE).fingerprint]
    assert data.load(shutil.copytree(root, tmp_path / "copy"), SHAPE).fingerprint == seen[0]
    for change in (
        lambda: write_image(root / "a/0.bmp", 7, size=(5, 5)),
        lambda: (root / "a/1.bmp").rename(root / "b/1.bmp"),
        lambda: (root / "b").rename(root / "c"),
    ):
        change()
        seen.append(data.load(root, SHAPE).fingerprint)
    assert len(set(seen)) == 4


@pytest.mark.parametrize("size", [0, 64, 100])
def test_a_cut_entry_is_made_again(root, cache, size):
    data.load(root, SHAPE)
    os.truncate(next(cache.rglob("*.rows")), size)
    assert values(data.load(root, SHAPE).train) == [0, 1, 2]


def test_processes_that_start_together_decode_once(root):
    slow = (
        "import sys, time; read = data.images.fit_picture\n"
        "data.images.fit_picture = lambda *a: (sys.stderr.write('+'), time.sleep(0.1), read(*a))[2]"
    )
    results = [process.communicate() for process in [load_in_a_process(root, slow) for _ in range(3)]]
    assert {out.strip() for out, _ in results} == {data.load(root, (64, 64, 3)).fingerprint}
    assert "".join(err for _, err in results) == "+++"


def test_a_write_that_fails_leaves_the_old_entry_and_nothing_else(root, cache, decoded):
    data.load(root, (64, 64, 3))
    files = sorted(cache.rglob("*"))
    write_image(root / "b/3.bmp", 3)
    limited = load_in_a_process(root, "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000))")
    assert "InputError: cannot keep decoded images" in limited.communicate()[1]
    assert sorted(cache.rglob("*")) == files
    assert values(data.load(root, (64, 64, 3)).train) == [0, 1, 2, 3]
    assert len(decoded) == 4


def test_too_little_room_is_reported_before_decoding(root, decoded, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=10))
    with pytest.raises(InputError, match="are free; set MINIDNN_CACHE"):
        data.load(root, SHAPE)
    assert not decoded


def test_old_entries_and_leftovers_are_removed(root, cache, monkeypatch):
    monkeypatch.setattr("minidnn.data.cache.MAX_BYTES", 3500)
    (cache / "decoded").mkdir()
    hours = {
        f".{'a' * 32}.rows.01234567.partial": 0,
        f"{'b' * 32}.rows": 2,
        f".{'c' * 32}.rows.01234567.partial": 3,
        f"{'d' * 32}.rows": 4,
        f"{'e' * 32}.rows": 1000,
    }
    users_own = dict.fromkeys(["frame001.png", "mine.rows", "download.partial"], 1000)
    for name, age in (hours | users_own).items():
        (cache / "decoded" / name).write_bytes(bytes(1000))
        os.utime(cache / "decoded" / name, (time.time() - 3600 * age,) * 2)
    data.load(root, SHAPE)
    assert [name for name in hours | users_own if (cache / "decoded" / name).exists()] == [*list(hours)[:2], *users_own]


def test_any_zeroed_part_of_an_entry_is_noticed_and_only_its_row_is_decoded_again(tmp_path, cache, decoded):
    for value in (1, 2, 3):
        write_image(tmp_path / f"{value % 2}/{value}.bmp", value)
    first = data.load(tmp_path, SHAPE)
    expected = first.fingerprint, first.trained_on.tolist()
    (entry,) = cache.rglob("*.rows")
    for start in range(0, entry.stat().st_size, 8):
        with entry.open("r+b") as file:
            file.seek(start)
            file.write(bytes(8))
        decoded.clear()
        again = data.load(tmp_path, SHAPE)
        assert (again.fingerprint, again.trained_on.tolist()) == expected
        assert len(decoded) == 1


def test_a_file_that_stays_bad_does_not_cost_a_new_entry(root, cache):
    (root / "a/bad.bmp").touch()
    source = data.Source(root, skip_bad=True)
    data.load(source, SHAPE)
    (entry,) = cache.rglob("*.rows")
    inode = entry.stat().st_ino
    assert values(data.load(source, SHAPE).train) == [0, 1, 2]
    assert entry.stat().st_ino == inode
    write_image(root / "a/bad.bmp", 9)
    assert values(data.load(source, SHAPE).train) == [0, 1, 9, 2]
