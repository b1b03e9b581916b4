"""moto's S3 server on loopback. Its clients are imported late, since not every test environment has them."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec
import pytest


@contextmanager
def running_s3_server():
    """Yields its process. Every client in this process and its children goes there."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    endpoint, command = f"http://127.0.0.1:{address[1]}", f"-m moto.server -H 127.0.0.1 -p {address[1]}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", endpoint)
        patch.setenv("FSSPEC_S3_ENDPOINT_URL", endpoint)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})  # fsspec read its variables on import
        server = subprocess.Popen(
            [sys.executable, *command.split()], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        try:
            _wait_until_it_listens(server, address)
            yield server
        finally:
            server.kill()
            server.wait()


def _wait_until_it_listens(server, address):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionError), socket.create_connection(address):
            return
        time.sleep(0.05)
    pytest.fail("moto's server did not start: install the `test` extra")


def downloaded(url, folder="downloaded"):
    files = fsspec.filesystem("s3")
    files.invalidate_cache()
    files.get(f"{url}/", f"{folder}/", recursive=True)
    return Path(folder)


class S3Bucket:
    def __init__(self, server):
        import boto3

        self._server, self.name = server, uuid.uuid4().hex
        self.url = f"s3://{self.name}/run"
        self.client = boto3.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"])
        self.client.create_bucket(Bucket=self.name)

    def write(self, name, content):
        self.client.put_object(Bucket=self.name, Key=f"run/{name}", Body=content)

    def deny(self, action, key="*"):
        rules = [
            {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": f"arn:aws:s3:::{self.name}/*"},
            {
                "Effect": "Deny",
                "Principal": "*",
                "Action": f"s3:{action}",
                "Resource": f"arn:aws:s3:::{self.name}/{key}",
            },
        ]
        self.client.put_bucket_policy(
            Bucket=self.name, Policy=json.dumps({"Version": "2012-10-17", "Statement": rules})
        )

    def allow(self):
        self.client.delete_bucket_policy(Bucket=self.name)

    @contextmanager
    def hanging(self):
        self._server.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._server.send_signal(signal.SIGCONT)

    def note_writes(self, monkeypatch):
        """Returns a list that gets each key as s3fs writes it. The server's own times are too coarse for an order."""
        from s3fs import S3FileSystem

        keys, call = [], S3FileSystem._call_s3

        async def noting(files, method, *arguments, **keywords):
            if method in ("put_object", "copy_object"):
                keys.append(keywords["Key"])
            return await call(files, method, *arguments, **keywords)

        monkeypatch.setattr(S3FileSystem, "_call_s3", noting)
        return keys
