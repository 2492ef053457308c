"""Checks of an experiment's mini version, against golden losses and against one device."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from paxml_moe.config.job import Overrides
from paxml_moe.data.batch import ROUTE_LIVE
from paxml_moe.inference.sampling import Sampler
from paxml_moe.inference.scoring import Scorer, Scores, stack_examples
from paxml_moe.sweep import compare, evidence, features, goldens
from paxml_moe.sweep.compare import Mismatch
from paxml_moe.sweep.results import attempt
from paxml_moe.sweep.subject import Subject, Trial, Variant

_GOLDEN_TOLERANCES = {'loss': 1e-5, 'aux_loss': 1e-4, 'grad_norm': 1e-4}
_ROUNDED_LOSS_TOLERANCE = 1e-2
_EVIDENCE = {
  'names': evidence.keeps_names,
  'offload': evidence.offloads,
  'prefetch': evidence.prefetches,
  'pipeline': evidence.pipes,
  'token_chunks': evidence.chunks_tokens,
  'expert_chunks': evidence.chunks_experts,
}


class MiniChecks:
  def __init__(self, subject: Subject, golden: goldens.Golden | None) -> None:
    self._subject, self._golden = subject, golden
    self._trials: dict[tuple[str, ...], Trial] = {}

  @property
  def has_experts(self) -> bool:
    return bool(self._subject.plain.program.blueprint.routers)

  @property
  def has_stages(self) -> bool:
    return 'NUM_LAYERS' in self._subject.knobs and bool(self._applicable(['pipeline']))

  def losses(self) -> str:
    """Three steps, as the experiment is configured, give what one device gives.

    The golden figures are those of one device, so they can stand in for it and save a compilation.
    """
    if self._golden is None or self._golden.update:
      detail = compare.trials(self._as_configured, self._subject.reference)
      if self._golden is None:
        return detail
    source = self._subject.reference if self._golden.update else self._as_configured
    text = goldens.as_text({name: list(source.series(name)) for name in _GOLDEN_TOLERANCES})
    expected = goldens.as_series(self._golden.expected('losses', text))
    return ', '.join(
      compare.relative(name, self._as_configured.series(name), expected[name], tolerance)
      for name, tolerance in _GOLDEN_TOLERANCES.items()
    )

  def connected(self) -> str:
    """Every weight that is not declared frozen gets a gradient, in every layer."""
    return _check_connected(self._subject.plain, self._as_configured)

  def features(self) -> Iterator[tuple[str, bool | None, str]]:
    """Each feature against one device. The features of a run that fails are tried one by one."""
    outcomes: dict[str, tuple[bool | None, str]] = {}
    for run in map(self._applicable, features.RUNS):
      together = attempt(functools.partial(self._check_run, run))
      found = dict.fromkeys(run, together)
      if not together[0]:
        alone = {name: attempt(functools.partial(self._check_run, (name,))) for name in run}
        only_together = (False, f'Only with all of {", ".join(run)}: {together[1]}')
        found = dict.fromkeys(run, only_together) if all(ok for ok, _ in alone.values()) else alone
      outcomes |= {name: new for name, new in found.items() if outcomes.get(name, (True,))[0]}
    yield from ((name, *outcomes[name]) for name in features.FEATURES if name in outcomes)

  def modes(self) -> str:
    """`explicit` and `auto` give the same losses on the same mesh."""
    explicit, auto = (
      self._trial(self._applicable(run)) for run in (features.EXPLICIT_RUN, features.AUTO_RUN)
    )
    return compare.relative(
      'loss', auto.series('loss'), explicit.series('loss'), compare.MODE_TOLERANCE
    )

  def packing(self) -> str:
    """A row's second document gives what it gives alone."""
    batch = self._subject.plain.batches[0]
    starts = (batch.segment_ids == 2).argmax(1)
    if not starts.any():
      raise Mismatch('No row of the mini data holds two documents.')

    def to_front(array: np.ndarray) -> np.ndarray:
      return np.stack([np.roll(row, -start) for row, start in zip(array, starts, strict=True)])

    second = to_front(batch.segment_ids == 2)
    alone = self._score(to_front(batch.input_ids), second).logprobs
    packed = to_front(
      np.pad(self._score(batch.input_ids, batch.segment_ids).logprobs, [(0, 0), (0, 1)])
    )
    return compare.absolute('logprobs', (packed * second)[:, :-1], alone)

  def decoding(self) -> str:
    """Cached decoding, on a mesh, gives the log-probabilities of a whole pass on one device."""
    variant = self._subject.variant(features.settings(self._applicable(features.EXPLICIT_RUN)))
    ids = self._subject.plain.batches[0].input_ids
    longest = ids.shape[1] - variant.job.task.decode.max_steps
    prompts = [row[: 1 + 5 * index % min(longest, 16)] for index, row in enumerate(ids)]
    rollouts = Sampler(variant.program)(variant.put(self._subject.first_weights), prompts)
    rows = stack_examples(rollouts, ids.shape[1])
    scored = self._score(rows['input_ids'], rows['segment_ids']).logprobs
    sampled = np.zeros_like(scored)
    for row, rollout in zip(sampled, rollouts, strict=True):
      assert rollout.logprobs is not None
      row[: len(rollout.logprobs) - 1] = rollout.logprobs[1:]
    return compare.absolute('logprobs', sampled, scored)

  def rounding(self) -> str:
    """bfloat16, with fp8 between experts, changes the loss, but only a little."""
    rounded = {
      'FPROP_DTYPE': 'bfloat16',
      'MOE_TOKEN_DTYPE': 'float8_e4m3fn',
      'MOE_GRADIENT_QUANTIZATION': 'rowwise',
    }
    settings = features.settings(self._applicable(['expert', 'ring']))
    return self._check_rounded(self._subject.variant(settings | rounded))

  def fp8_matmuls(self) -> str:
    return self._check_eight_bits('float8_e4m3fn', ['fsdp', 'expert', 'tensor', 'ring', 'remat'])

  def int8_matmuls(self) -> str:
    return self._check_eight_bits('int8', ['context', 'auto', 'accumulation', 'all_to_all'])

  def mhc(self) -> str:
    """With three residual streams, a mesh gives what one device gives, and all weights learn."""
    subject = Subject(self._subject.experiment, self._subject.overrides, {'MHC_EXPANSION_RATE': 3})
    run = self._applicable(['context', 'expert', 'tensor', 'ring', 'remat'])
    _check_connected(subject.plain, subject.reference)
    trial = subject.variant(features.settings(run)).train(subject.first_weights)
    return compare.trials(trial, subject.reference)

  def circular(self) -> str:
    """Two stages, twice round, on layers that they do not divide, and with any residual streams."""
    layers = self._subject.knobs['NUM_LAYERS']
    more = {'NUM_LAYERS': 4 * -(-layers // 4) + 1, 'MHC_EXPANSION_RATE': 2}
    subject = Subject(self._subject.experiment, self._subject.overrides, more)
    settings = features.settings(self._applicable(features.PIPED_RUN))
    variant = subject.variant(settings | {'PIPELINE_REPEATS': 2})
    evidence.pipes(variant)
    return compare.trials(variant.train(subject.first_weights), subject.reference)

  def variations(self) -> Iterator[tuple[str, bool | None, str]]:
    """Each other way to train, on meshes and against one device."""
    own, is_plain = self._subject.knobs, self._subject.plain.job.task.train.initial_weights is None
    is_free = {
      'OBJECTIVE': type(self._subject.plain.job.task).__name__ == 'LanguageModelTask',
      'UPCYCLE_EXPERTS': is_plain and 'NUM_EXPERTS' not in own and 'HIDDEN_DIMS' in own,
    }
    for name, (knobs, runs) in features.VARIATIONS.items():
      if (first := next(iter(knobs))) in own and is_free.get(first, not own[first]):
        yield name, *attempt(functools.partial(self._check_variation, knobs, runs))

  def _check_variation(self, knobs: dict[str, Any], runs: Sequence[tuple[str, ...]]) -> str:
    given = self._subject.overrides
    subject = Subject(self._subject.experiment, Overrides({**given.knobs, **knobs}, given.edits))
    _check_connected(subject.plain, subject.reference)
    checks = MiniChecks(subject, None)
    return '; '.join(checks._check_run(checks._applicable(run)) for run in runs)

  @functools.cached_property
  def _as_configured(self) -> Trial:
    return self._subject.variant().train(self._subject.first_weights)

  def _applicable(self, names: list[str] | tuple[str, ...]) -> tuple[str, ...]:
    has_stack = bool(self._subject.plain.program.blueprint.placements)
    names = [name for name in names if has_stack or name != 'pipeline']
    return features.applicable(names, self._subject.knobs, self.has_experts)

  def _check_eight_bits(self, dtype: str, run: list[str]) -> str:
    settings = features.settings(self._applicable(run))
    variant = self._subject.variant(settings | {'MATMUL_DTYPE': dtype})
    evidence.rounds_operands(variant)
    return self._check_rounded(variant)

  def _check_rounded(self, variant: Variant) -> str:
    got, expected = variant.train(self._subject.first_weights), self._subject.reference
    if np.array_equal(got.series('loss'), expected.series('loss')):
      raise Mismatch('Lower precision changed nothing.')
    compare.relative('grad_norm', got.series('grad_norm')[0], expected.series('grad_norm')[0], 0.2)
    scale = np.maximum(np.abs(expected.series('loss')), 1)  # A policy's loss may be near zero.
    error = (got.series('loss') - expected.series('loss')) / scale
    return compare.relative('loss', 1 + error, np.ones_like(error), _ROUNDED_LOSS_TOLERANCE)

  def _check_run(self, run: tuple[str, ...]) -> str:
    return compare.trials(self._trial(run), self._subject.reference)

  def _trial(self, run: tuple[str, ...]) -> Trial:
    if run not in self._trials:
      variant = self._subject.variant(features.settings(run))
      for name in filter(_EVIDENCE.__contains__, run):
        _EVIDENCE[name](variant)
      replays = any(features.FEATURES[name].replays for name in run)
      self._trials[run] = (
        self._replay(variant) if replays else variant.train(self._subject.first_weights)
      )
    return self._trials[run]

  def _replay(self, variant: Variant) -> Trial:
    """Trains on the reference run's recorded routes, after checking that other routes matter."""
    reference = self._subject.reference
    taken = zip(variant.batches, self._subject.plain.routes_in_training(reference), strict=True)
    batches = [batch._replace(forced_routed_experts=routes) for batch, routes in taken]

    first, shape = batches[0], variant.program.blueprint.limits.routes
    assert shape is not None
    recorded = first.forced_routed_experts
    shifted = np.where(recorded < 0, recorded, (recorded + 1) % shape.num_experts)
    returned = self._score(first.input_ids, first.segment_ids, shifted).routed_experts
    if returned is None or not np.array_equal(returned, shifted):
      raise Mismatch('Forced routes do not come back unchanged from `score`.')
    other = variant.train(reference.weights[0], [first._replace(forced_routed_experts=shifted)])
    unchanged = max(compare.gradient_errors(other, reference).values()) < 0.1
    if unchanged or other.steps[0]['loss'] == reference.steps[0]['loss']:
      raise Mismatch('Shifted routes change neither the loss nor the gradients.')
    return variant.train(reference.weights[0], batches)

  def _score(
    self, ids: np.ndarray, segments: np.ndarray, routes: np.ndarray | None = None
  ) -> Scores:
    plain = self._subject.plain
    if routes is None and (shape := plain.program.blueprint.limits.routes):
      # Live routing spelt out, so that one compilation serves with and without forced routes.
      routes = np.full((*ids.shape, len(shape.moe_layers), shape.top_k), ROUTE_LIVE, np.int32)
    return self._scorer(plain.put(self._subject.first_weights), ids, segments, routes)

  @functools.cached_property
  def _scorer(self) -> Scorer:
    return Scorer(self._subject.plain.program)


def _check_connected(variant: Variant, trial: Trial) -> str:
  blueprint, cut_off = variant.program.blueprint, []
  for path in trial.gradients[0]:
    names = blueprint.layer_names(path)
    # In any step, since a weight behind one that starts at zero has to wait for its gradient.
    reached = np.any([step[path].reshape(len(names), -1).any(1) for step in trial.gradients], 0)
    cut_off += [name for name, is_reached in zip(names, reached, strict=True) if not is_reached]
  if cut_off:
    raise Mismatch(
      f'These weights are cut off from the loss: {", ".join(cut_off[:8])}. '
      "Remove them, or declare them with role='frozen'."
    )
  return f'{len(trial.gradients[0])} weights'
