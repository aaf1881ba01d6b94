"""Python runs this at start-up in each process of a recorded job, whatever its environment."""

import importlib
import importlib.util
import os
import sys


def _arm_recorder(boot: str) -> None:
    # The job's Python need not have stepscope installed, so it is loaded by its path.
    package = os.path.dirname(os.path.dirname(boot))
    spec = importlib.util.spec_from_file_location("stepscope", os.path.join(package, "__init__.py"))
    if spec and spec.loader:
        module = sys.modules["stepscope"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        importlib.import_module("stepscope.record.launched").arm()


def _main() -> None:
    boot = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != boot]
    try:
        if sys.version_info >= (3, 10):  # noqa: UP036  (a job may start any Python)
            _arm_recorder(boot)
    except Exception as error:
        sys.stderr.write("stepscope: this process is not recorded: " + str(error) + "\n")

    # Hand over to the sitecustomize that this one hid.
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        sys.modules[__name__] = this
        if getattr(error, "name", __name__) != __name__:
            raise


_main()
