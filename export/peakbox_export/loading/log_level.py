"""Temporary suppression of another library's log messages."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suppress_warnings(logger: logging.Logger) -> Iterator[None]:
    """Set `logger` to the ERROR level, and restore its level on exit."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
