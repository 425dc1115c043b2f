"""Warnings that a loop over layers or steps must not repeat."""

from __future__ import annotations

import logging

logger = logging.getLogger("fa_fused")
_logged: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _logged:
        _logged.add(message)
        logger.warning("fa_fused: %s", message)
