"""Shards of numbered images, and a web server on loopback whose transfers can be made to fail."""

import http.server
import io
import json
import threading
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from layouts import shard
from PIL import Image


def numbered(number, side=16):
    """Noise, with its number in the first two bytes of its first pixel."""
    pixels = np.random.default_rng(number).integers(256, size=(side, side, 3), dtype=np.uint8)
    pixels[0, 0, :2] = divmod(number, 256)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def numbers_in(batch):
    return (batch[:, 0, 0, 0].long() * 256 + batch[:, 1, 0, 0]).tolist()


def write_shards(folder, count=12, size=8, split="train", first=0, label=lambda number: number % 3, counts=True):
    """Shard n holds the images from `first` + n × `size`. Returns their bytes in all."""
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    for place in range(count):
        members = {}
        for number in range(first + place * size, first + (place + 1) * size):
            members |= {f"{number}.png": numbered(number), f"{number}.cls": b"%d" % label(number)}
        shard(folder / f"{split}-{place:02}.tar", members)
    if counts:
        (folder / "sizes.json").write_text(json.dumps({f"{split}-{place:02}.tar": size for place in range(count)}))
    return sum(file.stat().st_size for file in folder.glob(f"{split}-*.tar"))


class Server:
    def __init__(self):
        self.url, self.fetched = "", Counter()  # whole shards, by name
        self.before = lambda name, nth: None  # may return "error", "cut" or "hang"
        self.closing = threading.Event()


class _Handler(http.server.SimpleHTTPRequestHandler):
    def __init__(self, state, *arguments, **keywords):
        self.state = state
        super().__init__(*arguments, **keywords)

    def log_message(self, *arguments):
        pass

    def send_header(self, name, value):
        super().send_header("ETag" if name == "Last-Modified" else name, value)  # which every fsspec passes on

    def do_GET(self):
        if ".tar" not in (name := self.path.partition("?")[0].rpartition("/")[2]):
            return super().do_GET()
        self.state.fetched[name] += 1
        fault = self.state.before(name, self.state.fetched[name])
        if fault == "error":
            return self.send_error(503)
        if fault and (file := self.send_head()):
            with file:
                self.wfile.write(file.read(2000))
            return self.state.closing.wait() if fault == "hang" else None
        return super().do_GET()


@contextmanager
def serving_shards(folder):
    state = Server()
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, state, directory=folder))
    server.handle_error = lambda *_: None  # a client that has gone
    server.socket.listen(64)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    state.url = f"http://127.0.0.1:{server.server_port}"
    try:
        yield state
    finally:
        state.closing.set()
        server.shutdown()
        server.server_close()
