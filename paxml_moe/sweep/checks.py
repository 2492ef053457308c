"""The checks that an experiment gets on its own, and the tiers that they belong to."""

import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from paxml_moe.compilation.step import CompiledStep, compile_step
from paxml_moe.config import tree
from paxml_moe.data.batch import ROUTE_LIVE
from paxml_moe.hardware.topologies import Topology
from paxml_moe.inference import checks
from paxml_moe.inference.sampling import Sampler
from paxml_moe.inference.scoring import Scorer, Scores, stack_examples
from paxml_moe.program import Program
from paxml_moe.sweep import compare
from paxml_moe.sweep.compare import Mismatch
from paxml_moe.sweep.families import applicable
from paxml_moe.sweep.goldens import Golden
from paxml_moe.sweep.results import CheckResult, attempt
from paxml_moe.sweep.runs import settings
from paxml_moe.sweep.subject import NUM_DEVICES, Subject
from paxml_moe.utils.formatting import format_bytes

TIERS = ('quick', 'full', 'compile')
_GOLDEN_TOLERANCES = {'loss': 1e-5, 'aux_loss': 1e-4, 'grad_norm': 1e-4}
_MEMORY_TOLERANCE, _MODE_TOLERANCE = 0.03, 5e-7
_DECODED = 16  # Samples in the decoding check: twice as many as its mesh has devices.
_SHARDED = ('fsdp', 'expert', 'tensor', 'ring')


