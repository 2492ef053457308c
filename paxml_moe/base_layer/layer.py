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
    return Foreign.around(module, parent=self, name=name)

  @nn.nowrap
  def apply_child(self, name: str, tpl: Template | None, x: Any, ctx: Context) -> Any:
    """Passes x through an optional child, which gets `ctx` only if its call has a place for it."""
    if tpl is None:
      return x
    child = self.child(name, tpl)
    return child(x, ctx) if takes_context(child) else child(x)


def build_unbound(tpl: Template) -> nn.Module:
  if isinstance(tpl, nn.Module):
    return tpl
  # Linen adopts every module that is made inside a compact method, under a name of its own.
  stack = nn.module._context.module_stack
  stack.append(None)
  try:
    module = instantiate(tpl)
  finally:
    stack.pop()
  if not isinstance(module, nn.Module):
    raise TypeError(f'A template must build a Linen module, but this builds {module!r}.')
  return module
