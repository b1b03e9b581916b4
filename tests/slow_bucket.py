"""A store of our own, at `bucket://FOLDER`, for what an S3 server cannot show: a write that fails half-way.

It keeps its files in a folder. It has no rename, only a copy.
"""

import fsspec
from fsspec.implementations.local import LocalFileSystem


class Bucket(LocalFileSystem):
    protocol = "bucket"
    cachable = False

    @staticmethod
    def before(action, path):
        """Tests replace it, to wait or to raise."""

    @classmethod
    def _strip_protocol(cls, path):
        return LocalFileSystem._strip_protocol(str(path).removeprefix("bucket://"))

    def unstrip_protocol(self, name):
        return f"bucket://{self._strip_protocol(name)}"

    def put_file(self, source, path, **_):
        with open(source, "rb") as file:  # noqa: PTH123
            self._write_in_halves("put", path, file.read())

    def cp_file(self, source, path, **_):
        self._write_in_halves("copy", path, self.cat_file(source))

    def get_file(self, path, target, **_):
        self.before("get", path)
        LocalFileSystem().cp_file(self._strip_protocol(path), target)

    def ls(self, path, **options):
        self.before("list", path)
        return super().ls(path, **options)

    def mv(self, source, path, **_):
        self.cp_file(source, path)
        self.rm(source)

    def _write_in_halves(self, action, path, content):
        with self.open(path, "wb") as file:
            file.write(content[: len(content) // 2])
            file.flush()
            self.before(action, path)
            file.write(content[len(content) // 2 :])


fsspec.register_implementation("bucket", Bucket, clobber=True)
