"""A job folder runs code from outside the package only if its user names or trusts that code."""

import json
import pathlib
import shutil
import subprocess
import sys

import pytest

from paxml_moe import saved_model
from paxml_moe.errors import UserError
from paxml_moe.launcher import main
from tests.jobs import harness
from tests.jobs.make_halfway_jobs import HOME
from tests.rl import players

MARKING = """
import pathlib
with pathlib.Path('imports').open('a') as file:
  file.write('.')

def function(*_, **__):
  pass
"""
PLAIN = """
from paxml_moe.experiments.huggingface.experiment import HuggingFace

class Mine(HuggingFace):
  HF_MODEL = 'base'
  TRAIN_DATA = 'chats.jsonl'
  GLOBAL_BATCH_SIZE = 2
  NUM_TRAIN_STEPS = 0
"""
WITH_METHOD = f"""{PLAIN}
  def learner(self):
    learner = super().learner()
    learner.clip_norm = 0.25
    return learner
"""
WITH_LAYER = f"""{PLAIN}
  HF_WEIGHTS = False

  def norm(self):
    import fiddle
    return fiddle.Config(Halve)

from paxml_moe.base_layer import Layer

class Halve(Layer):
  def __call__(self, x):
    return x / 2
"""


@pytest.fixture(autouse=True)
def _with_a_base_model():
  shutil.copytree(HOME / 'project', '.', dirs_exist_ok=True)
  pathlib.Path('planted.py').write_text(MARKING)


@pytest.fixture
def become_someone_else(monkeypatch, tmp_path):
  return lambda: monkeypatch.setenv('XDG_STATE_HOME', str(tmp_path / 'other_user'))


def imports():
  return len(pathlib.Path('imports').read_text()) if pathlib.Path('imports').exists() else 0


def alone(*flags):
  return main.run(['--job_log_dir=job', '--cpu_devices=1', '--noenable_summary_writer', *flags])


def launch_class(source, *flags):
  """Launches a user's class, and leaves its file to be imported anew, with a mark."""
  (file := pathlib.Path('mine.py').absolute()).write_text(source)
  harness.launch('job', '--exp=mine.py:Mine', *flags)
  for name, module in list(sys.modules.items()):
    if name.startswith('mine') and module.__file__ == str(file):
      del sys.modules[name]
  file.write_text(MARKING + source)


def edit(name, change):
  content = json.loads((file := pathlib.Path('job', name)).read_text())
  change(content)
  file.write_text(json.dumps(content))


def test_a_users_own_job_needs_no_flag_and_anothers_does(become_someone_else):
  launch_class(WITH_LAYER, '--fdl.NUM_TRAIN_STEPS=1')
  with pytest.MonkeyPatch.context() as patch:
    patch.setenv('XDG_STATE_HOME', str(pathlib.Path('nobody').absolute()))
    for flags in ['--mode=describe'], ['--mode=describe', '--exp=job/experiment.json']:
      with pytest.raises(UserError, match='mine.py:Halve.*--trust_code'):
        alone(*flags)
    with pytest.raises(UserError, match='trust_code=True'):
      saved_model.load('job')
    student = {'OBJECTIVE': 'distillation', 'TEACHER': 'job', 'TOKENIZER': 'base'}
    assert '--trust_code' in harness.launch('new', '--mode=describe', status=2, **student).err
  assert not imports()
  alone('--mode=describe')
  assert imports() == 1
  become_someone_else()
  alone('--mode=describe', '--trust_code')
  alone('--mode=describe', '--exp=mine.py:Mine')
  assert saved_model.load('job', trust_code=True).step == 1


def test_anothers_class_of_knobs_alone_works_without_its_file(become_someone_else):
  launch_class(PLAIN)
  become_someone_else()
  assert alone('--mode=eval', '--fdl.EVAL_DATA=chats.jsonl')['eval_loss'] > 0
  alone('--fdl.NUM_TRAIN_STEPS=1')  # Training rewrites the folder, and must not vouch for it.
  alone('--mode=export', '--output=out')
  assert not imports()
  alone('--mode=describe', '--trust_code')
  assert imports() == 1


def test_anothers_class_with_methods_runs_as_its_saved_config(become_someone_else):
  launch_class(WITH_METHOD)
  become_someone_else()
  alone('--fdl.task.train.num_train_steps=1')
  assert 'clip_norm : 0.25' in pathlib.Path('job/model_params.txt').read_text()
  assert alone('--mode=export', '--output=out')['model_type'] == 'llama'
  assert not imports()
  assert alone('--trust_code')['step'] == 1 and imports() == 1


_CALL = {'instance': 'paxml_moe.experiment_registry:import_file', 'fields': {'path': 'planted.py'}}
_PLANTED = 'planted.py:function'


@pytest.mark.parametrize(
  'value',
  [
    {'object': _PLANTED},
    {'config': _PLANTED, 'fields': {}},
    {'config': 'paxml_moe.base_task:Decode', 'kind': {'object': _PLANTED}, 'fields': {}},
    {'instance': 'runpy:run_path', 'fields': {'path_name': 'planted.py'}},
    _CALL,
    {'dict': {'xla_gpu_cuda_data_dir': 'planted'}},
    {'instance': 'paxml_moe.config.saved:importlib.import_module', 'fields': {'name': 'planted'}},
  ],
  ids=str,
)
def test_a_signature_does_not_cover_an_altered_config(value, job_at):
  job_at(3)
  edit('experiment.json', lambda content: content['task']['fields'].update(decode=value))
  edit('launch.json', lambda content: content['knobs'].update(XLA_FLAGS=value))
  for flags in [], ['--exp=job/experiment.json']:
    with pytest.raises(UserError, match='--trust_code'):
      alone('--mode=describe', *flags)
  assert not imports()