class Checks:
  """Each check is a method that raises `Mismatch`, or returns what it measured as text.

  Those from `config` to `memory` take the experiment at its real size, and allocate no weights.
  The others run its mini version. Overrides turn the comparisons with the golden file off.
  """

  def __init__(self, subject: Subject, goldens: str | None = None, update: bool = False) -> None:
    self._subject = subject
    self._golden = None if subject.overrides else Golden.of(subject.experiment, goldens, update)

  def of_tier(self, tier: str) -> Iterator[CheckResult]:
    """A tier's checks, apart from those that the full tier makes only once for each family."""
    yield self.run(self.config)
    yield (traced := self.run(self.trace))
    task = self._subject.full_size.task if traced.passed else None
    if tier != 'compile':
      yield from map(self.run, [self.losses, self.connected])
      if task is None or task.causal:
        yield from map(self.run, [self.causality, self.decoding])
    if task and task.mesh.topology and tier == 'full':
      yield self.run(self.lower)
    if task and task.mesh.topology and tier == 'compile':
      yield (fits := self.run(self.fits))
      if self._golden and not fits.failed:
        yield self.run(self.memory)

  def of_family(self) -> list[CheckResult]:
    """The full tier's checks of forward passes, for the experiment that represents a family."""
    job = self._subject.plain.job
    chosen = [self.modes, self.packing, self.mesh_decoding] if job.task.causal else [self.modes]
    return list(map(self.run, [*chosen, self.replay] if 'replay' in applicable(job) else chosen))

  def run(self, check: Callable[[], str]) -> CheckResult:
    return CheckResult(self._subject.experiment.__name__, check.__name__, *attempt(check))

  def config(self) -> str:
    """The config tree and the parameter counts match the golden file."""
    blueprint, config = self._full_size.blueprint, self._subject.full_size.config
    counts = f'{blueprint.parameters:,} parameters, {blueprint.active_parameters:,} active'
    if self._golden:
      outlines = [*tree.outline(config.task, 'task'), *tree.outline(config.datasets, 'datasets')]
      self._golden.check_text('config', '\n'.join([counts, *outlines]))
    return counts

  def trace(self) -> str:
    """The training step traces on the real mesh."""
    program = self._full_size
    program.trace(self._batch_fields)
    return f'on {program.mesh.size} devices'

  def lower(self) -> str:
    """The step lowers for its topology, kernels included. That needs no compiler."""
    self._full_size.lower(self._batch_fields)
    return f'for {self._target.name}'

  def fits(self) -> str:
    """The topology's compiler accepts the step, and the step fits in a device's memory."""
    step = self._compiled
    peak = f'{format_bytes(step.peak_bytes)} of {format_bytes(step.capacity_bytes or 0)}'
    if not step.fits:
      raise Mismatch(f'It needs {peak}.\n{step.refusal[:2000]}')
    return peak

  def memory(self) -> str:
    """Peak memory matches the golden file, which has a figure for each compiler release."""
    assert self._golden is not None
    peak = {'peak GiB': [round(self._compiled.peak_bytes / 2**30, 2)]}
    section = f'memory with {self._target.compiler_release}'
    expected = self._golden.expected_series(section, peak)
    return compare.relative('peak GiB', peak['peak GiB'], expected['peak GiB'], _MEMORY_TOLERANCE)

  def losses(self) -> str:
    """Three training steps on the experiment's own mesh match those on one device.

    The golden values were recorded on one device. Where they exist they replace the single-device
    run, which saves a compilation.
    """
    trial, golden = self._subject.as_configured, self._golden
    if golden is None:
      return compare.trials(trial, self._subject.reference)
    if golden.update:
      compare.trials(trial, self._subject.reference)
    source = self._subject.reference if golden.update else trial
    current = {name: source.series(name) for name in _GOLDEN_TOLERANCES}
    expected = golden.expected_series('losses', current)
    return ', '.join(
      compare.relative(name, trial.series(name), expected[name], tolerance)
      for name, tolerance in _GOLDEN_TOLERANCES.items()
    )

  def connected(self) -> str:
    return compare.connected(self._subject.as_configured)

  def causality(self) -> str:
    plain = self._subject.plain
    return checks.check_causality(plain.program, plain.put(self._subject.first_weights))

  def decoding(self) -> str:
    plain = self._subject.plain
    weights, use_cache = plain.put(self._subject.first_weights), plain.job.task.decode.use_cache
    return checks.check_decoding(plain.program, weights, use_cache)

  def modes(self) -> str:
    """SHARD_MODE=explicit and SHARD_MODE=auto give the same evaluation loss on one mesh."""

    def loss(*mode: str) -> float:
      variant = self._subject.variant(settings([*_SHARDED, *mode]))
      program, weights = variant.program, variant.put(self._subject.first_weights)
      batch = program.put_batch(variant.batches[0], program.batch_size)
      return jax.device_get(program.eval_step(weights, batch))['loss'].compute()

    return compare.relative('loss', loss('auto'), loss(), _MODE_TOLERANCE)

  def packing(self) -> str:
    """The second document of a packed sequence gets the same log-probabilities as it does alone."""
    batch = self._subject.plain.batches[0]
    starts = (batch.segment_ids == 2).argmax(1)
    if not starts.any():
      raise Mismatch('No sequence of the mini data holds two documents.')

    def to_front(array: np.ndarray) -> np.ndarray:
      return np.stack([np.roll(row, -start) for row, start in zip(array, starts, strict=True)])

    second = to_front(batch.segment_ids == 2)
    alone = self._score(to_front(batch.input_ids), second).logprobs
    together = self._score(batch.input_ids, batch.segment_ids).logprobs
    packed = to_front(np.pad(together, [(0, 0), (0, 1)]))
    return compare.absolute('logprobs', (packed * second)[:, :-1], alone)

  def mesh_decoding(self) -> str:
    """Decoding on a mesh matches a full forward pass on one device, also in slots that are reused.

    The samples differ in length, and outnumber the slots.
    """
    variant = self._subject.variant(settings(_SHARDED))
    ids, steps = self._subject.plain.batches[0].input_ids, variant.job.task.decode.max_steps
    longest = min(ids.shape[1] - steps, 16)
    sampler = Sampler(variant.program, shape=(1, longest))
    prompts = [ids[index % len(ids), : 1 + 5 * index % longest] for index in range(_DECODED)]
    requests = [
      request._replace(max_tokens=steps - 3 * index % steps)
      for index, request in enumerate(sampler.requests(prompts))
    ]
    samples = sampler.stream(variant.put(self._subject.first_weights), requests)
    rollouts = [sampler.rollout(sample) for sample in samples if sample.is_done]
    rows = stack_examples(rollouts, ids.shape[1])
    scored = self._score(rows['input_ids'], rows['segment_ids']).logprobs
    sampled = np.zeros_like(scored)
    for row, rollout in zip(sampled, rollouts, strict=True):
      assert rollout.logprobs is not None
      row[: len(rollout.logprobs) - 1] = rollout.logprobs[1:]
    return compare.absolute('logprobs', sampled, scored)

  def replay(self) -> str:
    """Forcing the recorded expert routes reproduces the scores, and forcing others changes them."""
    batch, shape = self._subject.plain.batches[0], self._subject.plain.program.limits.routes
    score = functools.partial(self._score, batch.input_ids, batch.segment_ids)
    live = score()
    recorded = live.routed_experts
    assert shape is not None and recorded is not None
    shifted = np.where(recorded < 0, recorded, (recorded + 1) % shape.num_experts)
    other = score(shifted)
    if other.routed_experts is None or not np.array_equal(other.routed_experts, shifted):
      raise Mismatch('Forced routes do not come back unchanged from `score`.')
    if np.abs(other.logprobs - live.logprobs).max() <= compare.LOGPROB_TOLERANCE:
      raise Mismatch('Other routes do not change the log-probabilities.')
    return compare.absolute('logprobs', score(recorded).logprobs, live.logprobs)

  @functools.cached_property
  def _full_size(self) -> Program:
    job = self._subject.full_size
    if target := job.task.mesh.target:
      return job.program(target.num_devices)
    count = job.task.mesh.fixed_size or NUM_DEVICES
    return job.program(jax.devices()[:count] if count <= jax.device_count() else count)

  @property
  def _batch_fields(self) -> frozenset[str]:
    # Read the batch's field names from the scaled-down experiment: the real dataset may be absent.
    plain = self._subject.plain
    return plain.job.train_input.batch_fields(plain.program.limits)

  @functools.cached_property
  def _compiled(self) -> CompiledStep:
    program = self._subject.full_size.program(self._target.devices())
    return compile_step(program, self._batch_fields)

  @property
  def _target(self) -> Topology:
    target = self._subject.full_size.task.mesh.target
    assert target is not None
    return target

  def _score(
    self, ids: np.ndarray, segments: np.ndarray, routes: np.ndarray | None = None
  ) -> Scores:
    plain = self._subject.plain
    if routes is None and (shape := plain.program.blueprint.limits.routes):
      # ROUTE_LIVE lets the router pick experts, so calls with and without `routes` compile once.
      routes = np.full((*ids.shape, len(shape.moe_layers), shape.top_k), ROUTE_LIVE, np.int32)
    return self._scorer(plain.put(self._subject.first_weights), ids, segments, routes)

  @functools.cached_property
  def _scorer(self) -> Scorer:
    return Scorer(self._subject.plain.program)
