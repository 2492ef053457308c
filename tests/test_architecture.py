import ast
import collections
import functools
import graphlib
import pathlib
import re

import pytest

from paxml_moe.sharding.axes import MESH_AXES

ROOT = pathlib.Path(__file__).parents[1]
FOLDERS = ['paxml_moe', 'layers', 'tasks', 'experiments']
# Each package or module imports only from the levels before its own.
LEVELS = [
  'errors context utils',
  'hardware base_experiment templates metrics metric_writers',
  'distributed',
  'storage',
  'experiment_registry data',
  'sharding',
  'kernels',
  'weights',
  'base_layer',
  'expert_parallel pipeline',
  'model layers',
  'training',
  'base_task',
  'training.step tasks',
  'program',
  'inference cost_model',
  'compilation rl',
  'config',
  'jobs planning sweep',
  'hf training.loop report',
  'launcher experiments policy',
  'api',
  '__main__ saved_model',
]
# What reaches into another library, and the test that shows when that library changes.
FENCED = {
  (
    'kernels/attention/splash.py',
    'splash_attention_kernel._splash_attention_bwd',
  ): 'test_keys_that_go_round_the_ring_give_the_formula',
  ('base_layer/layer.py', 'nn.module._context'): 'test_a_template_is_built_outside_its_parent',
  ('kernels/mosaic_gpu.py', 'tokamax._src'): 'test_quickstart_compiles_for_one_h100',
  (
    'launcher/compilation_cache.py',
    'warnings.showwarning',
  ): 'test_a_torn_entry_of_the_compilation_cache',
  ('launcher/runtime.py', 'jax._src'): 'test_a_lone_process_that_has_joined',
  ('hardware/platforms.py', 'jax._src'): 'test_a_cublas_that_corrupts_results_is_refused',
  ('distributed/processes.py', 'jax._src'): 'test_two_processes_train_as_one',
  ('training/loop/watchdog.py', 'sys._current_frames'): 'test_a_hang_ends_with_the_stacks',
  ('jobs/orbax_library.py', 'sys.unraisablehook'): 'test_a_full_disk_is_a_clear_error',
  ('data/sources/streams.py', 'datasets.config.HF_UPDATE_DOWNLOAD_COUNTS'): 'test_no_download',
}


@functools.cache
def nodes_in(folder):
  files = [file.relative_to(ROOT) for file in sorted((ROOT / folder).rglob('*.py'))]
  return [(file, node) for file in files for node in ast.walk(ast.parse((ROOT / file).read_text()))]


def imported_by(node):
  if isinstance(node, ast.Import):
    return [alias.name for alias in node.names]
  return (
    [f'{node.module}.{alias.name}' for alias in node.names]
    if isinstance(node, ast.ImportFrom)
    else []
  )


@functools.cache
def module_of(file):
  return '.'.join(file.with_suffix('').parts).removeprefix('paxml_moe.').removesuffix('.__init__')


@functools.cache
def import_graph():
  """Late imports, and those for a type checker, count too."""
  found = [(module_of(file), node) for folder in FOLDERS for file, node in nodes_in(folder)]
  graph = {module: set() for module, _ in found}
  for module, node in found:
    for name in (one for one in imported_by(node) if one.startswith('paxml_moe.')):
      name = name.removeprefix('paxml_moe.')
      graph[module].add(name if name in graph else name.rpartition('.')[0])
  del graph['__init__']  # It runs before any of them.
  return graph


def test_imports_run_down_the_levels():
  level = {name: number for number, names in enumerate(LEVELS) for name in names.split()}

  def part_of(module):
    two = '.'.join(module.split('.')[:2])
    return two if two in level else module.partition('.')[0]

  graph = import_graph()
  edges = {(part_of(module), part_of(used)) for module in graph for used in graph[module]}
  assert level.keys() == set(map(part_of, graph))
  assert {
    (user, used) for user, used in edges if user != used and level[user] <= level[used]
  } == set()


def test_no_modules_import_each_other_in_a_cycle():
  assert len(list(graphlib.TopologicalSorter(import_graph()).static_order())) > 200


def test_only_modules_that_the_manual_shows_lie_at_the_top():
  loose = [file.stem for file in (ROOT / 'paxml_moe').glob('[!_]*.py')]
  manual = ''.join(page.read_text() for page in ROOT.glob('docs/**/*.md'))
  is_shown = {name: re.search(rf'(`|paxml_moe\.|import ){name}\b', manual) for name in loose}
  assert {name for name in loose if not is_shown[name]} <= {'templates'}


def test_each_patch_or_private_name_of_another_library_is_fenced_by_a_test():
  found, libraries = set(), collections.defaultdict(set)
  nodes = [pair for folder in FOLDERS for pair in nodes_in(folder)]
  for file, node in nodes:
    for alias, name in zip(getattr(node, 'names', ()), imported_by(node), strict=False):
      if not name.startswith('paxml_moe'):
        libraries[file].add(alias.asname or alias.name.partition('.')[0])
        found |= {(file, match[0]) for match in [re.match(r'[\w.]*?\._[a-z]\w*', name)] if match}
  for file, node in nodes:
    if isinstance(node, ast.Attribute) and re.fullmatch(r'[\w.]+', name := ast.unparse(node)):
      is_private = re.match('_[a-z]', node.attr) and name != 'os._exit'  # That one is documented.
      if name.partition('.')[0] in libraries[file] and (
        is_private or isinstance(node.ctx, ast.Store)
      ):
        found.add((file, name))
  assert {(str(file).removeprefix('paxml_moe/'), name) for file, name in found} == FENCED.keys()
  tests = ''.join(file.read_text() for file in (ROOT / 'tests').rglob('test_*.py'))
  assert [name for name in FENCED.values() if f'def {name}' not in tests] == []


@pytest.mark.parametrize('folder', FOLDERS)
def test_the_product_imports_no_torch_and_of_transformers_only_its_chat_utilities(folder):
  names = {name for _, node in nodes_in(folder) for name in imported_by(node)}
  packages = {name.partition('.')[0] for name in names if 'transformers.utils.chat_' not in name}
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


def test_no_test_imports_from_another():
  found = [(str(file), name) for file, node in nodes_in('tests') for name in imported_by(node)]
  assert [(file, name) for file, name in found if re.search(r'^tests\..*\btest_', name)] == []
