"""One process's recording, from its start to its end."""

from __future__ import annotations

import atexit
import contextlib
import gc
import json
import linecache
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from stepscope.log.folders import LOGS
from stepscope.log.notes import Gap, Source
from stepscope.log.options import DEFAULT_OPERATOR_EVENTS, DEFAULT_OPERATOR_STEPS, Options, Steps
from stepscope.log.user_code import is_user_file
from stepscope.record import core, devices, ranks
from stepscope.record.stepping import StepCounter

_LARGEST_SEGMENT = 64 << 20


class Session:
    def __init__(self, run: Path, options: Options) -> None:
        self.run = run.absolute()
        self.options = options
        self.core = core.load()
        self.steps = StepCounter(self.core)
        self._gaps: set[str] = set()

    def start(self) -> None:
        import torch

        whole = self.core.install(
            torch.nn.Module._wrapped_call_impl.__code__, torch._C._dynamo.eval_frame.set_eval_frame
        )
        segment_bytes = min(_LARGEST_SEGMENT, self.options.max_size // 8)
        self.core.start(
            str(self.run / LOGS), _describe_process(), segment_bytes, self.options.max_size
        )
        if not whole:
            self.gap("Some CPU tensors are not recorded: the job has a CPU allocator of its own.")
        gc.callbacks.append(self.core.on_collection)
        self._begin_surveys()
        self.steps.attach()
        self.steps.listeners.append(self._switch_operators)
        self._switch_operators(1)
        with self.guarded("Recording device memory"):
            devices.attach(self.gap)
        with self.guarded("Finding the rank"):
            ranks.watch()

    def stop(self) -> None:
        devices.catch_up()
        if self.core.has_log():
            with self.guarded("The search for holders"):
                self._surveyor.final()
            self._save_sources()
        self.core.stop()
        self.steps.detach()
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self.core.on_collection)

    def gap(self, text: str) -> None:
        if text not in self._gaps:
            self._gaps.add(text)
            self.core.note(Gap(text).to_json())

    @contextlib.contextmanager
    def guarded(self, activity: str) -> Iterator[None]:
        """A fault of ours becomes a note in the report, never an exception in the job."""
        try:
            yield
        except Exception as error:
            self.gap(f"{activity} failed ({type(error).__name__}: {error}).")

    def after_fork(self) -> None:
        self._begin_surveys()
        if self.options.ops != "all":
            self.core.record_operators(0)  # a worker has no steps that would end the window

    def _begin_surveys(self) -> None:
        from stepscope.record.survey.surveyor import Surveyor  # needs torch

        self._surveyor = Surveyor(self.core)
        self.core.set_survey(self._survey)

    def _survey(self, stack: int, count: int) -> None:
        with self.guarded("The search for holders"):
            self._surveyor.on_milestone(stack, count)

    def _switch_operators(self, step: int) -> None:
        ops = self.options.ops
        if isinstance(ops, Steps):
            self.core.record_operators(-1 if step in ops else 0)
        elif step == 1:
            self.core.record_operators({"all": -1, "none": 0, None: DEFAULT_OPERATOR_EVENTS}[ops])
        elif ops is None and step > DEFAULT_OPERATOR_STEPS:
            self.core.record_operators(0)

    def _save_sources(self) -> None:
        for file, entry in list(linecache.cache.items()):
            if len(entry) == 4 and is_user_file(file) and not os.path.exists(file):
                self.core.note(Source(file, "".join(entry[2])).to_json())


def _describe_process() -> str:
    import torch

    return json.dumps(
        {
            "note": "process",
            "rank": ranks.from_environment(),
            "command": sys.orig_argv,
            "python": sys.version.split()[0],
            "torch": str(torch.__version__),
        }
    )


# The hooks in torch are global, so a process has at most one recording.
_current: Session | None = None


def current() -> Session | None:
    return _current


def begin(run: Path, options: Options) -> Session:
    global _current
    session = Session(run, options)
    session.start()
    _current = session
    atexit.register(end)
    return session


def end() -> None:
    global _current
    session, _current = _current, None
    atexit.unregister(end)
    if session:
        session.stop()


def report_failure(run: Path, error: Exception) -> None:
    """Leave the cause where the report will find it."""
    with contextlib.suppress(OSError):
        (run / LOGS / f"failure-{os.getpid()}.txt").write_text(str(error))


def _after_fork() -> None:
    if _current:
        _current.after_fork()


os.register_at_fork(after_in_child=_after_fork)
