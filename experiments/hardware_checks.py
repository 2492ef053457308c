"""Registers the layers' checks with the launcher, which knows no layer."""

from typing import Any

from paxml_moe.kernels import selfcheck


@selfcheck.register
def attention() -> list[dict[str, Any]]:
  from paxml_moe.layers.attention import selfcheck

  return selfcheck.run()


@selfcheck.register
def experts() -> list[dict[str, Any]]:
  from paxml_moe.layers.moe.dispatch import selfcheck

  return selfcheck.run()
