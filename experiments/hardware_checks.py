"""The cases of `--mode=selfcheck`. They are registered here, since the launcher knows no layer."""

from collections.abc import Iterator

from paxml_moe.kernels import backend, verify
from paxml_moe.kernels.attention.choice import AttentionUse
from paxml_moe.kernels.expert_mlp.choice import ExpertsUse
from paxml_moe.kernels.paths import Case, Use


@verify.register
def kernels() -> Iterator[tuple[str, Case]]:
  target = backend.current()
  dtype, width, hidden = ('float32', 160, 64) if target.name == 'cpu' else ('bfloat16', 2048, 1024)
  uses: dict[str, Use] = {
    'attention': AttentionUse(dtype, 2, 128, 128, window=None, block_size=None),
    'attention with a window and sinks': AttentionUse(
      dtype, 2, 64, 64, window=300, block_size=None, has_sinks=True, is_windowed=True
    ),
    'experts': ExpertsUse(dtype, width, hidden),
  }
  for name, use in uses.items():
    yield f'{name} ({use.path(target).name})', use.case(target)


@verify.register
def dispatches() -> Iterator[tuple[str, Case]]:
  from paxml_moe.layers.moe.dispatch import selfcheck

  return selfcheck.cases()
