"""hf:// addresses, against a small Hub that the tests serve on the loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

import minidnn as md
from minidnn.errors import InputError

COMMIT = "0123456789abcdef" * 2 + "01234567"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        _, _, name, _, revision, file = self.path.split("/")
        self.server.asked.append(file)
        path = self.server.folder / name / file
        faults = {
            (401, "GatedRepo"): name == "gated",
            (401, "RepoNotFound"): not path.parent.is_dir(),
            (404, "RevisionNotFound"): revision not in ("main", COMMIT),
            (404, "EntryNotFound"): not path.is_file(),
        }
        status, code = next((fault for fault, applies in faults.items() if applies), (200, ""))
        body = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves each folder of tmp_path as hf://owner/FOLDER."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.asked = tmp_path, []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path / "hf")}
        settings |= {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        settings |= {"HF_HUB_ETAG_TIMEOUT": 60}  # The environment may set one that is too long for epoll.
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def load(address):
    return md.load(address, device="cpu", threads=1)


@pytest.mark.parametrize("licence", ["mit", None])
def test_a_model_is_downloaded_once_and_records_its_commit(hub, tiny, licence):
    folder = tiny("vit")
    (folder / "modeling.py").write_text("raise SystemExit")
    if licence:
        (folder / "README.md").write_text(f"---\nlicense: {licence}\n---\n")
    source = {"name": "hf://owner/vit", "revision": COMMIT, "licence": licence}
    assert load("hf://owner/vit").source == source
    assert set(hub.asked) == {"config.json", "preprocessor_config.json", "model.safetensors", "README.md"}
    hub.asked.clear()
    assert load("hf://owner/vit").source == load(f"hf://owner/vit@{COMMIT}").source == source
    assert not hub.asked


def test_an_unknown_architecture_is_refused_before_its_weights_are_fetched(hub, tiny):
    tiny("resnet18", architecture="swin_tiny")
    with pytest.raises(InputError, match=r"hf://owner/resnet18: .*'swin_tiny'"):
        load("hf://owner/resnet18")
    assert set(hub.asked) == {"config.json"}


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://owner/gated", "accept its terms .*hf auth login"),
        ("hf://owner/absent", "no such model"),
        ("hf://owner/vit@v2", "no revision 'v2'"),
        ("hf://vit", "write hf://OWNER/NAME"),
        ("hf://owner/vit@a/../..", "write hf://OWNER/NAME"),
    ],
)
def test_what_cannot_be_had_gets_advice(hub, tiny, address, message):
    tiny("vit")
    with pytest.raises(InputError, match=message):
        load(address)


def test_with_no_network_the_message_says_how_to_do_without(hub, monkeypatch):
    monkeypatch.setattr(Handler, "do_HEAD", lambda _: None)  # It hangs up.
    with pytest.raises(InputError, match=r"cannot be reached.*give their folder"):
        load("hf://owner/vit")
