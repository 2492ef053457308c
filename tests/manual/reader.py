"""Follows a page of the manual in the working folder, at toy size.

Bash runs each block of commands. The `python`, `paxml-moe` and `make` on its PATH are stand-ins,
which pass their arguments to the test's process. The launcher runs there, so that JAX starts once.
"""

import contextlib
import functools
import importlib.util
import io
import json
import os
import pathlib
import re
import shlex
import shutil
import socket
import subprocess
import sys
import types
from unittest import mock

from paxml_moe import experiment_registry, experiments
from paxml_moe.config.job import Job, Overrides
from paxml_moe.experiments.huggingface.experiment import HuggingFace
from paxml_moe.hf import formats
from paxml_moe.launcher import flags, runtime
from paxml_moe.launcher.main import main
from paxml_moe.launcher.modes import MODES
from paxml_moe.sweep.features.declaration import FEATURES
from tests.data import chats
from tests.experiments.harness import FIXTURES, read_config
from tests.manual import pages

GRANITE = 'ibm-granite/granite-3.1-1b-a400m-instruct'
QWEN3 = 'Qwen/Qwen3-30B-A3B'
# For each model on the Hub, the fixture whose architecture stands in for it.
_HUB = {
  GRANITE: 'granitemoe',
  'HuggingFaceTB/SmolLM2-135M-Instruct': 'llama',
  QWEN3: 'qwen3_moe',
}
_SMALL_QUICKSTART = {'NUM_LAYERS': 2, 'DIMS_PER_HEAD': 4}
_SMALL_QUICKSTART |= dict.fromkeys(['MODEL_DIMS', 'HIDDEN_DIMS', 'EXPERT_DIMS'], 16)
_SAMPLE_FILES = {
  'chats.jsonl': 2 * (json.dumps({'messages': [chats.user('Hi'), chats.assistant('Yes?')]}) + '\n'),
  'corpus/train.txt': 'One document.\nAnd another.\n',
}

# Leaves its command line and environment in a folder, and runs the script that it gets in reply.
_ASK_THE_TEST = """
request=$(mktemp -d "$REQUEST_FOLDER/XXXXXX")
printf '%s\\0' "${0##*/}" "$@" > "$request/words"
env -0 > "$request/variables"
mkfifo "$request/reply"
echo "$request" >&"$REQUEST_PIPE"
eval "$(cat "$request/reply")"
echo $? > "$request/status"
exit "$(cat "$request/status")"
"""
_STAND_INS = {
  **dict.fromkeys(['python', 'python3', 'paxml-moe', 'pytest', 'make'], _ASK_THE_TEST),
  **dict.fromkeys(['pip', 'docker', 'kubectl'], 'echo "Say what this block needs."; exit 1'),
  # A cluster of this one machine, which runs the toy version.
  'sbatch': 'exec bash "$@"',
  'srun': 'shift 2; exec "$@" --mini',
  'gcloud': 'for last; do :; done; eval "${last#--command=} --mini --fdl.TOPOLOGY=None"',
}


