"""Notes which blocks are weights, gradients and optimizer state, and what modules are called.

Nothing here runs in a steady step. It looks as models are built, at each optimizer's first step,
at the core's milestones and at the end; the analysis generalises from that.
"""

from __future__ import annotations

import gc
import os
import threading
import weakref
from typing import TYPE_CHECKING, Any

from stepscope.log.memory_notes import ModuleName, Role
from stepscope.log.units import format_size
from stepscope.record.stepping import keep_from_dynamo
from stepscope.record.survey.budget import Budget
from stepscope.record.survey.objects import is_a

if TYPE_CHECKING:
    from stepscope.record.session import Session

_ACTIVITY = "Finding weights and gradients"
_MOST_REMEMBERED = 200_000
_LEAST_UNSEEN_BYTES = 16 << 20


class Roles:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._core = session.core
        self._known: dict[int, weakref.ref[Any]] = {}  # modules and optimizers, by id
        self._sweep_at = 1024
        self._noted: dict[int, tuple[str, str | None]] = {}  # by block
        self._names: dict[int, str] = {}
        self._busy = threading.Lock()
        self._looks = Budget(0.05, 0.001)
        self._searched = False
        self._unseen_bytes = 0  # of the weights at the last look that found any
        self._pid = os.getpid()

    def attach(self) -> None:
        """Called once, as the recording starts."""
        import torch
        from torch.nn.modules import module as hooks

        from stepscope.record import labels
        from stepscope.record.survey.quiet import Quiet

        # A hook on calls would change the job's stacks and what torch.compile does. These don't.
        def on_parameter(module: object, name: str, parameter: object) -> None:
            if not torch.compiler.is_compiling():
                self._registered(module, parameter)

        def on_child(module: object, name: str, child: object) -> None:
            if not torch.compiler.is_compiling():
                self._registered(module, None)

        keep_from_dynamo(on_parameter, on_child, self._registered)
        self._quiet = Quiet()
        self._session.at_stop += [
            hooks.register_module_parameter_registration_hook(on_parameter).remove,
            hooks.register_module_module_registration_hook(on_child).remove,
        ]
        self._session.steps.on_new_optimizer = self._first_step
        labels.log_those_in_force(self._core)
        self._look(search=True, adopt=True)

    def on_milestone(self, *, final: bool) -> None:
        """Called after each survey, and at the end."""
        if final or self._looks.allows():
            # A model that was unpickled whole passes no hook.
            search = not self._known and not self._searched
            self._searched |= search
            self._look(search=search)
        # A forked child's weights are in its parent's recording.
        if final and self._unseen_bytes >= _LEAST_UNSEEN_BYTES and os.getpid() == self._pid:
            self._session.gap(
                f"The peak leaves out {format_size(self._unseen_bytes)} of weights on cpu, which "
                "are mapped from a file (as safetensors are), shared or NumPy's."
            )

    def models(self) -> list[Any]:
        """The modules and optimizers that are known and alive."""
        return [thing for ref in list(self._known.values()) if (thing := ref()) is not None]

    def _first_step(self, optimizer: object) -> None:
        with self._session.guarded(_ACTIVITY):
            self.remember(optimizer)
            if self._looks.allows(debt_seconds=2.0):
                self._look()

    def _registered(self, module: object, parameter: object) -> None:
        with self._session.guarded(_ACTIVITY):
            self.remember(module)
            if parameter is not None:
                self._note(parameter, "weights", None)

    def remember(self, thing: object) -> None:
        known = self._known.get(id(thing))
        if known is None or known() is not thing:
            self._known[id(thing)] = weakref.ref(thing)
            self._names.pop(id(thing), None)
        if len(self._known) > self._sweep_at:
            self._known = {key: ref for key, ref in list(self._known.items()) if ref() is not None}
            self._sweep_at = 2 * len(self._known) + 1024

    def _look(self, *, search: bool = False, adopt: bool = False) -> None:
        if not self._busy.acquire(blocking=False):
            return
        try:
            with self._quiet(), self._looks.spend():
                if search:
                    self._search()
                self._walk(adopt)
        finally:
            self._busy.release()

    def _search(self) -> None:
        import torch

        kinds = (torch.nn.Module, torch.optim.Optimizer)
        for thing in [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]:
            self.remember(thing)

    def _walk(self, adopt: bool) -> None:
        import torch

        from stepscope.record.roles.blocks import unseen_bytes
        from stepscope.record.roles.models import name_modules, tensors_of

        for memory in (self._noted, self._names):
            if len(memory) > _MOST_REMEMBERED:
                memory.clear()
        alive = self.models()
        modules = name_modules([m for m in alive if is_a(m, torch.nn.Module)])
        for module, name in modules:
            if self._names.get(id(module)) != name:
                self._names[id(module)] = name
                self._core.note(ModuleName(self._core.now(), id(module), name).to_json())
        optimizers = [thing for thing in alive if is_a(thing, torch.optim.Optimizer)]
        weights = []
        for tensor, role, owner in tensors_of(modules, optimizers):
            # The free of an older CPU block goes unseen, and gradients are soon freed.
            self._note(tensor, role, owner, adopt=adopt and role != "gradients")
            if role == "weights":
                weights.append(tensor)
        if weights:
            self._unseen_bytes = unseen_bytes(self._core, weights)

    def _note(self, tensor: object, role: str, name: str | None, *, adopt: bool = False) -> None:
        from stepscope.record.roles.blocks import blocks_of

        for block in blocks_of(self._core, tensor, adopt=adopt):
            noted = self._noted.get(block)
            # Tensors that share a block keep its first role; its name grows as the model is built.
            if noted is None or (noted[0] == role and len(name or "") > len(noted[1] or "")):
                self._noted[block] = role, name
                self._core.note(Role(self._core.now(), block, role, name).to_json())
