"""`--mode=list`."""

import inspect
from typing import Any

from paxml_moe import experiment_registry
from paxml_moe.launcher.launch import Launch
from paxml_moe.utils.formatting import format_table


def run(launch: Launch) -> Any:
  found, rows = [], [('experiment', 'topology', 'tags', '')]
  for entry in experiment_registry.select(launch.flags.exp, launch.flags.tags):
    topology = getattr(entry.experiment(), 'TOPOLOGY', None)
    gist = inspect.cleandoc(vars(entry.experiment).get('__doc__') or '').partition('\n')[0]
    found.append({'name': entry.name, 'tags': entry.tags, 'topology': topology})
    rows.append((entry.experiment.__name__, topology or 'any', ','.join(entry.tags), gist))
  print(format_table(rows))
  return found
