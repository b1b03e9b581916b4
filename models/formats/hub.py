"""Models on the Hugging Face Hub, by `name` or `name@revision`."""

import re
from pathlib import Path

from ..errors import ModelError
from .folders import HUB_FILES, WEIGHT_SUFFIXES, shards_in


def is_hub_name(source: str) -> bool:
    """Whether a source that is not a local path could name a model. `runs/typo` does not, if `runs` is a folder."""
    found = re.fullmatch(r"(hf[-_]hub:)?(?P<owner>\w[\w.-]*)/(?P<model>[\w.-]+)(@\S+)?", source)
    if not found or found["model"].endswith(WEIGHT_SUFFIXES):
        return False
    return bool(found[1]) or found["owner"] == "timm" or not Path(found["owner"]).is_dir()


def from_hub(source: str) -> Path:
    import huggingface_hub

    name, _, revision = re.sub(r"^hf[-_]hub:", "", source).partition("@")

    def fetch(file: str) -> Path:
        try:
            return Path(huggingface_hub.hf_hub_download(name, file, revision=revision or None))
        except Exception as error:  # the Hub client has many kinds
            reason = str(error).strip().partition("\n")[0]
            message = f"{source} is not a local path, and the Hugging Face Hub did not give its {file}: {reason}"
            raise ModelError(message) from error

    def fetch_if_there(file: str) -> Path | None:
        try:
            return fetch(file)
        except ModelError as error:
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)  # a mirror's plain 404
            if status != 404 and not isinstance(error.__cause__, huggingface_hub.errors.EntryNotFoundError):
                raise
            return None

    folder = fetch("config.json").parent
    weights = next(filter(None, map(fetch_if_there, HUB_FILES)), None)
    if weights and weights.suffix == ".json":
        for shard in shards_in(weights.read_bytes(), f"{source}/{weights.name}"):
            fetch(shard)
    if not name.startswith("timm/"):
        fetch_if_there("preprocessor_config.json")
    return folder
