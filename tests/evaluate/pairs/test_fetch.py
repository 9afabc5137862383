import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

import tiny
from teachercache.evaluate.pairs.published import PUBLISHED, Published

FILES = {"a-b.txt": b"bad\ngood\n", "c-d.txt": b"worse\nbetter\n"}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves two files on loopback, which stand in for Zorro's."""
    (tmp_path / "served").mkdir()
    for name, content in FILES.items():
        (tmp_path / "served" / name).write_bytes(content)
    monkeypatch.setattr(Published, "hashes", {name: hashlib.sha256(data).hexdigest() for name, data in FILES.items()})
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "user-cache" / name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        http.fetch = ["data", "fetch", "zorro", "--mirror", f"http://127.0.0.1:{http.server_port}"]
        yield http
        http.shutdown()


def test_fetched_files_are_credited_mended_and_scored(tc, server, teacher):
    _, out, err = tc(*server.fetch)
    folder = Path(out.strip())
    assert folder.parent.name == "teachercache"
    assert tiny.contents(folder) == FILES
    assert "Huebner et al." in err
    assert "MIT" in err
    (folder / "a-b.txt").write_text("damaged")
    Path("served/c-d.txt").unlink()  # a whole file is not asked for again
    assert tc(*server.fetch).code == 0
    assert tiny.contents(folder) == FILES
    assert tc("eval", teacher, "--zorro", folder, "--json").json["scores"][-1]["n"] == 2


def test_a_wrong_file_is_not_kept_and_a_users_file_is_not_replaced(tc, server):
    Path("served/c-d.txt").write_text("other")
    code, _, err = tc(*server.fetch, "--out", "mine")
    assert code == 1
    assert "c-d.txt" in err
    assert "SHA256" in err
    assert list(tiny.contents(Path("mine"))) == ["a-b.txt"]
    Path("mine/a-b.txt").write_text("edited")
    assert "not the published file" in tc(*server.fetch, "--out", "mine").err
    assert Path("mine/a-b.txt").read_text() == "edited"


def test_with_no_network_it_says_where_the_files_are(tc, server):
    server.shutdown()
    server.server_close()
    code, out, err = tc(*server.fetch)
    assert (code, out) == (1, "")
    assert "github.com/phueb/Zorro/tree/687ba43" in err
    assert "--zorro DIR" in err


def test_every_published_file_is_pinned():
    assert {name: len(source.hashes) for name, source in PUBLISHED.items()} == {"blimp": 67, "zorro": 23, "linzen": 2}
