"""Parses the command line. An unknown flag, or one for another mode, is an error."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from paxml_moe.config import values
from paxml_moe.config.job import Overrides
from paxml_moe.errors import UserError, check_choice, suggest
from paxml_moe.launcher import override_flags
from paxml_moe.launcher.modes import MODES

_DEFAULT_REPORT = 'report.html'
_MOST_SKIPPED_BATCHES = 1_000_000
_OTHER_FLAGS = ('noenable_summary_writer', 'grid', 'fdl', 'fiddler', 'fdl_config')
_MODE_LINES = ''.join(f'  {name:<11}{mode.summary}\n' for name, mode in MODES.items())
_EPILOG = f"""\
overrides:
  --fdl.KNOB=VALUE      set an upper-case knob; --mode=describe lists them
  --fdl.task.a.b=VALUE  set any field of the config tree, after the knobs
  --grid.KNOB=A,B,C     train once for each value, and for each combination of several
  --grid.A,B=1:2,3:4    the same, for knobs that vary together
  Pax's --fdl=set:..., --fdl=fiddler:..., --fiddler= and --fdl_config= work too.

modes:
{_MODE_LINES}"""


class _Parser(argparse.ArgumentParser):
  def error(self, message: str) -> NoReturn:
    raise UserError(f'{message[0].upper()}{message[1:]}.{" See --help." * self.add_help}')


def _boolean(text: str) -> bool:
  if (value := values.parse(text)) not in (True, False):
    raise argparse.ArgumentTypeError(f'expected true or false, not {text!r}')
  return bool(value)


def _count(text: str) -> int:
  if not text.isdecimal() or not int(text):
    raise argparse.ArgumentTypeError(f'expected a positive whole number, not {text!r}')
  return int(text)


def _whole(text: str) -> int:
  if not text.isdecimal():
    raise argparse.ArgumentTypeError(f'expected a whole number, not {text!r}')
  return int(text)


def _amount(text: str) -> float:
  if type(value := values.parse(text)) not in (int, float) or not 0 < value < math.inf:
    raise argparse.ArgumentTypeError(f'expected a positive number, such as 1e12, not {text!r}')
  return float(value)


def _steps(text: str) -> range:
  first, last = (re.split('[-:]', text, maxsplit=1) * 2)[:2]
  if not (steps := range(_count(first), _count(last) + 1)):
    raise argparse.ArgumentTypeError(f'expected FIRST-LAST, in that order, not {text!r}')
  return steps


def _batches(text: str) -> range:
  batches = range(0) if text.lower() == 'none' else _steps(text)
  if batches.stop - batches.start > _MOST_SKIPPED_BATCHES:  # len() overflows on a huge range.
    raise argparse.ArgumentTypeError(f'expected at most {_MOST_SKIPPED_BATCHES:,} batches')
  return batches


def _words(text: str) -> list[str]:
  return text.replace(',', ' ').split()


def _dtype(text: str) -> str:
  check_choice('--output_dtype', text, ('bfloat16', 'float16', 'float32'))
  return text


def _step(text: str) -> str:
  check_choice('--step', text, ('train', 'decode'))
  return text


def _reader(text: str) -> str:
  check_choice('--adapter_for', text, ('peft', 'serving', 'vllm', 'sglang'))
  return text


class _Flag(NamedTuple):
  metavar: str
  modes: str  # The modes that take the flag, separated by commas. Empty if all do.
  help: str
  parse: Callable[[str], Any] = str
  default: Any = None


def _switch(modes: str, text: str, default: bool = False) -> _Flag:
  return _Flag('BOOL', modes, text, _boolean, default)


_FLAGS = {
  'exp': _Flag('NAME', '', 'a registered class, file.py:Class, or a saved experiment.json'),
  'mode': _Flag('MODE', '', 'see below; train by default'),
  'job_log_dir': _Flag('DIR', '', 'runs/<Class> by default. It resumes, and then needs no --exp'),
  'trust_code': _switch('', "import the code that someone else's job folder or saved config names"),
  'mini': _switch('', 'the same experiment at toy size, on simulated devices'),
  'cpu_devices': _Flag('N', '', 'run on N simulated CPU devices in each process', _count),
  'json': _Flag('FILE', '', "also write the mode's result as JSON"),
  'input': _Flag('FILE', 'report, score, decode, experts', 'what to read'),
  'prompt': _Flag('TEXT', 'decode', 'one text to continue, in place of --input'),
  'output': _Flag('PATH', 'report, score, decode, export, tokenize', 'where to write'),
  'series_by': _Flag('A,B', 'report', 'the knobs that tell scaling series apart', _words),
  'server_addr': _Flag('HOST:PORT', '', 'with several processes, the address of the first'),
  'num_hosts': _Flag('N', '', 'how many processes there are', _count),
  'host_idx': _Flag('I', '', 'which one this is, from 0', int),
  'enable_summary_writer': _switch('', 'TensorBoard; --noenable_summary_writer for none', True),
  'profile_steps': _Flag('A-B', 'train, grid', 'capture a JAX profile of these steps', _steps),
  'new_phase': _switch('train', 'go on with other data, mixture weights or batch size'),
  'branch_from': _Flag('CHECKPOINT', 'train, grid', "go on from another job's, in a new folder"),
  'rollback': _Flag('STEP', 'train', 'go back to this checkpoint, and keep the later ones', _whole),
  'skip_batches': _Flag('A-B', 'train', 'go back and skip these; `none` undoes it', _batches),
  'every_checkpoint': _switch('eval', 'evaluate each checkpoint of the job, oldest first'),
  'tasks': _Flag('A,B', 'eval', "lm-evaluation-harness's tasks to run", _words, []),
  'task_dir': _Flag('DIR', 'eval', 'a folder with task files of your own'),
  'limit': _Flag('N', 'eval', 'only the first N items of each task', _count),
  'num_fewshot': _Flag('N', 'eval', "examples before each item; the task's by default", _whole),
  'apply_chat_template': _switch('eval', "put the tasks' prompts into the chat template"),
  'top': _Flag('N', 'plan', 'how many of the best to compile; 3 by default', _whole),
  'tokens': _Flag('N', 'plan, experts', 'the budget to plan for, or to read, as 1e12', _amount),
  'output_dtype': _Flag('DTYPE', 'export', 'round to this', _dtype),
  'adapter': _switch('export', 'write the adapters alone, as a PEFT folder'),
  'adapter_for': _Flag('READER', 'export', 'peft (the default), serving, vllm or sglang', _reader),
  'against': _Flag('NAME', 'describe', 'show how another experiment differs'),
  'step': _Flag('STEP', 'compile', 'train (the default), or decode', _step, 'train'),
  'forced_routes': _switch('compile, lower', 'with forced routes in the batch'),
  'tags': _Flag('A,B', 'list, sweep', 'only experiments with all these tags', _words, []),
  'tier': _Flag('TIER', 'sweep', 'quick (the default), full or compile'),
  'update_goldens': _switch('sweep', 'rewrite the golden files'),
  'goldens': _Flag('DIR', 'sweep', 'their folder, goldens/ beside the experiment by default'),
  'junit': _Flag('FILE', 'sweep', 'where to write JUnit XML'),
}


def _parser(has_help: bool = True) -> _Parser:
  parser = _Parser(
    add_help=has_help,
    prog='paxml-moe',
    usage='%(prog)s --exp=NAME [--mode=MODE] [--fdl.KNOB=VALUE ...] [flags]',
    description='Trains mixture-of-experts language models in JAX.',
    epilog=_EPILOG,
    allow_abbrev=False,
    formatter_class=argparse.RawDescriptionHelpFormatter,
  )
  for name, flag in _FLAGS.items():
    text = f'{flag.modes}: {flag.help}' if flag.modes else flag.help
    option = parser.add_argument(
      f'--{name}', metavar=flag.metavar, help=text, type=flag.parse, default=flag.default
    )
    if flag.parse is _boolean:
      option.nargs, option.const = '?', True
      parser.add_argument(f'--no{name}', dest=name, action='store_false', help=argparse.SUPPRESS)
  return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
  """The flags by name, with these further attributes.

  Attributes:
    overrides: The knobs, config paths and fiddlers that change the experiment.
    grid: The values of each `--grid.` flag.
    arguments: The command line without the `--grid.` flags.
    folders: The positional arguments, which only --mode=report takes.
  """
  argv, grid = override_flags.take_grid(argv)
  rest, configs, overrides = override_flags.take_overrides(argv)
  flags, unknown = _parser().parse_known_args(rest)
  flags.overrides, flags.grid, flags.arguments, flags.folders = overrides, grid, argv, []
  flags.callbacks = ()
  if flags.mode == 'report':
    flags.output = flags.output or _DEFAULT_REPORT
    flags.folders = [word for word in unknown if not word.startswith('-')]
    unknown = [word for word in unknown if word.startswith('-')]
  if flags.mode == 'experts':
    flags.input = _datasets(rest)
  if unknown:
    name = unknown[0].partition('=')[0]
    if name.lstrip('-').isupper() and name.lstrip('-').isidentifier():
      raise UserError(f'Unknown flag {name}. Did you mean --fdl.{name.lstrip("-")}?')
    known = [f'--{flag}' for flag in (*_FLAGS, *_OTHER_FLAGS)]
    raise UserError(f'Unknown flag {name}. {suggest(name, known)}')
  if len(experiments := [*configs, *filter(None, [flags.exp])]) > 1:
    raise UserError(f'Name one experiment, not {" and ".join(experiments)}.')
  flags.exp = next(iter(experiments), None)
  if grid:
    if twice := grid.keys() & {*overrides.knobs, *(edit[0] for edit in overrides.edits)}:
      raise UserError(f'{min(twice)} is set by both --fdl. and --grid. Choose one.')
    if flags.mode not in (None, 'train', 'grid'):
      raise UserError(f'--grid is for --mode=grid, not for {flags.mode}.')
    flags.mode = 'grid'
  _check_mode(flags)
  return flags


def _datasets(argv: Sequence[str]) -> Any:
  """The data that --input names, read as TRAIN_DATA is. Several such flags make a list."""
  parser = _Parser(add_help=False, allow_abbrev=False)
  parser.add_argument('--input', action='append', default=[])
  texts = parser.parse_known_args(argv)[0].input
  named = [data if isinstance(data := values.parse(text), list | dict) else text for text in texts]
  return named if named[1:] else next(iter(named), None)


def of_call(mode: str, overrides: Overrides, **given: Any) -> argparse.Namespace:
  """What `parse` would give, for a call from Python. `exp` may be a class.

  Values are checked as their text would be. The flags have no `arguments`.
  """
  own = {'exp': given.pop('exp', None), 'callbacks': given.pop('callbacks', ())}
  spelt = {name: _spelt(value) for name, value in given.items() if value is not None}
  flags = _parser(has_help=False).parse_args([f'--{name}={text}' for name, text in spelt.items()])
  vars(flags).update(own, mode=mode, overrides=overrides, grid={}, arguments=None, folders=[])
  _check_mode(flags)
  return flags


def _spelt(value: Any) -> str:
  is_span = isinstance(value, range) and value.step == 1
  return (f'{value[0]}-{value[-1]}' if value else 'none') if is_span else str(value)


def is_known(name: str) -> bool:
  return name in _FLAGS


def is_switch(name: str) -> bool:
  return name in _FLAGS and _FLAGS[name].parse is _boolean


def is_for_call(mode: str, name: str) -> bool:
  """Whether Python may give this flag to a mode."""
  is_launchers = name in ('exp', 'mode', 'json') or name not in _FLAGS
  return not is_launchers and mode in (_FLAGS[name].modes or mode).split(', ')


def _check_mode(flags: argparse.Namespace) -> None:
  name = flags.mode or 'train'
  check_choice('mode', name, MODES)
  for needed in MODES[name].needs:
    has_job = flags.branch_from is not None or (name != 'grid' and flags.job_log_dir is not None)
    has_folder = needed == 'exp' and has_job
    if getattr(flags, needed) in (None, {}) and not has_folder:
      hint = ' --mode=list shows the registered ones.' if needed == 'exp' else ''
      raise UserError(f'--mode={name} needs --{needed}{".KNOB=A,B" * (needed == "grid")}.{hint}')
  if flags.branch_from is not None and flags.job_log_dir is None:
    raise UserError('--branch_from needs a new --job_log_dir, for the branch.')
  if name == 'decode' and (flags.input is None) == (flags.prompt is None):
    raise UserError('--mode=decode needs --input or --prompt, and not both.')
  if not MODES[name].configures and (flags.overrides or flags.mini):
    raise UserError(f'--mode={name} builds no experiment, so it takes no overrides and no --mini.')
  for key, flag in _FLAGS.items():
    if flag.modes and name not in flag.modes.split(', ') and getattr(flags, key) != flag.default:
      raise UserError(f'--{key} is for --mode={flag.modes.replace(",", " or")}, not for {name}.')
