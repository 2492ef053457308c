import pytest

from paxml_moe import experiment_registry, experiments
from paxml_moe.errors import UserError

USER_FILE = """
from paxml_moe import experiment_registry
from paxml_moe.experiments import quickstart

@experiment_registry.register(tags=['mine'])
class Quickstart(quickstart.Quickstart):
  SEED = 5
"""


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
  experiments.register_all()
  monkeypatch.setattr(experiment_registry, '_entries', dict(experiment_registry._entries))


def test_any_unique_suffix_names_an_experiment():
  names = ['Quickstart', 'quickstart.Quickstart', 'paxml_moe.experiments.quickstart.Quickstart']
  assert {experiment_registry.get(name).__name__ for name in names} == {'Quickstart'}


def test_a_users_file_registers_beside_ours_and_a_shared_suffix_lists_its_matches(tmp_path):
  (tmp_path / 'beside.py').write_text(USER_FILE)
  assert experiment_registry.get(f'{tmp_path}/beside.py:Quickstart').SEED == 5
  assert [entry.name for entry in experiment_registry.select(tags=['mine'])] == [
    'beside.Quickstart'
  ]
  with pytest.raises(UserError, match='any of: beside.Quickstart, paxml_moe'):
    experiment_registry.get('Quickstart')


def test_a_users_module_is_imported_by_its_dotted_name(tmp_path, monkeypatch):
  (tmp_path / 'dotted.py').write_text(USER_FILE)
  monkeypatch.syspath_prepend(tmp_path)
  assert experiment_registry.get('dotted.Quickstart').SEED == 5


def test_registering_twice_is_an_error():
  with pytest.raises(UserError, match='registered twice'):
    experiment_registry.register(experiment_registry.get('Quickstart'))


def test_a_glob_matches_class_names():
  names = [entry.experiment.__name__ for entry in experiment_registry.select('Llama4*')]
  assert names == ['Llama4Explicit128E', 'Llama4Explicit16EZero1']


@pytest.mark.parametrize('name', ['Quickstrat', 'no.such.Quickstar'])
def test_an_unknown_name_offers_the_nearest(name):
  with pytest.raises(UserError, match='Did you mean Quickstart'):
    experiment_registry.get(name)
