"""Checks kernels against float32 formulas on the hardware at hand.

A run checks its tuned kernels before its first step, and `--mode=selfcheck` checks them all.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import logging
import os
import pathlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from paxml_moe.distributed import processes
from paxml_moe.errors import RunError
from paxml_moe.hardware import host
from paxml_moe.kernels import backend, precision
from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.op_spec import Case, Implementation, OpSpec
from paxml_moe.utils.daemon_pool import Hang, call_within

_log = logging.getLogger(__name__)
# The largest relative L2 error allowed: (over a result, in its worst row). One rounding to bfloat16
# gives 0.002, and fp8 has only two or three bits of mantissa.
_TOLERANCES = {'float32': (1e-5, 1e-4), 'bfloat16': (0.02, 0.1), '8 bits': (0.12, 0.5)}
# A kernel is verified on three calls, with inputs from these seeds. Changing the inputs exposes
# reads of stale memory, and repeating them exposes races.
_SEEDS = (0, 1, 0)
_HANG_SECONDS = 60.0  # The limit for one compiled call, which should take milliseconds.
# Upgrading a package whose name has one of these prefixes invalidates cached verification results.
_LIBRARIES = ('jax', 'libtpu', 'tokamax')

# The kernel checks that `--mode=selfcheck` runs. Each function yields (name, test case) pairs.
suites: list[Callable[[], Iterator[tuple[str, Case]]]] = []


class Result(NamedTuple):
  """The outcome of one check.

  Attributes:
    max_error: The largest relative L2 error of any result. None if the op did not run.
    seconds: The time of its last call.
    fault: What went wrong, as a phrase that follows "it", such as 'hangs'. None if it passed.
  """

  name: str
  max_error: float | None
  seconds: float | None
  fault: str | None

  def __str__(self) -> str:
    if self.fault or self.seconds is None:
      return f'{self.name}: FAILED, it {self.fault}.'
    return f'{self.name}: ok, error {self.max_error:.1e}, {1e3 * self.seconds:.2f} ms.'


def check(
  name: str, case: Case, target: Backend, xla_flags: Mapping[str, Any] | None = None
) -> Result:
  """Compares several calls of the op with its formula. Raises a `RunError` if a call hangs."""
  inputs = {seed: case.make_inputs(np.random.default_rng(seed)) for seed in set(_SEEDS)}
  with jax.default_matmul_precision('highest'):
    formula, wide = jax.jit(case.formula), jax.tree.map(precision.widened, inputs)
    expected = {seed: jax.device_get(formula(*arrays)) for seed, arrays in wide.items()}
  try:
    op = jit(case, target, xla_flags).lower(*inputs[0]).compile()
    calls = [_call(name, op, inputs[seed]) for seed in _SEEDS]
  except RunError:
    raise
  except Exception as error:  # Any error from a kernel or its compiler counts as a failed check.
    first_line = str(error).strip().partition('\n')[0]
    return Result(name, None, None, f'raised {type(error).__name__} ({first_line})')

  errors = [
    _errors(*pair)
    for seed, (found, _) in zip(_SEEDS, calls, strict=True)
    for pair in zip(jax.tree.leaves(found), jax.tree.leaves(expected[seed]), strict=True)
  ]
  overall, in_a_row = np.max(errors, axis=0)
  (first, _), (last, seconds) = calls[0], calls[-1]
  is_repeated = jax.tree.all(jax.tree.map(np.array_equal, first, last))
  # A TPU's matmuls round float32 operands to bfloat16, so they get bfloat16's tolerance.
  is_rounded = case.precision == 'float32' and target.name == 'tpu' and not target.interpret
  tolerances, fault = _TOLERANCES['bfloat16' if is_rounded else case.precision], None
  if not overall <= tolerances[0]:
    fault = f'differs from the float32 formula by {overall:.2g}'
  elif not in_a_row <= tolerances[1]:
    fault = f'differs from the float32 formula by {in_a_row:.2g} in one row'
  elif not is_repeated and _must_repeat(target, xla_flags):
    fault = 'gives different results for the same inputs'
  return Result(name, float(overall), seconds, fault)


def jit(case: Case, target: Backend, xla_flags: Mapping[str, Any] | None = None) -> Any:
  """The case's op, jitted with the back end, precision and XLA flags of a training step."""

  def op(*inputs: Any) -> Any:
    with backend.use(target), precision.true_float32(target):
      return case.op(*inputs)

  return jax.jit(op, compiler_options=dict(xla_flags or {}))


