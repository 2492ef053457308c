"""The registry of checks that `--mode=selfcheck` runs on the hardware at hand."""

from collections.abc import Callable
from typing import Any

Suite = Callable[[], list[dict[str, Any]]]
"""Gives `name`, `max_error`, `passed` and `seconds` for each of its checks."""

suites: list[Suite] = []


def register(suite: Suite) -> Suite:
  suites.append(suite)
  return suite
