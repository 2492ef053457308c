"""Times one op alone, forward and backward, kernel by kernel.

python -m benchmarks.gpu.kernels experts|attention|recurrence [--toy] --json=FILE
"""

import argparse
import functools
import logging
import math
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from paxml_moe.hardware import platforms

# isort: split
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.dispatch_problem import DispatchProblem, mesh_of
from benchmarks.gpu import kernel_times, workloads
from benchmarks.gpu.files import save
from paxml_moe.compilation import hlo_flops
from paxml_moe.hardware import chips
from paxml_moe.kernels import backend, op_spec, verify
from paxml_moe.kernels.attention import attend
from paxml_moe.kernels.recurrence import recurrence
from paxml_moe.kernels.recurrence.problem import RecurrenceProblem
from paxml_moe.layers.moe.dispatch import RingDispatch

# Tokens, width, expert width, experts and top-k. The first two are those of the timed steps.
EXPERT_SHAPES = (
  (8192, 1024, 512, 32, 8),
  (8192, 2048, 768, 128, 8),
  (32768, 2048, 768, 128, 8),
  (8192, 2880, 2880, 32, 4),
  (8192, 4096, 14336, 8, 2),
)
ATTENTION_SHAPES = ((16, 8, 64), (32, 4, 128))  # Query heads, key heads, and their width.
# Key heads, value heads, their widths, the delta rule, and a decay for each channel.
RECURRENCE_SHAPES = {
  'Qwen3.5': (16, 32, 128, 128, True, False),
  'Kimi Linear': (32, 32, 128, 128, True, True),
  'Nemotron 3 Super': (8, 128, 128, 64, False, False),
}
_TOY_EXPERT_SHAPE, _TOY_ATTENTION_SHAPE = (128, 64, 64, 8, 2), (4, 2, 16)
_REPEATS = 5
_EXPERT_MATMULS = 9  # Gate, up and down, each forward and for two gradients.
_ATTENTION_MATMULS = 6  # Two forward, and two gradients for each.


class Case(NamedTuple):
  """One shape of an op.

  Attributes:
    function: From the inputs to the result and the gradients.
    draw: Makes the inputs.
    flops: The model's FLOPs in a call, with no padding, masked pairs or recomputation.
    unmasked_share: The share of the FLOPs that kernels declare which the mask leaves them to do.
      None for an op with no mask, whose kernels declare `flops` and their padding.
  """

  name: str
  function: Callable[..., Any]
  draw: Callable[[], Sequence[Any]]
  flops: int
  unmasked_share: float | None = None


def expert_cases(toy: bool) -> Iterator[Case]:
  for tokens, width, hidden, experts, top_k in [_TOY_EXPERT_SHAPE] if toy else EXPERT_SHAPES:
    problem = DispatchProblem(1, tokens, width, hidden, experts, top_k, 'bfloat16')
    name = f'{tokens} x {width}, top {top_k} of {experts} experts of {hidden}'
    flops = _EXPERT_MATMULS * 2 * tokens * top_k * width * hidden
    yield Case(name, problem.step(RingDispatch()), problem.make_inputs, flops)


