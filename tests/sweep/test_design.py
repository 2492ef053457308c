"""The full tier's covering design, a fixed slice of its runs, and all of them."""

import itertools
import json
import pathlib
import re
import subprocess
import sys

import fiddle as fdl
import jax
import pytest

from paxml_moe.config.job import Overrides
from paxml_moe.errors import UserError
from paxml_moe.layers.moe.router import Router
from paxml_moe.sweep import design, families, runs
from paxml_moe.sweep.features.declaration import FEATURES
from paxml_moe.sweep.subject import Subject
from tests.sweep import designs, traces

ROOT = pathlib.Path(__file__).parents[2]
EIGHT_BITS = {'rounding', 'fp8_matmuls', 'int8_matmuls'}
ROUNDING = {'bfloat16', *EIGHT_BITS}
OBJECTIVES = {'next_token', 'dpo', 'distillation', 'grpo', 'gspo'}
OF_EXPERTS = {'ring', 'ring_3d', 'all_to_all', 'overflow', 'token_chunks', 'expert_chunks'}
OF_EXPERTS |= {'rounding', 'replay', 'jitter', 'batch_balance'}
VALUES_OF_ONE_KNOB = [
  OBJECTIVES,
  {'ring', 'ring_3d', 'all_to_all'},
  {'remat', 'names'},
  {'fp8_matmuls', 'int8_matmuls'},
  {'muon', 'adafactor'},
]
REFUSED = [{'lora', 'qk_clip'}, {'quantized_base', 'qk_clip'}, {'all_to_all', 'rounding'}]


def proves(run, *names):
  """A run with fewer bits has a wider tolerance, which proves nothing of features with more."""
  is_fair = all(x.isdisjoint(run.features) == x.isdisjoint(names) for x in (ROUNDING, EIGHT_BITS))
  return {*names} <= {*run.features} and is_fair


@pytest.mark.slow
def test_every_pair_meets_unless_it_is_two_values_of_one_knob_or_is_refused():
  pairs = itertools.combinations(FEATURES, 2)
  apart = {
    frozenset(pair) for pair in pairs if not any(proves(run, *pair) for run in designs.runs())
  }
  groups = [*VALUES_OF_ONE_KNOB, *REFUSED]
  assert apart == {frozenset(pair) for one in groups for pair in itertools.combinations(one, 2)}


@pytest.mark.parametrize('pair', REFUSED, ids=lambda pair: ','.join(sorted(pair)))
def test_the_pairs_that_are_left_out_are_refused(pair):
  subject = Subject(designs.BUILT_IN['Mixtral8x7B'], Overrides())
  for name in pair:
    subject = subject.with_knobs(FEATURES[name].other_result)
  with pytest.raises(UserError, match='Choose one|needs the ring'):
    subject.variant(runs.settings(pair))


def test_every_experiments_family_meets_every_feature_that_it_has():
  chosen = families.distinct(designs.every_experiment())
  for one in designs.every_experiment():
    one = next(other for other in chosen if {*other.kinds} & {*one.kinds})
    own = [run for run in designs.runs() if run.family == one.name]
    missed = {name for name in FEATURES if not any(proves(run, name) for run in own)}
    config = Subject(designs.BUILT_IN[one.name], Overrides()).job().settings()
    is_dense = 'MixtureOfExperts' not in config.values()
    excused = {'next_token', *(OF_EXPERTS if is_dense else ['upcycling'])}
    if one.name == 'DeepSeekV4Flash' or any(
      path.endswith('qk_norm_tpl') and text != 'None' for path, text in config.items()
    ):
      excused.add('qk_clip')
    if 'GatedResidual' in config.values():  # It has residual streams of its own.
      excused.add('mhc')
    assert missed <= excused | (OBJECTIVES if one.name == 'PolicyGradient' else set()), one.name


def test_in_each_low_precision_a_family_compares_all_its_weights_on_a_sorted_dispatch():
  trained = [
    run
    for run in designs.runs()
    if {'lora', 'quantized_base', 'frozen', 'mtp'}.isdisjoint(run.features)
  ]
  for family in families.distinct(designs.every_experiment()):
    own = design.own_features(family)
    for name in ROUNDING.intersection(own):
      names = {name} | {'ring'}.intersection(own)
      assert any(proves(run, *names) for run in trained if run.family == family.name), name


