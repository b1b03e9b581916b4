"""One start of a run: opens its folder, report and saver, and writes results.json or failure.json at its end."""

from contextlib import ExitStack
from typing import Any

from models.formats.files import locate, read_file
from training.folder import RunFolder
from training.options import RunOptions
from training.report import Report, optional_picture
from training.resuming import inherit_saved_options, require_same_run, saved_options
from training.saving import Saver
from util import misc
from util.errors import Interrupted, RunError
from util.files import write_text


class Attempt:
    def __init__(self, options: RunOptions, recipe: str) -> None:
        self._options, self._has_begun = options, False
        with ExitStack() as stack:
            self.folder = folder = RunFolder(options, recipe)
            stack.callback(folder.release)
            self.report = Report(folder.path, options, folder.place, folder.events) if misc.is_main_process() else None
            if self.report:
                stack.callback(self.report.close)
            self.saver = Saver(folder, options)
            stack.callback(self.saver.close)
            self.held = stack.pop_all()  # until `close`

    def read_checkpoint(self) -> dict[str, Any] | None:
        if self.folder.resume_from is None:
            return None
        content = read_file(locate(self.folder.resume_from))
        if "recipe" in content and not self._options.eval:
            inherit_saved_options(self._options, saved_options(content, type(self._options)))
            require_same_run(content, self._options, self.folder.resume_from)
        return content

    def begin(self, files: dict[str, str]) -> None:
        """Until here, a refusal leaves the folder as it was."""
        misc.on_master(self.folder.begin)
        self._has_begun = True
        if self.report:
            for name, text in files.items():
                write_text(self.folder.path / name, text)
            self.report.write_config()

    def finish(self, results: dict[str, Any], history: list[dict[str, Any]]) -> None:
        if self.report:
            if history:
                with optional_picture("curves"):
                    self.report.write_curves(history)
            self.report.write_results(results)
        if self._options.xla_debug:
            misc.say(misc.backend().debug_report())
            fallbacks = ", ".join(results["xla_fallbacks"]) or "none"
            misc.say(f"compilations: {results['xla_compiles']}; fallbacks: {fallbacks}")
        stop = (
            f"stopped by --{results['stopped_by']} after step {results['steps']}" if results["stopped_by"] else "done"
        )
        misc.say(f"{stop}: see {self.folder.place}")

    def close(self, error: BaseException | None, step: int) -> None:
        has_failed = error is not None and not isinstance(error, Interrupted)
        if has_failed and self.report and self._has_begun and isinstance(error, Exception):
            self.report.write_failure(error, step)
        try:
            self.held.close()
        except RunError as later:
            if not has_failed:
                raise
            misc.warn(str(later))  # the first failure is the cause
