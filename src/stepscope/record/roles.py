"""Notes which blocks are weights, gradients and optimizer state, and what modules are called."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stepscope.record.session import Session


class Roles:
    def __init__(self, session: Session) -> None:
        self._session = session

    def attach(self) -> None:
        """Called once, as the recording starts."""

    def on_milestone(self, *, final: bool) -> None:
        """Called after each survey, and at the end."""