class Reader:
  """Takes a page's steps in order.

  Attributes:
    steps: Those that are still to take.
    knobs: Set in each command that configures an experiment, unless the command sets them.
      Without any, `_toy_knobs` chooses them.
    module: Holds the names that the page's Python blocks have defined.
    output: What the last block of commands printed.
  """

  def __init__(self, steps, private_folder, knobs):
    self.steps, self.knobs, self.module = steps, knobs, types.ModuleType('example')
    self._private, self._experiment_of_folder = private_folder, {}
    for name, script in _STAND_INS.items():
      _write(self._private / 'bin' / name, f'#!/bin/bash\n{script}\n').chmod(0o755)
    for name, text in _SAMPLE_FILES.items():
      _write(name, text)
    for folder in ('examples', 'deploy'):
      shutil.copytree(pages.ROOT / folder, folder)
    with socket.create_server(('127.0.0.1', 0)) as server:
      self._free_port = server.getsockname()[1]

  def through(self, words):
    """Runs the steps up to the next commands with these words. Returns their last JSON result."""
    while True:
      self._run(step := self.steps.pop(0))
      if step.language == 'bash' and not step.file and words in step.text:
        return self._result

  def finish(self):
    while self.steps:
      self._run(self.steps.pop(0))

  def define_classes(self):
    """Runs only the Python blocks that define a class, and returns their module."""
    for step in self.steps:
      if step.language == 'python' and re.search('^class ', step.text, re.MULTILINE):
        self._execute(step.text)
    return self.module

  def check(self, step):
    """Checks a step's syntax, programs, flags and knobs, and runs none of its commands."""
    if step.file:
      _write(step.file, step.text)
    if step.language == 'python':
      compile(step.text, 'example', 'exec')
    elif step.language == 'bash':
      subprocess.run(['bash', '-n', '-c', step.text], check=True)
      for words in [] if step.file else pages.commands_in(step.text):
        if (arguments := _launcher_arguments(words)) is not None:
          self._check_launch(arguments)
        elif _is_development_tool(words):
          _check_development_tool(*words)

  def _check_launch(self, arguments):
    if '--help' in arguments:
      return
    given = flags.parse(arguments)
    if not _configures_one_experiment(given):
      return
    if given.exp is None and given.branch_from:
      name = self._experiment_of_folder[given.branch_from.partition('/checkpoints')[0]]
    elif given.exp is None or given.exp.endswith('.json'):
      name = self._experiment_of_folder[os.path.dirname(given.exp or f'{given.job_log_dir}/')]
    else:
      name = given.exp
    self._experiment_of_folder[given.job_log_dir or f'runs/{name}'] = name
    knobs = {knob: values[0] for knob, values in (given.grid or {}).items()}
    knobs |= given.overrides.knobs
    with _forgetting_user_code():
      experiment = experiment_registry.get(name)
      if issubclass(experiment, HuggingFace):
        model = FIXTURES / ('llama' if 'UPCYCLE_EXPERTS' in knobs else 'granitemoe')
        knobs |= dict.fromkeys({'HF_MODEL'} | {'TEACHER'} & knobs.keys(), str(model))
      job = Job.create(experiment, Overrides(knobs, given.overrides.edits), given.mini, 8)
    assert not job.warnings

  def _run(self, step):
    self._result = None
    if step.needs:
      self.check(step)
      return
    assert 'gs://' not in step.text, f'Say that this block needs a cluster:\n{step.text}'
    text = self._localized(step.text)
    if step.file:
      _write(step.file, text)
    if step.language == 'python':
      self._execute(text)
    elif not step.file:
      self._run_commands(text, step.shown)

  def _localized(self, text):
    """With local stand-ins for the Hub's models, a shared disk and a port."""
    for name in filter(text.__contains__, _HUB):
      text = text.replace(name, self.model_for(name))
    return text.replace('/mnt/shared', os.getcwd()).replace(':9876', f':{self._free_port}')

  def model_for(self, name):
    """The folder of a tiny model of the same architecture, which reads bytes and can chat."""
    if not (folder := self._private / _HUB[name]).exists():
      changes = {'vocab_size': 264, 'eos_token_id': 256}
      changes |= {'logits_scaling': 0.2} if name == GRANITE else {}
      config = json.dumps(read_config(FIXTURES / _HUB[name]) | changes)
      model = _write(self._private / 'config.json', config)
      tokenizer = chats.write_tokenizer(folder=self._private / 'tokenizer')
      knobs = [f'--fdl.HF_MODEL={model}', f'--fdl.TOKENIZER={tokenizer}']
      status, output = _launch(['--exp=HuggingFace', *knobs, '--mode=export', f'--output={folder}'])
      assert status == 0, output
    return str(folder)

  def _execute(self, code):
    with _forgetting_user_code():
      exec(compile(code, 'example', 'exec'), vars(self.module))

  def _run_commands(self, script, shown):
    log, requests, (receiver, sender) = self._private / 'log', [], os.pipe()
    self._variables = os.environ | {
      'PATH': f'{self._private / "bin"}:{os.defpath}',
      'PYTHONPATH': str(pages.ROOT),
      'REQUEST_FOLDER': str(self._private),
      'REQUEST_PIPE': str(sender),
    }
    self._result_file = self._private / 'result.json'
    self._result_file.unlink(missing_ok=True)
    command = ['timeout', '1200', 'bash', '-euo', 'pipefail', '-c', script]
    with log.open('w') as file, open(receiver) as pipe:
      streams = {'stdin': subprocess.DEVNULL, 'stdout': file, 'stderr': file, 'pass_fds': [sender]}
      shell = subprocess.Popen(command, env=self._variables, **streams)
      os.close(sender)
      try:
        for line in pipe:
          requests.append(request := pathlib.Path(line.strip()))
          (request / 'reply').write_text(self._reply_to(request))
        shell.wait()
      finally:
        shell.terminate()  # `timeout` passes this on to all that the block has started.

    self.output, expected = log.read_text(), 2 * shown.startswith('Error:')
    # Bash's own status misses a command that fails in the background.
    statuses = [int((request / 'status').read_text()) for request in requests]
    assert {shell.returncode, *statuses[-1:]} == {expected}, f'{script}\n{self.output}'
    assert not any(statuses[:-1]), f'{script}\n{self.output}'
    for line in shown.splitlines():
      assert re.search(pages.pattern_of(line), self.output), f'{line}\nis not in\n{self.output}'
    if self._result_file.exists():
      self._result = json.loads(self._result_file.read_text())

  def _reply_to(self, request):
    """Runs a stand-in's command if it can run here. Returns a script that does what is left."""
    words, variables = (
      (request / name).read_text().split('\0')[:-1] for name in ('words', 'variables')
    )
    if (arguments := _launcher_arguments(words)) is None:
      if not _is_development_tool(words):
        assert words[1:3] not in (['-m', 'pip'], ['-m', 'venv']), 'Installing needs a download.'
        return shlex.join([sys.executable, *words[1:]])
      _check_development_tool(*words)
      return 'true'
    arguments = self._at_toy_size(arguments)
    changed = {
      name
      for name, _, value in (variable.partition('=') for variable in variables)
      if self._variables.get(name) != value
    }
    has_own_environment = changed - {'_', 'SHLVL', 'PWD', 'OLDPWD'}
    if has_own_environment or re.search('--server_addr|--help|--mode=chat', ' '.join(arguments)):
      return shlex.join([sys.executable, str(pages.ROOT / 'main.py'), *arguments])
    status, output = _launch(arguments)
    return f'cat {shlex.quote(str(_write(request / "output", output)))}; (exit {status})'

  def _at_toy_size(self, arguments):
    if '--help' in arguments:
      return arguments
    given, added = flags.parse(arguments), []
    self._experiment_of_folder.setdefault(given.job_log_dir or f'runs/{given.exp}', given.exp)
    if _configures_one_experiment(given):
      knobs = self.knobs or _toy_knobs(given)
      own = {*given.overrides.knobs, *(given.grid or ())}
      added = [f'--fdl.{knob}={value}' for knob, value in knobs.items() if knob not in own]
    elif given.mode == 'sweep':
      # The full tier takes minutes. test_reference.py takes two of the examples through it.
      added = ['--tier=quick']
      if not (given.exp or '').endswith('.py'):
        first = experiment_registry.select(given.exp, given.tags)[0]
        added.append(f'--exp={first.name}')
        added += ['--goldens=goldens'] * given.update_goldens  # Spares the repository's.
    return [*arguments, *added, *([] if given.json else [f'--json={self._result_file}'])]