def attention_cases(toy: bool) -> Iterator[Case]:
  length = workloads.TOY_LENGTH if toy else workloads.LENGTH
  for heads, key_heads, width in [_TOY_ATTENTION_SHAPE] if toy else ATTENTION_SHAPES:
    for documents in (1, workloads.PACKED_DOCUMENTS):
      groups = 1 + np.arange(length, dtype=np.int32) // (length // documents)
      groups[groups > documents] = 0  # Padding.
      pairs = sum(int(size * (size + 1) // 2) for size in np.bincount(groups)[1:])
      yield Case(
        f'{heads} heads of {width}, {length // documents} tokens a document',
        _attention_with_gradients,
        functools.partial(_draw_attention, groups, heads, key_heads, width),
        _ATTENTION_MATMULS * 2 * workloads.ROWS * heads * width * pairs,
        pairs / (length * (length + 1) / 2),
      )


def _attention_with_gradients(inputs: Sequence[Any], groups: Any, result_grad: Any) -> Any:
  result, pullback = jax.vjp(lambda *inputs: attend(*inputs, groups, groups), *inputs)
  return result, pullback(result_grad)


def _draw_attention(groups: np.ndarray, heads: int, key_heads: int, width: int) -> Sequence[Any]:
  random, tokens = np.random.default_rng(0), (workloads.ROWS, len(groups))

  def normal(count: int, scale: float = 1.0) -> np.ndarray:
    values = scale * random.standard_normal((*tokens, count, width), np.float32)
    return values.astype(jnp.bfloat16)

  inputs = normal(heads, width**-0.5), normal(key_heads), normal(key_heads)
  return inputs, np.broadcast_to(groups, tokens), normal(heads)


def recurrence_cases(toy: bool) -> Iterator[Case]:
  length = workloads.TOY_LENGTH if toy else workloads.LENGTH
  for name, shape in RECURRENCE_SHAPES.items():
    key_heads, heads, *widths = (2, 4, 16, 16) if toy else shape[:4]
    delta_rule, starts = shape[4], ((),) * workloads.ROWS
    sizes = heads // key_heads, *widths, *shape[4:], length, key_heads
    problem = RecurrenceProblem('bfloat16', *sizes, starts)
    case = problem.case(functools.partial(recurrence, delta_rule=delta_rule, chunk_size=64))
    # Each token's products with the state, forward and for two gradients.
    flops = 3 * (2 + delta_rule) * 2 * workloads.ROWS * length * heads * math.prod(widths)
    yield Case(name, case.op, functools.partial(case.make_inputs, np.random.default_rng(0)), flops)


def time_case(case: Case) -> dict[str, Any]:
  """Times a case with the kernels and XLA flags that training would use on the first device."""
  device, inputs = jax.devices()[0], jax.device_put(case.draw())
  flags = dict(chips.default_xla_flags(device.platform, device.device_kind, 1))
  on_mesh = functools.partial(jax.set_mesh, mesh_of({}))
  with on_mesh(), op_spec.record_specs() as uses:
    jax.eval_shape(lambda: case.function(*inputs))  # A new function, so that no trace is reused.
    first_choice = backend.current()
  target, failures = verify.without_faulty_kernels(uses, first_choice, flags, on_mesh)
  with on_mesh(), backend.use(target):
    taken = [use.implementation(target) for use in uses]
    compiled = jax.jit(case.function, compiler_options=flags).lower(*inputs).compile()
  times = kernel_times.measure(lambda: compiled(*inputs), _REPEATS)
  declared = kernel_times.declared_flops(text := compiled.as_text())
  useful_share = case.unmasked_share or case.flops / max(hlo_flops.count(text).executed, 1)
  seconds = sum(time.seconds for time in times.values())
  return {
    'case': case.name,
    'seconds': seconds,
    'flops_per_second': case.flops / seconds,
    'by_kernel': {
      name: time._asdict()
      | {'flops_per_second': useful_share * declared.get(name, 0) / time.seconds}
      for name, time in times.items()
    },
    **describe_kernels(taken, failures, target),
  }


def describe_kernels(
  taken: Sequence[op_spec.Implementation], failures: Sequence[str], target: backend.Backend
) -> dict[str, list[str]]:
  """Which implementations ran, and the `fallbacks` among them. A CPU has only one of each."""
  untuned = [str(path) for path in taken if not path.is_tuned and target.name != 'cpu']
  return {'kernels': list(map(str, taken)), 'fallbacks': [*failures, *untuned]}


def main() -> None:
  cases = {'experts': expert_cases, 'attention': attention_cases, 'recurrence': recurrence_cases}
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('op', choices=cases)
  parser.add_argument('--toy', action='store_true')
  parser.add_argument('--json', type=pathlib.Path, required=True)
  flags = parser.parse_args()
  logging.basicConfig(format='%(message)s')
  logging.getLogger('paxml_moe').setLevel(logging.INFO)
  platforms.start_devices()
  results = []
  for case in cases[flags.op](flags.toy):
    results.append(time_case(case))
    save(flags.json, results)
    print(f'{case.name}: {1e3 * results[-1]["seconds"]:.3f} ms', flush=True)


if __name__ == '__main__':
  main()
