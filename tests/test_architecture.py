import ast
import pathlib
import re

import pytest

from paxml_moe.sharding.axes import MESH_AXES

ROOT = pathlib.Path(__file__).parents[1]
LEVELS = ['paxml_moe', 'layers', 'tasks', 'experiments']


def nodes_in(folder):
  for file in sorted((ROOT / folder).rglob('*.py')):
    for node in ast.walk(ast.parse(file.read_text())):
      yield file.relative_to(ROOT), node


def imported_by(node):
  if isinstance(node, ast.Import):
    return [alias.name for alias in node.names]
  return (
    [f'{node.module}.{alias.name}' for alias in node.names]
    if isinstance(node, ast.ImportFrom)
    else []
  )


@pytest.mark.parametrize('folder', LEVELS[:-1])
def test_imports_run_one_way(folder):
  above = tuple(f'paxml_moe.{name}.' for name in LEVELS[LEVELS.index(folder) + 1 :])
  found = [(file, name) for file, node in nodes_in(folder) for name in imported_by(node)]
  assert found and [(file, name) for file, name in found if f'{name}.'.startswith(above)] == []


@pytest.mark.parametrize('folder', LEVELS)
def test_the_product_never_imports_torch_or_transformers(folder):
  packages = {name.partition('.')[0] for _, node in nodes_in(folder) for name in imported_by(node)}
  assert not packages & {'torch', 'transformers', 'pickle'}


def test_no_layer_names_a_model_a_mesh_axis_or_a_sharding_mode():
  models = re.compile('llama|qwen|deepseek|gemma|mixtral|mistral|envy', re.IGNORECASE)
  found = []
  for file, node in nodes_in('layers'):
    name = getattr(node, 'id', None) or getattr(node, 'attr', None) or getattr(node, 'name', None)
    is_setting = isinstance(node, ast.Constant) and node.value in (*MESH_AXES, 'explicit', 'auto')
    if is_setting or models.search(str(name)):
      found.append(f'{file}:{node.lineno}')
  assert found == []