def _toy_knobs(given):
  """Makes Quickstart small and short, and the evaluation on Python's library brief."""
  if given.mini:
    return {}
  is_quickstart, own = given.exp == 'Quickstart', given.overrides.knobs
  knobs = dict(_SMALL_QUICKSTART) if is_quickstart else {}
  if given.mode in (None, 'train', 'grid'):
    if is_quickstart:
      knobs |= {'MAX_SEQ_LEN': 32, 'MAX_DECODE_STEPS': 4}
      knobs |= {} if 'NUM_EPOCHS' in own else {'NUM_TRAIN_STEPS': 4}
    if str(own.get('TRAIN_DATA', 'python-stdlib' * is_quickstart)) == 'python-stdlib':
      knobs['EVAL_DATA'] = 'corpus/train.txt'
  return knobs


def _launch(arguments):
  """Runs the launcher as on a laptop, with one device unless it asks for more."""
  start, output = runtime.start, io.StringIO()
  with (
    _forgetting_user_code(),
    mock.patch.object(runtime, 'start', lambda count: start(count or 1)),
    contextlib.redirect_stdout(output),
    contextlib.redirect_stderr(output),
  ):
    return main(arguments), output.getvalue()


@contextlib.contextmanager
def _forgetting_user_code():
  """Afterwards the registries and the imported files are as a new process would find them."""
  experiments.register_all()
  with (
    mock.patch.dict(experiment_registry._entries),
    mock.patch.dict(formats._formats),
    mock.patch.dict(FEATURES),
    mock.patch.object(sys, 'path', list(sys.path)),
  ):
    known_modules = set(sys.modules)
    try:
      yield
    finally:
      for name in sys.modules.keys() - known_modules:
        if str(getattr(sys.modules[name], '__dict__', {}).get('__file__')).startswith(os.getcwd()):
          del sys.modules[name]


def _configures_one_experiment(given):
  return MODES[given.mode or 'train'].configures and given.mode != 'sweep'


def _launcher_arguments(words):
  """None if the command does not start the launcher."""
  if words[:2] == ['make', 'train']:
    return pages.commands_in(_dry_run(*words).replace('.venv/bin/', ''))[-1][2:]
  if words[0] == 'paxml-moe' or words[0].endswith('.sbatch'):
    return words[1:]
  return words[2:] if words[1:2] == ['main.py'] else None


def _is_development_tool(words):
  return re.match(r'make|pytest|python3? -m (pytest|benchmarks|scripts|tests)\b', ' '.join(words))


@functools.cache
def _check_development_tool(*words):
  """The repository's own tests, benchmarks and scripts are looked up, and not run."""
  if words[0] == 'make':
    _dry_run(*words)
    return
  module, *arguments = words if words[0] == 'pytest' else words[2:]
  if module == 'pytest':
    _output_of(sys.executable, '-m', 'pytest', *arguments, '--collect-only')
  elif options := re.findall(r'(?<!\S)--[\w-]+', ' '.join(arguments)):
    assert set(options) <= set(re.findall(r'--[\w-]+', _help_of(module))), words
  else:
    assert importlib.util.find_spec(module), words


@functools.cache
def _help_of(module):
  return _output_of(sys.executable, '-m', module, '--help')


def _dry_run(*words):
  return _output_of('env', '-u', 'MAKEFLAGS', '-u', 'ARGS', '-u', 'VENV', *words, '--dry-run', '-s')


def _output_of(*command):
  ended = subprocess.run(command, cwd=pages.ROOT, capture_output=True, text=True, check=False)
  assert ended.returncode == 0, ended.stdout + ended.stderr
  return ended.stdout


def _write(name, text):
  (file := pathlib.Path(name)).parent.mkdir(parents=True, exist_ok=True)
  file.write_text(text)
  return file
