"""The base of every layer: a Linen module with child templates and logically sharded weights."""

from typing import Any

from flax import linen as nn

from paxml_moe.base_layer.core import LayerCore
from paxml_moe.base_layer.foreign import Foreign, takes_context
from paxml_moe.context import Context
from paxml_moe.templates import Template, instantiate


class Layer(LayerCore):
  """Subclass this, declare settings as fields, and write a compact `__call__`."""

  @nn.nowrap
  def child(self, name: str, tpl: Template) -> Any:
    """Builds a child from its template. Linen modules from elsewhere, such as Praxis, work too."""
    module = build_unbound(tpl)
    if isinstance(module, Layer):
      return module.clone(parent=self, name=name)
    return Foreign(lambda: module.clone(parent=None), parent=self, name=name)

  @nn.nowrap
  def apply_child(self, name: str, tpl: Template | None, x: Any, ctx: Context) -> Any:
    """Applies a child to x, or returns x if `tpl` is None. The child gets `ctx` if it takes one."""
    if tpl is None:
      return x
    child = self.child(name, tpl)
    return child(x, ctx) if takes_context(child) else child(x)


def build_unbound(tpl: Template) -> nn.Module:
  if isinstance(tpl, nn.Module):
    return tpl
  # Linen would make any module that is created inside a compact method an auto-named submodule.
  # Pushing None onto its module stack prevents that.
  stack = nn.module._context.module_stack
  stack.append(None)
  try:
    module = instantiate(tpl)
  finally:
    stack.pop()
  if not isinstance(module, nn.Module):
    raise TypeError(f'A template must build a Linen module, but this builds {module!r}.')
  return module
