import base64
import io
import pickle
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from keenvl.processing import MediaError, MediaLimits, load_image, load_video
from tests.support.media import encode, noise, numbered_film

PICTURE = noise(40, 30)
PNG = encode(PICTURE, "PNG")
BASE64 = base64.b64encode(PNG).decode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = self.path.partition("?")[0]
        self.server.requests.append(route)
        self.send_response({"/missing": 404, "/moved": 302}.get(route, 200))
        self.send_header("Location", "/picture")
        if route not in ("/unsized", "/drip"):
            self.send_header("Content-Length", str(len(PNG)))
        self.end_headers()
        if route == "/drip":
            for byte in PNG[:12]:
                self.wfile.write(bytes([byte]))
                time.sleep(0.05)
        else:
            self.wfile.write(PNG[:100] if route == "/cut" else PNG)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.url, running.requests = f"http://127.0.0.1:{running.server_port}", []
        running.handle_error = lambda *_: None  # Clients hang up on purpose.
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.shutdown()


def test_every_form_of_source_gives_the_same_picture(tmp_path, monkeypatch):
    path = tmp_path / "a café.dat"
    path.write_bytes(PNG)
    monkeypatch.setenv("HOME", str(tmp_path))
    with path.open("rb") as file:
        sources = [path, str(path), path.as_uri(), "~/a café.dat", PNG, bytearray(PNG), io.BytesIO(PNG), file, BASE64]
        sources += [f"data:image/jpeg;base64,{text}" for text in (BASE64, base64.encodebytes(PNG).decode())]
        sources.append("data:image/png;base64," + base64.urlsafe_b64encode(PNG).decode().rstrip("="))
        for source in sources:
            assert load_image(source).tobytes() == PICTURE.tobytes()
        assert not file.closed


@pytest.mark.parametrize("route", ["/picture", "/moved", "/unsized", "/a café.png"])
def test_urls(server, route):
    assert load_image(server.url + route).tobytes() == PICTURE.tobytes()


@pytest.mark.parametrize(
    ("route", "limits", "cause"),
    [
        ("/missing", {}, "404"),
        ("/cut", {}, "cut short"),
        ("/picture", {"max_download_bytes": len(PNG) - 1}, "max_download_bytes"),
        ("/unsized", {"max_download_bytes": len(PNG) - 1}, "max_download_bytes"),
        ("/drip", {"download_timeout": 0.2}, "timed out"),
    ],
)
def test_failed_downloads(server, route, limits, cause):
    with pytest.raises(MediaError, match=f"{route}.*{cause}") as caught:
        load_image(f"{server.url}{route}?signature=secret", limits=MediaLimits(**limits))
    assert "secret" not in str(caught.value)


def test_files_and_urls_can_be_switched_off(server, tmp_path):
    limits, path = MediaLimits(allow_files=False, allow_urls=False), tmp_path / "a.png"
    path.write_bytes(PNG)
    for source in (path, str(path), path.as_uri(), server.url + "/picture"):
        for load in (load_image, load_video):
            with pytest.raises(MediaError, match="switched off"):
                load(source, limits=limits)
    assert server.requests == []
    assert load_image(f"data:image/png;base64,{BASE64}", limits=limits).size == PICTURE.size


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    pytest.importorskip("av")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "part.mp4").write_bytes(numbered_film(3))
    with pytest.raises(MediaError, match="no known video format"):
        load_video(b"ffconcat version 1.0\nfile part.mp4\n")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("absent.png", "absent.png: there is no such file"),
        ("~nobody-here.png", "no such file"),
        ("", "'': "),
        (".", "directory"),
        ("data:image/png;base64,@@@", "not valid base64"),
        (b"", "empty"),
        (b"just some words", "no known picture format"),
        (b'<?xml version="1.0"?>\n<svg/>', "an SVG drawing"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n%%EndComments\n", "no known picture format"),
        (io.StringIO("text"), "binary mode"),
    ],
)
def test_bad_sources_name_the_cause(source, cause):
    with pytest.raises(MediaError, match=cause) as caught:
        load_image(source)
    assert isinstance(caught.value, ValueError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)  # Data loaders send errors across.


def test_a_source_of_the_wrong_type():
    with pytest.raises(TypeError, match="got int"):
        load_image(3)
