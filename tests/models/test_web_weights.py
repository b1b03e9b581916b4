"""Weights on a web server."""

import base64
import http.server
import io
import threading
from pathlib import Path

import pytest
import torch
from support import ROOT

import models
from models import ModelError


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.send_error(403) if self.server.is_signed else self.answer()

    def do_GET(self):
        self.server.downloads += 1
        self.wfile.write(self.answer()[: self.server.cut])

    def answer(self):
        login = "Basic " + base64.b64encode(b"me:MADE@UP").decode()
        if self.server.bias is None or (self.server.has_login and self.headers["Authorization"] != login):
            self.send_error(404)
            return b""
        content, file = torch.load(ROOT / "tests/compatibility/v1/finetune/checkpoint-last.pth"), io.BytesIO()
        content["model"]["head.bias"].fill_(self.server.bias)
        torch.save(content, file)
        self.send_response(200)
        self.send_header("Content-Length", str(file.tell()))
        if self.server.has_tags:
            self.send_header("ETag", f'"{self.server.bias}"')
        self.end_headers()
        return file.getvalue()


@pytest.fixture
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(bias=1, downloads=0, cut=None, has_tags=True, is_signed=False, has_login=False)
        server.url = f"http://127.0.0.1:{server.server_port}/w.pth"
        server.handle_error = lambda *_: None  # a client that has seen the headers hangs up
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def bias_at(url):
    return models.load(url).head.bias[0]


@pytest.mark.parametrize(("settings", "downloads"), [({}, 2), ({"has_tags": False}, 3), ({"is_signed": True}, 4)])
def test_replaced_weights_of_the_same_size_are_fetched_again(server, settings, downloads):
    vars(server).update(settings)
    for server.bias in (1, 1, 2):
        assert bias_at(server.url) == server.bias
    assert server.downloads == downloads


def test_weights_that_were_withdrawn_are_not_taken_from_the_cache(server):
    bias_at(server.url)
    server.bias = None
    with pytest.raises(ModelError, match="404"):
        bias_at(server.url)


def test_without_a_network_the_last_download_serves(server):
    bias_at(server.url)
    server.shutdown()
    server.server_close()
    assert bias_at(server.url) == 1


def test_a_download_that_breaks_off_is_not_kept(server):
    server.cut = 1000
    with pytest.raises(ModelError, match="did not arrive"):
        bias_at(server.url)
    server.cut = None
    assert bias_at(server.url) == 1


def test_a_password_and_a_token_connect_and_reach_no_message_or_cache(server):
    server.has_login, url = True, server.url.replace("//", "//me:MADE%40UP@") + "?token=MADEUP"
    assert bias_at(url) == 1
    cached = list(Path(torch.hub.get_dir()).rglob("*"))
    assert cached and not any(
        "MADE" in str(file) or (file.is_file() and b"MADE" in file.read_bytes()) for file in cached
    )
    server.bias = None
    with pytest.raises(ModelError, match=f"cannot download {server.url}: ") as refusal:
        models.load(url)
    assert "MADE" not in str(refusal.value)
