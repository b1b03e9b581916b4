"""Prints pip's requirements: the lowest version that pyproject.toml allows of each dependency, torch_xla and s3fs."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in (*project["dependencies"], *extras["xla"], *extras["s3"]):
    print(re.sub(r">=([\d.]+).*", r"==\1", requirement))
