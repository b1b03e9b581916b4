from .secrets import without_secrets


class ModelError(ValueError):
    """An architecture that cannot be built, or weights that cannot be read. The message names the cause."""

    exit_status = 2  # commands show it as bad input, without a traceback

    def __init__(self, message: str) -> None:
        super().__init__(without_secrets(message))