def without_faulty_kernels(
  specs: Sequence[OpSpec],
  target: Backend,
  xla_flags: Mapping[str, Any],
  on_mesh: Callable[[], contextlib.AbstractContextManager[Any]],
) -> tuple[Backend, list[str]]:
  """Verifies the tuned kernel of each spec, and the replacement of any that fails.

  All processes must call this together. A kernel that fails in one process is disabled in all.

  Args:
    specs: The model's op specs.
    target: The devices.
    xla_flags: The training step's XLA flags.
    on_mesh: Enters the run's mesh, on which the choice of kernel depends. Checks run on one device.

  Returns:
    The back end on which every tuned kernel has passed, and a warning for each failure.
  """
  warnings, pending = [], list(specs)
  while pending:
    with on_mesh():
      if not (impl := (spec := pending.pop(0)).implementation(target)).is_tuned:
        continue
      case, marker = spec.case(target), _marker(spec, impl, target, xla_flags)
    run = functools.partial(check, f'{impl.kernel} ({impl.name})', case, target, xla_flags)
    if fault := _fault_in_any_process(impl.kernel, run, marker):
      assert impl.name not in target.failed, f'{impl.name} failed, and is still chosen.'
      target, pending = dataclasses.replace(target, failed=target.failed | {impl.name}), list(specs)
      with on_mesh():
        warnings.append(
          f'The {impl.kernel} kernel ({impl.name}) failed its check on these devices: it {fault}. '
          f'It was replaced by a slower one ({spec.implementation(target).name}).'
        )
      _log.warning('%s', warnings[-1])
  return target, warnings


def _fault_in_any_process(op: str, run: Callable[[], Result], marker: pathlib.Path) -> str | None:
  # All processes run the check or none does, since GPU processes share the work of compiling.
  if all(processes.gather(marker.exists())):
    return None
  _log.info('Checking the %s kernel against its formula, once for these devices.', op)
  try:
    result = run()
  except RunError as error:
    raise RunError(f'{error} To run without it, add --fdl.PLAIN_KERNELS={op}.') from None
  _log.info('  %s', result)
  if fault := next(filter(None, processes.gather(result.fault)), None):
    return fault
  try:
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()
  except OSError as error:
    _log.warning('The check passed, but will be made again next time: %s', error)
  return None


def _call(name: str, op: jax.stages.Compiled, inputs: Iterable[Any]) -> tuple[Any, float]:
  """The op's results and its time."""
  arrays = jax.block_until_ready(jax.device_put(tuple(inputs), op.input_shardings[0]))

  def run() -> tuple[Any, float]:
    started = time.perf_counter()
    results = jax.block_until_ready(op(*arrays))
    seconds = time.perf_counter() - started
    return jax.device_get(results), seconds

  try:
    return call_within(_HANG_SECONDS, run)
  except Hang:
    raise RunError(f'The kernel for {name} hangs: a call took over {_HANG_SECONDS:g} s.') from None


def _must_repeat(target: Backend, xla_flags: Mapping[str, Any] | None) -> bool:
  """Whether equal inputs must give equal bits. XLA on a GPU promises that only under a flag."""
  is_asked = (xla_flags or {}).get('xla_gpu_exclude_nondeterministic_ops', False)
  return target.name != 'gpu' or target.interpret or is_asked


def _errors(actual: Any, expected: Any) -> tuple[float, float]:
  """The relative L2 error of the array, and of its worst row.

  A row's error is relative to the larger of its own norm and the typical row's, so that rows near
  zero do not fail on noise.
  """
  actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
  errors, sizes = (np.square(x).sum(-1, dtype=np.float64) for x in (actual - expected, expected))
  overall, worst = errors.sum() / sizes.sum(), np.max(errors / np.maximum(sizes, sizes.mean()))
  return overall**0.5, worst**0.5


def _marker(
  spec: OpSpec, impl: Implementation, target: Backend, xla_flags: Mapping[str, Any]
) -> pathlib.Path:
  """The cache file whose existence records that this check passed. Call it on the run's mesh."""
  flags = sorted(xla_flags.items()), *map(os.environ.get, ('XLA_FLAGS', 'LIBTPU_INIT_ARGS'))
  devices = target.device_kind, target.interpret, dict(jax.sharding.get_abstract_mesh().shape)
  facts = repr((spec, str(impl), devices, flags, _software()))
  return host.cache_folder() / 'verified' / hashlib.sha256(facts.encode()).hexdigest()


@functools.cache
def _software() -> tuple[list[tuple[str, str]], str]:
  """The releases of JAX and its kernel libraries, and a digest of our own kernels."""
  installed = ((dist.name or '', dist.version) for dist in importlib.metadata.distributions())
  sources = sorted(pathlib.Path(__file__).parent.rglob('*.py'))
  ours = hashlib.sha256(b''.join(map(pathlib.Path.read_bytes, sources))).hexdigest()
  return sorted(pair for pair in installed if pair[0].startswith(_LIBRARIES)), ours