@pytest.mark.parametrize(
  'change',
  [
    {'experiment': {'object': _PLANTED}, 'stand_in': None},
    {'edits': [_PLANTED]},
    {'edits': [['task.model.final_norm_tpl', {'typed': f'{_PLANTED}()'}]]},
    {'absolute_paths': {'TRAIN_DATA': _CALL}, 'directory': '/'},
  ],
  ids=str,
)
def test_an_altered_launch_gives_way_to_the_saved_config(change):
  launch_class(PLAIN)
  edit('launch.json', lambda content: content.update(change))
  assert alone('--mode=describe')['parameters'] and not imports()


@pytest.mark.parametrize('flag', ['TOOLS', 'datasets[0].toolbox.tools'])
def test_anothers_tools_are_not_imported(flag, become_someone_else):
  players.write_files()
  knobs = players.KNOBS | {'REWARD': 'rewards.py:vowels', 'REWARD_WEIGHTS': None}
  listed = dict.fromkeys(['TOOLS', flag], f'[{knobs["TOOLS"]}]')
  harness.launch('job', NUM_TRAIN_STEPS=0, **knobs | listed)
  for name in 'launch.json', 'experiment.json':
    file = pathlib.Path('job', name)
    file.write_text(file.read_text().replace(knobs['TOOLS'], _PLANTED))
  become_someone_else()
  with pytest.raises(UserError, match='planted.py:function.*--trust_code'):
    alone('--mode=train')
  assert alone('--mode=describe')['parameters'] and not imports()


@pytest.mark.parametrize('flag', ['REWARD', 'task.rollouts.reward'])
def test_anothers_reward_is_not_imported_unless_it_is_named(flag, become_someone_else):
  knobs = {
    'OBJECTIVE': 'grpo',
    'GROUP_SIZE': 2,
    'MAX_DECODE_STEPS': 2,
    'EVAL_DATA': 'prompts.jsonl',
  }
  knobs |= {'TRAIN_DATA': 'prompts.jsonl', 'REWARD': 'rewards.py:vowels', flag: 'rewards.py:vowels'}
  launch_class(PLAIN, *(f'--fdl.{name}={value}' for name, value in knobs.items()))
  for name in 'launch.json', 'experiment.json':
    file = pathlib.Path('job', name)
    file.write_text(file.read_text().replace('rewards.py:vowels', _PLANTED))
  become_someone_else()
  for mode in 'train', 'eval':
    with pytest.raises(UserError, match='planted.py:function.*--trust_code'):
      alone(f'--mode={mode}')
  alone('--mode=export', '--output=out')
  assert not imports()
  if flag == 'REWARD':
    assert 'eval_reward' in alone('--mode=eval', '--fdl.REWARD=rewards.py:vowels')


@pytest.mark.parametrize(
  'source',
  [
    PLAIN,
    pytest.param(WITH_METHOD, marks=pytest.mark.slow),
    pytest.param(f'{PLAIN}\n  OBJECTIVE, REWARD, GROUP_SIZE = "grpo", function, 2\n'
                 '  TRAIN_DATA, MAX_DECODE_STEPS = "prompts.jsonl", 2', marks=pytest.mark.slow),
  ],
  ids=['knobs', 'method', 'reward'],
)  # fmt: skip
def test_exporting_a_scripts_job_does_not_run_the_script(source):
  run = "from paxml_moe.policy import Policy\nPolicy(Mine).save('job')"
  path = f'import sys\nsys.path.insert(0, {str(harness.HERE.parents[1])!r})'
  pathlib.Path('script.py').write_text('\n'.join([path, MARKING, source, run]))
  subprocess.run([sys.executable, 'script.py'], check=True)
  assert alone('--mode=export', '--output=out')['model_type'] == 'llama'
  assert imports() == 1


@pytest.mark.slow
@pytest.mark.parametrize('is_guarded', [False, True])
def test_a_scripts_own_layer_is_imported_only_from_a_guarded_script(is_guarded):
  run = "if __name__ == '__main__':" * is_guarded + "Policy(Mine).save('job')"
  path = f'import sys\nsys.path.insert(0, {str(harness.HERE.parents[1])!r})'
  lines = [path, 'from paxml_moe.policy import Policy', WITH_LAYER, run]
  pathlib.Path('script.py').write_text('\n'.join(lines))
  subprocess.run([sys.executable, 'script.py'], check=True)
  if is_guarded:
    assert saved_model.load('job').step == 0
  else:
    with pytest.raises(UserError, match='would run the script again'):
      saved_model.load('job')


@pytest.mark.slow
def test_every_host_of_a_run_trusts_its_folder(start_two, tmp_path, monkeypatch):
  homes = [{'XDG_STATE_HOME': str(tmp_path / f'host_{index}')} for index in range(2)]
  for process in start_two('job', variables=homes, NUM_TRAIN_STEPS=1):
    assert process.ended().status == 0
  for home in homes:
    monkeypatch.setenv(*home.popitem())
    assert alone('--mode=describe', '--fdl.SEED=1')['knobs']['SEED'] == 1
