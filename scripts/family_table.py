"""Rewrites the table in docs/families.md from the registry: python -m scripts.family_table"""

import pathlib
import re

from paxml_moe import experiment_registry, experiments
from paxml_moe.hf import formats
from paxml_moe.sweep.goldens import Golden

PAGE = pathlib.Path(__file__).parents[1] / 'docs' / 'families.md'
_HEADER = '| Family | `model_type` | What sets it apart | Experiment | Parameters | Devices |'


def table() -> str:
  experiments.register_all()
  entries = experiment_registry.select('paxml_moe.experiments.families.*')
  registered = {entry.experiment for entry in entries}
  model_types = {one.family: f'`{one.model_type}`' for one in formats.registered()}
  rows, seen = [_HEADER, '|---|---|---|---|--:|---|'], set()
  for experiment in (entry.experiment for entry in entries):
    family = next(parent for parent in experiment.__mro__ if parent not in registered)
    about = [f'`{family.__name__}`', model_types.get(family, ''), ' '.join(family.__doc__.split())]
    parameters = Golden.of(experiment).expected('config', '').split()[0]
    own = [f'`{experiment.__name__}`', parameters, experiment.TOPOLOGY or 'any']
    cells = ([''] * 3 if family in seen else about) + own
    rows.append(''.join(f'| {cell} ' if cell else '| ' for cell in cells) + '|')
    seen.add(family)
  return '\n'.join(rows) + '\n'


def updated_page() -> str:
  return re.sub(r'\| Family \|.*\n(\|.*\n)+', lambda _: table(), PAGE.read_text(), count=1)


if __name__ == '__main__':
  PAGE.write_text(updated_page())
