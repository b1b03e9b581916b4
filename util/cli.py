"""The outermost layer of every command: known errors become one message and an exit status."""

import os
import sys
from collections.abc import Callable
from typing import NoReturn


def exit_with(main: Callable[[], object]) -> NoReturn:
    try:
        main()
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        status = getattr(error, "exit_status", None)
        if status is None and isinstance(error, OSError) and error.errno:  # a full disk, a folder that is read-only
            status = 1
        if status is None:
            raise
        rank = f" (rank {os.environ['RANK']})" if os.environ.get("RANK", "0") != "0" else ""
        print(f"{'error' if status <= 2 else 'stopped'}{rank}: {error}", file=sys.stderr, flush=True)
        sys.exit(status)
    sys.exit(0)
