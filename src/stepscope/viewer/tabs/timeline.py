"""The Timeline tab."""

from __future__ import annotations

from stepscope.viewer.query import Handler

ROUTES: dict[str, Handler] = {}
