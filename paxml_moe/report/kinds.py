"""Tells from their settings which runs are comparable, which are of one kind, and which repeat."""

import collections
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from paxml_moe.errors import UserError, suggest
from paxml_moe.report.runs import RunSummary

T = TypeVar('T')

# Settings that say how a result is computed, saved or shown, and leave the result as it is.
_INCIDENTAL = re.compile(
  r'task\.(decode|mesh|plain_kernels)'
  r'|task\.train\.(save_|keep_|eval_interval|summary_|xla_flags|hang_|metric_writers|offload)'
  r'|task\.train\.(accumulation_steps|early_stopping|max_skipped_steps)'
  r'|.*\.(scan|checkpoint_policy|offload|prefetch|max_record_bytes|dispatch_tpl)$'
  r'|.*\.dispatch_tpl\.(chunk_|\w*tile$)'
)
# The fingerprints stand for these, since the same content may lie under different paths.
_NAMES_A_SOURCE = re.compile(r'datasets\[\d+\]\.(data|tokenizer|chat_template|learnt_template)')
# The fields of `mup` describe the base model, and not the one that is trained.
_DESIGN = re.compile(r'task\.model\b(?!\.mup\.)|task\.train\.learner\.optimizer\b')
_CHOICE = re.compile(r"[A-Z][\w.]*|'.*'")  # A class, True, False, None or a string.
_HELD_OUT, _TRAINING = 'datasets[1].', 'datasets[0].'


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
  groups = collections.defaultdict(list)
  for item in items:
    groups[key(item)].append(item)
  return list(groups.values())


def measure_of(run: RunSummary) -> dict[str, str]:
  """What a held-out loss was measured on. Two losses are comparable only if all of it is equal."""
  settings, facts = run.settings, run.facts
  data, tokenizer = (settings.get(_HELD_OUT + field, '') for field in ('data', 'tokenizer'))
  options = {
    path.removeprefix(_HELD_OUT): text
    for path, text in _consequential(run).items()
    if path.startswith(_HELD_OUT) and not path.endswith(('.batch_size', '.seed'))
  }
  return {
    'held-out data': facts.held_out_data or '' if facts else f'{data} (content not recorded)',
    'tokenizer': facts.tokenizer if facts else tokenizer,
    'sequence length': options.pop('seq_len', ''),
    'task': settings.get('task', ''),
    **options,
  }


def recipe_of(run: RunSummary) -> Hashable:
  """Is equal for runs that differ only in their seeds."""
  settings = {path: text for path, text in _consequential(run).items() if path[-5:] != '.seed'}
  # A branch or a resumed run has a past that its latest settings do not show.
  rates = run.history.columns.get('learning_rate')
  past = run.fork and run.fork.step, None if rates is None else f'{rates.sum():.4e}'
  return frozenset(settings.items()), _training_data(run), past


def kinds_of(runs: Sequence[RunSummary], by: Sequence[str] | None) -> dict[str, list[RunSummary]]:
  """Sorts runs into named kinds: by the values of these knobs, or else by their design.

  Runs of one kind have the same routing and training data, and may differ in any number, such as a
  width, a depth or a learning rate. Any other choice in the model or optimizer makes another kind.
  """
  if by is not None:
    groups = grouped(runs, lambda run: _described(run.settings, by))
    return {_described(group[0].settings, by) or 'all runs': group for group in groups}
  found = {}
  for siblings in grouped(runs, _routing):
    designs = _designs(siblings)
    kinds = grouped(siblings, lambda run: tuple(designs[run].values()))  # noqa: B023
    names = _names(kinds, designs)
    for kind, name in zip(kinds, names, strict=True):
      found[', '.join(filter(None, [_routing(kind[0]), name]))] = kind
  return dict(sorted(found.items(), key=lambda item: not item[0].startswith('dense')))


def check_knobs(runs: Sequence[RunSummary], knobs: Sequence[str]) -> None:
  known = {name for run in runs for name in run.settings}
  for knob in knobs:
    if knob not in known:
      hint = suggest(knob, filter(str.isupper, known))
      raise UserError(f'Cannot form series by {knob}, since no run has that setting. {hint}')


def differing(settings: Sequence[Mapping[str, str]]) -> list[str]:
  """The names whose values are not the same in all of these."""
  names = dict.fromkeys(name for one in settings for name in one)
  return [name for name in names if len({one.get(name) for one in settings}) > 1]


def _consequential(run: RunSummary) -> dict[str, str]:
  return {
    path: text
    for path, text in run.settings.items()
    if not (path.isupper() or _INCIDENTAL.match(path) or _NAMES_A_SOURCE.match(path))
  }


def _training_data(run: RunSummary) -> str:
  return run.facts.training_data if run.facts else run.settings.get(_TRAINING + 'data', '')


def _routing(run: RunSummary) -> str:
  routers = (
    f'{run.settings.get(path.removesuffix("num_experts") + "top_k", "some")} of {text}'
    for path, text in run.settings.items()
    if path.endswith('.num_experts') and _DESIGN.match(path)
  )
  if sizes := ' and '.join(dict.fromkeys(routers)):
    return f'MoE ({sizes} experts)'
  return 'MoE' if run.loads else 'dense'


def _designs(runs: Sequence[RunSummary]) -> dict[RunSummary, dict[str, str]]:
  """The choices in which runs differ. Layers that only the deeper models have do not count."""
  paths = [
    path
    for path in differing([run.settings for run in runs])
    if _DESIGN.match(path) and not _INCIDENTAL.match(path)
    if all(_CHOICE.fullmatch(_field(run, path)) for run in runs)
  ]
  return {
    run: {path: _field(run, path) for path in paths} | {'training data': _training_data(run)}
    for run in runs
  }


def _field(run: RunSummary, path: str) -> str:
  """A setting, or '' if the model lacks its layer. A newer field is not listed at its default."""
  has_layer = not path.endswith(']') and path.rpartition('.')[0] in run.settings
  return run.settings.get(path, 'None' if has_layer else '')


def _names(
  kinds: Sequence[Sequence[RunSummary]], designs: Mapping[RunSummary, Mapping[str, str]]
) -> list[str]:
  """Names that tell the kinds apart: by their knobs if these suffice, and else by their designs."""
  knobs = [
    knob
    for knob in filter(str.isupper, differing([kind[0].settings for kind in kinds]))
    if all(len({run.settings.get(knob) for run in kind}) == 1 for kind in kinds)
    if all(_CHOICE.fullmatch(kind[0].settings.get(knob, 'None')) for kind in kinds)
  ]
  names = [_described(kind[0].settings, knobs) for kind in kinds]
  if len(set(names)) == len(kinds) and len(knobs) <= 3:
    return names
  # Take only as many paths as it needs, since one knob may set a field in every layer.
  firsts, paths = [designs[kind[0]] for kind in kinds], list[str]()
  for path in differing(firsts):
    told_apart = len({_described(design, paths) for design in firsts})
    if len({_described(design, [*paths, path]) for design in firsts}) > told_apart:
      paths.append(path)
  return [_described(design, paths) for design in firsts]


def _described(settings: Mapping[str, str], names: Sequence[str]) -> str:
  texts = ((name, settings.get(name, 'unset').strip("'")) for name in names)
  return ', '.join(f'{".".join(name.split(".")[-2:])}={text}' for name, text in texts)
