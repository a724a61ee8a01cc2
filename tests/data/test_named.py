"""Named sets. Downloads go to a server on the loopback interface, never to the real addresses."""

import hashlib
import runpy
import shutil
import subprocess
import sys
import tarfile
import threading
from dataclasses import replace
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import numpy as np
import pytest

from minidnn import data
from minidnn.data.named import SETS
from minidnn.errors import InputError
from tests.data.samples import cifar_bytes, noise, write_idx

X = noise(2, 28, 28)


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Serves a tiny version of every named set, and points the names at it."""
    served, requests = tmp_path / "served", []
    served.mkdir()
    for split in ("train", "t10k"):
        write_idx(served, X, [9, 0], split, suffix=".gz")
    for name, content in (
        ("cifar10", lambda member: cifar_bytes(noise(2, 32, 32, 3), [9, 0])),
        ("stl10", lambda member: bytes([10, 1]) if "_y" in member else bytes(2 * 96 * 96 * 3)),
    ):
        with tarfile.open(served / next(iter(SETS[name].downloads)), "w:gz") as archive:
            for member in (*SETS[name].members, "unlabeled_X.bin"):
                (tmp_path / "member").write_bytes(content(member))
                archive.add(tmp_path / "member", f"inside/{member}")

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with HTTPServer(("127.0.0.1", 0), lambda *request: Handler(*request, directory=served)) as http:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name, named in SETS.items():
            sums = {file: hashlib.sha256((served / file).read_bytes()).hexdigest() for file in named.downloads}
            monkeypatch.setitem(
                SETS, name, replace(named, address=f"http://127.0.0.1:{http.server_port}/", downloads=sums)
            )
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        yield SimpleNamespace(folder=served, requests=requests, stop=lambda: (http.shutdown(), http.server_close()))
        http.shutdown()


def kept(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".lock")


def test_mnist_ships_whole_and_needs_no_network_or_cache(server, cache):
    loaded = data.load("mnist", (28, 28, 3))
    assert [split.x.shape for split in (loaded.train, loaded.validation, loaded.test)] == [
        (count, 28, 28, 1) for count in (55_000, 5000, 10_000)
    ]
    assert loaded.classes == tuple("0123456789")
    assert loaded.test.y[:5].tolist() == [7, 2, 1, 0, 4]
    assert np.bincount(loaded.test.y).tolist() == [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]
    assert round(loaded.test.x.mean() / 255, 4) == 0.1325
    assert not server.requests and not kept(cache)


def test_loading_mnist_imports_no_heavy_library():
    code = "import sys, minidnn.data as d; d.load('mnist'); print({'PIL', 'pooch', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("fashion-mnist", ("T-shirt/top", "Ankle boot")),
        ("cifar10", ("airplane", "truck")),
        ("stl10", ("airplane", "truck")),
    ],
)
def test_a_set_is_downloaded_once_and_only_what_is_needed_is_kept(server, cache, capsys, name, classes):
    assert data.count_classes(name) == 10 and not server.requests
    for _ in range(2):
        loaded = data.load(name, progress=True)
        assert (loaded.classes, loaded.test.y.tolist()) == (classes, [1, 0])
    assert len(server.requests) == len(SETS[name].downloads)
    assert kept(cache / name) == sorted(SETS[name].members or SETS[name].downloads)
    assert "Downloading" in capsys.readouterr().err


@pytest.mark.parametrize(("content", "cause"), [(b"<html>Sign in</html>", "wrong checksum"), (None, "404")])
def test_a_failed_download_is_not_kept(server, cache, content, cause):
    file = server.folder / "stl10_binary.tar.gz"
    file.write_bytes(content) if content else file.unlink()
    with pytest.raises(InputError, match=f"cannot download stl10: .*{cause}"):
        data.load("stl10")
    assert not kept(cache / "stl10")


@pytest.mark.parametrize("name", ["fashion-mnist", "cifar10"])
def test_offline_the_error_says_which_files_to_put_where_and_that_works(server, cache, name):
    server.stop()
    with pytest.raises(InputError, match="Connection refused") as caught:
        data.load(name)
    assert str(cache / name) in str(caught.value)
    for file in SETS[name].downloads:
        assert SETS[name].address + file in str(caught.value)
        shutil.copy(server.folder / file, cache / name)
    assert len(data.load(name).test) == 2
    assert set(SETS[name].downloads) <= set(kept(cache / name))


@pytest.mark.parametrize("name", data.NAMES)
def test_each_script_fetches_its_set(tmp_path, monkeypatch, name):
    monkeypatch.setattr(sys, "argv", ["script", str(tmp_path / "out")])
    runpy.run_module(f"data_scripts.{name.replace('-', '_')}", run_name="__main__")
    assert len(data.load_split(tmp_path / "out", split="train")) == (10 if name == "cifar10" else 2)
