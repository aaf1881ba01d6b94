"""Lets a process be asked for its stacks without ptrace, and has it say how it ended."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from stepscope.log import lives
from stepscope.record import ranks
from stepscope.record.import_hook import after_import

_FATAL = ("SIGSEGV", "SIGFPE", "SIGABRT", "SIGBUS", "SIGILL")


class _Witness:
    def __init__(self, run: Path) -> None:
        self.run = run.absolute()
        self.descriptor = self._open()
        self.file = os.fstat(self.descriptor)
        self.signal = _unused_signal()
        if self.signal:
            faulthandler.register(self.signal, self.descriptor)
        taken = any(lives.catches(os.getpid(), signal.Signals[name]) for name in _FATAL)
        self.dumps_faults = not (taken or faulthandler.is_enabled())
        if self.dumps_faults:
            faulthandler.enable(self.descriptor)
        self._announce()

    def _open(self) -> int:
        self.path = lives.dump_file(self.run, socket.gethostname(), os.getpid())
        return os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666)

    def _announce(self) -> None:
        world = os.environ.get("WORLD_SIZE", "")
        lives.tell(
            self.run,
            "began",
            os.getpid(),
            ticks=lives.start_ticks(os.getpid()),
            signal=self.signal,
            parent_pid=os.getppid(),
            rank=ranks.from_environment(),
            world_size=int(world) if world.isdecimal() else None,
            oom_kills=lives.oom_kills(),
            ascend_logs=_ascend_logs(),
        )

    def _has_descriptor(self) -> bool:
        """A job may close all descriptors, and the number then comes to mean a file of its own."""
        try:
            return os.path.samestat(self.file, os.fstat(self.descriptor))
        except OSError:
            return False

    def after_fork(self) -> None:
        if self._has_descriptor():
            own = self._open()
            os.dup2(own, self.descriptor, inheritable=False)
            os.close(own)
            self.file = os.fstat(self.descriptor)
            self._announce()

    def yield_signal(self) -> None:
        if self.signal:
            lives.tell(self.run, "deaf", os.getpid())
            faulthandler.unregister(self.signal)
            self.signal = None

    def leave(self, error: BaseException | None) -> None:
        frames = traceback.walk_tb(error.__traceback__) if error else ()
        lives.tell(
            self.run,
            "left",
            os.getpid(),
            error=error and f"{type(error).__name__}: {error}"[:4000],
            frames=[(f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames][:-101:-1],
            ascend_logs=_ascend_logs(),
        )

    def close(self) -> None:
        self.yield_signal()
        if self.dumps_faults:
            faulthandler.disable()
        if self._has_descriptor():
            os.close(self.descriptor)
        self.path.unlink(missing_ok=True)


_witness: _Witness | None = None


def begin(run: Path) -> None:
    global _witness
    with contextlib.suppress(Exception):  # the job goes on, and the report has less to say
        _witness = _Witness(run)
        _install()


def leave() -> None:
    """The process is exiting of its own accord. It can still hang or crash on its way out."""
    if _witness:
        with contextlib.suppress(Exception):
            _witness.leave(uncaught_error())


def end() -> None:
    """The recording is over, and the process goes on."""
    global _witness
    witness, _witness = _witness, None
    if witness:
        with contextlib.suppress(Exception):
            witness.close()


def uncaught_error() -> BaseException | None:
    """A prompt keeps its last error too, and survives it."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _ascend_logs() -> str:
    work = os.environ.get("ASCEND_WORK_PATH")
    default = os.path.join(work, "log") if work else os.path.expanduser("~/ascend/log")
    return os.path.abspath(os.environ.get("ASCEND_PROCESS_LOG_PATH") or default)


def _unused_signal() -> int | None:
    # Programs count real-time signals up from the first, and a few runtimes take the very last.
    for number in range(signal.SIGRTMAX - 5, signal.SIGRTMIN, -1):
        if signal.getsignal(number) == signal.SIG_DFL and not lives.catches(os.getpid(), number):
            return number
    return None


def _observe(owner: Any, name: str, observer: Callable[..., None], *, after: bool = False) -> None:
    """Call `observer(witness, *arguments)` around a function, which does just what it did."""
    real = getattr(owner, name, None)
    if real is None:
        return

    def notify(arguments: tuple[Any, ...]) -> None:
        try:
            if _witness:
                observer(_witness, *arguments)
        except Exception:  # not `suppress`: this also runs while modules are torn down
            return

    @functools.wraps(real)
    def observed(*arguments: Any, **keywords: Any) -> Any:
        if not after:
            notify(arguments)
        result = real(*arguments, **keywords)
        if after:
            notify(arguments)
        return result

    if isinstance(owner, ModuleType):  # pickle looks a function up there
        observed.__module__ = owner.__name__
    setattr(owner, name, observed)


def _on_exit(witness: _Witness, *_: object) -> None:
    witness.leave(None)
    if witness.path.name.endswith(f"-{os.getpid()}.txt"):  # and not its parent's
        witness.path.unlink()


def _on_handler(witness: _Witness, number: int, *_: object) -> None:
    if number == witness.signal:
        witness.yield_signal()


def _on_own_faulthandler(witness: _Witness, *_: object) -> None:
    witness.dumps_faults = False


def _on_reaped(witness: _Witness, child: Any, *_: object) -> None:
    if child.returncode:
        facts = {"status": child.returncode, "oom_kills": lives.oom_kills()}
        lives.tell(witness.run, "reaped", child.pid, **facts)


def _on_stop(witness: _Witness, child: Any, *_: object, by: str = "its parent") -> None:
    if child.returncode is None and lives.status_fields(child.pid):
        lives.tell(witness.run, "stopped", child.pid, by=by)


def _on_torchrun_stop(witness: _Witness, handler: Any, *_: object) -> None:
    _on_stop(witness, handler.proc, by="torchrun")


@functools.cache
def _install() -> None:
    def after_fork() -> None:
        if _witness:
            with contextlib.suppress(OSError):
                _witness.after_fork()

    os.register_at_fork(after_in_child=after_fork)
    _observe(os, "_exit", _on_exit)
    _observe(signal, "signal", _on_handler)
    _observe(faulthandler, "register", _on_handler)
    _observe(faulthandler, "enable", _on_own_faulthandler, after=True)
    # A job that enables it unless it is enabled must still get its own dump.
    enabled = faulthandler.is_enabled
    faulthandler.is_enabled = lambda: enabled() and not (_witness and _witness.dumps_faults)

    def watch(module: str, kind: str, stop: tuple[str, ...], reap: str | None = None) -> None:
        def attach() -> None:
            owner = getattr(sys.modules[module], kind, None)
            for name in stop:
                _observe(owner, name, _on_stop if reap else _on_torchrun_stop)
            if reap:
                _observe(owner, reap, _on_reaped, after=True)

        after_import(module, attach)

    watch("subprocess", "Popen", ("send_signal",), "_handle_exitstatus")
    watch("multiprocessing.popen_fork", "Popen", ("_send_signal",), "poll")
    watch("multiprocessing.popen_forkserver", "Popen", (), "poll")
    handlers = "torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler"
    watch(handlers, "SubprocessHandler", ("close",))
