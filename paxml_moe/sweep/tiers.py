"""Which checks each tier makes."""

from collections.abc import Callable, Iterator

from paxml_moe.base_experiment import BaseExperiment
from paxml_moe.config.job import Overrides
from paxml_moe.sweep.full_size import FullSizeChecks
from paxml_moe.sweep.goldens import Golden
from paxml_moe.sweep.mini_size import MiniChecks
from paxml_moe.sweep.results import Result, attempt
from paxml_moe.sweep.subject import Subject

TIERS = ('quick', 'full', 'compile')


def check_experiment(
  experiment: type[BaseExperiment],
  tier: str = 'quick',
  overrides: Overrides | None = None,
  goldens: str | None = None,
  update_goldens: bool = False,
) -> Iterator[Result]:
  """Needs eight devices. Overrides turn the golden checks off."""
  subject = Subject(experiment, overrides or Overrides())
  golden = None if overrides else Golden.of(experiment, goldens, update_goldens)
  full_size, mini = FullSizeChecks(subject, golden), MiniChecks(subject, golden)

  def results(*checks: Callable[[], str]) -> list[Result]:
    return [Result(experiment.__name__, check.__name__, *attempt(check)) for check in checks]

  yield from (found := results(full_size.config, full_size.trace))
  has_target = found[1].passed and subject.full_size.task.mesh.topology is not None
  if tier == 'compile':
    if has_target:
      yield from (found := results(full_size.fits))
      yield from results(full_size.memory) if golden and not found[0].failed else ()
    return
  yield from results(mini.losses, mini.connected)
  if tier == 'full':
    yield from results(full_size.lower) if has_target else ()
    runs, detail = attempt(lambda: f'{len(subject.reference.steps)} steps')
    yield Result(experiment.__name__, 'one_device', runs, detail)
    if runs:
      yield from (Result(experiment.__name__, *outcome) for outcome in mini.features())
      yield from results(mini.modes, mini.packing, mini.decoding, mini.rounding)
      if 'MATMUL_DTYPE' in subject.knobs:
        yield from results(mini.fp8_matmuls, mini.int8_matmuls)
      yield from results(mini.mhc) if 'MHC_EXPANSION_RATE' in subject.knobs else ()
      yield from results(mini.circular) if mini.has_stages else ()
      yield from (Result(experiment.__name__, *outcome) for outcome in mini.variations())