def test_one_family_alone_gets_every_pair_of_its_features():
  (mixtral,) = (one for one in designs.every_experiment() if one.name == 'Mixtral8x7B')
  found = design.cover([mixtral])
  for pair in itertools.combinations(FEATURES.keys() - {'upcycling'}, 2):
    is_impossible = any({*pair} <= group for group in [*VALUES_OF_ONE_KNOB, *REFUSED])
    assert any(proves(run, *pair) for run in found) != is_impossible, pair


@pytest.mark.parametrize('weight', [0.0, 0.01])
def test_a_router_that_has_no_scope_is_not_asked_to_balance_the_batch(weight):
  class Scoped(designs.BUILT_IN['Mixtral8x7B']):
    BALANCE_LOSS_WEIGHT = weight

  class Unscoped(Scoped):
    def router(self, layer):
      sizes = {'num_experts': self.NUM_EXPERTS, 'top_k': self.EXPERTS_PER_TOKEN}
      return fdl.Config(Router, **sizes, balance_loss_weight=self.BALANCE_LOSS_WEIGHT)

  scoped, unscoped = (
    families.family_of(Subject(one, Overrides()), '').features for one in (Scoped, Unscoped)
  )
  assert scoped.keys() - unscoped.keys() == {'batch_balance'}


def test_the_manual_lists_every_feature():
  listed = re.findall(r'^\| `(\w+)` \|', (ROOT / 'docs/architecture.md').read_text(), re.M)
  assert {*listed} >= FEATURES.keys()


def test_each_feature_without_evidence_of_its_own_is_looked_for_in_the_trace():
  assert traces.IN_TRACE.keys() == {name for name, one in FEATURES.items() if not one.acted}


@pytest.mark.slow
def test_a_slice_of_the_runs_agrees_with_one_device():
  """Mixtral's first run with `context`, and its first in lower precision with `rounding`."""
  checks = runs.RunChecks(Subject(designs.BUILT_IN['Mixtral8x7B'], Overrides()))
  own = [run.features for run in designs.runs() if run.family == 'Mixtral8x7B']
  for feature in ('context', 'rounding'):
    names = next(names for names in own if feature in names)
    with traces.required():
      outcome = checks.check(names)
    assert outcome.passed and not outcome.ineffective, (names, outcome)


@pytest.mark.slow
def test_the_evidence_of_each_feature_is_absent_from_some_run_without_it():
  """Mixtral's runs, and the smallest that upcycles."""
  upcycled = (run for run in designs.runs() if 'upcycling' in run.features)
  chosen = [run for run in designs.runs() if run.family == 'Mixtral8x7B']
  chosen.append(min(upcycled, key=lambda run: (-design.bits(run.features), len(run.features))))
  checks = {
    name: runs.RunChecks(Subject(designs.BUILT_IN[name], Overrides())) for name, _ in chosen
  }
  seen_idle = set()
  for family, names in chosen:
    run, expected = checks[family].make(names)
    runs.assert_agrees(names, run, expected)
    ineffective = {name for name in FEATURES if not traces.has_acted(name, run)}
    assert ineffective.isdisjoint(names) and traces.crosses_tiles(run), names
    seen_idle |= ineffective
    jax.clear_caches()
  assert seen_idle == FEATURES.keys()


@pytest.mark.slow
def test_the_full_tier_passes_for_the_registry(tmp_path):
  flags = [
    '--mode=sweep',
    '--tier=full',
    f'--job_log_dir={tmp_path}',
    f'--json={tmp_path}/out.json',
  ]
  command = [sys.executable, '-m', 'tests.sweep.traces', *flags]
  done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
  assert done.returncode == 0, done.stdout + done.stderr
  results = json.loads((tmp_path / 'out.json').read_text())
  passed = {(result['experiment'], result['check']) for result in results if result['passed']}
  assert passed >= {(family, name) for family, names in designs.runs() for name in names}
