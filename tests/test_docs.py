import pathlib
import re
import sys
import types

import pytest

from paxml_moe import experiment_registry
from paxml_moe.config.job import Job, Overrides
from paxml_moe.sweep.tiers import check_experiment

ROOT = pathlib.Path(__file__).parents[1]


def run_examples(page, monkeypatch):
  monkeypatch.setattr(experiment_registry, '_entries', {})
  monkeypatch.setitem(sys.modules, 'example', module := types.ModuleType('example'))
  for block in re.findall(r'```python\n(.*?)```', (ROOT / 'docs' / page).read_text(), re.DOTALL):
    exec(block, vars(module))
  return module


def test_the_example_experiments_build(monkeypatch):
  page = run_examples('experiments.md', monkeypatch)
  assert Job.create(page.SmallMoe).program(8).blueprint.limits.routes.num_experts == 32
  routes = Job.create(page.SigmoidAfterOneDenseLayer).program(8).blueprint.limits.routes
  assert routes.moe_layers == (1, 2, 3)
  assert Job.create(page.Wide, mini=True).experiment.HEAD_DIMS == 16


def test_the_example_policy_builds(monkeypatch):
  page = run_examples('replay.md', monkeypatch)
  assert Job.create(page.MyPolicy, mini=True).task.clip_high == 0.28


@pytest.mark.parametrize('tier', ['quick', pytest.param('full', marks=pytest.mark.slow)])
def test_the_example_router_passes_the_sweep(monkeypatch, tier):
  page = run_examples('layers.md', monkeypatch)
  results = check_experiment(page.CosineMoe, tier, Overrides({'SEED': 1}))
  assert [result for result in results if not result.passed] == []


@pytest.mark.parametrize(
  'page', [ROOT / 'README.md', *sorted(ROOT.glob('docs/*.md'))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
  targets = re.findall(r'\]\((?!https?:)([^)#]+)', page.read_text())
  assert [target for target in targets if not (page.parent / target).exists()] == []
