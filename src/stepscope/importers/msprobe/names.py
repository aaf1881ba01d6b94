"""Takes a record's name apart."""

from __future__ import annotations

import re
from dataclasses import dataclass

_API = re.compile(r"(.+)\.(\d+)\.(forward|backward)")
_MODULE = re.compile(
    r"(?:Module|Cell)\.(?:(.*)\.)?([^.]+)\.(?:(forward|backward)\.(\d+)|parameters_grad(?:\.\d+)?)"
)


@dataclass(frozen=True)
class Name:
    operator: str  # `Torch.exp`, or a module's class
    kind: str
    phase: str
    path: str | None = None  # a module's, in its model
    forward: str | None = None  # for a backward record, the name of its forward record
    is_parameter_gradients: bool = False


def parse_name(name: str) -> Name:
    if module := _MODULE.fullmatch(name):
        path, type_, phase, number = module.groups()
        if phase is None:
            return Name(type_, "module", "backward", path, is_parameter_gradients=True)
        forward = f"{name[: module.start(3)]}forward.{number}" if phase == "backward" else None
        return Name(type_, "module", phase, path, forward)
    if api := _API.fullmatch(name):
        operator, number, phase = api.groups()
        forward = f"{operator}.{number}.forward" if phase == "backward" else None
        return Name(operator, "api", phase, forward=forward)
    return Name(name, "api", "forward")
