"""Warnings that a loop over layers or steps must not repeat."""

from __future__ import annotations

import logging
import threading

logger = logging.getLogger("fa_fused")
_logged: set[str] = set()
_lock = threading.Lock()


def warn_once(message: str) -> None:
    if message in _logged:
        return
    with _lock:
        is_first = message not in _logged
        _logged.add(message)
    if is_first:
        logger.warning("fa_fused: %s", message)
