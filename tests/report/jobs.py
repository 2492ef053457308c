"""Job folders with made-up metrics, and a parser of the pages that report on them."""

import html.parser
import json

import numpy as np

FLOPS = 1e12
FACTS = {
  'parameters': 2000,
  'active_parameters': 1000,
  'tokenizer': 'bytes',
  'training_data': 'sha256 1',
  'held_out_data': 'sha256 2',
}
_FFN = 'task.model.stack_tpl.stage_tpls[0].block_tpls[0].ffn_tpl'
MOE = {
  _FFN: 'MixtureOfExperts',
  f'{_FFN}.router_tpl.num_experts': 8,
  f'{_FFN}.router_tpl.top_k': 2,
}


class Page(html.parser.HTMLParser):
  """The tags and texts of a page. `lines[axis, chart, run]` has a curve's points in pixels."""

  def __init__(self, text):
    super().__init__()
    self.tags, self.texts, self.lines, self.forks, self.ticks = [], [], {}, {}, {}
    self._axis = self._chart = None
    self.feed(text)

  def handle_starttag(self, tag, attributes):
    self.tags.append((tag, attributes := dict(attributes)))
    if tag == 'section':
      self._axis = attributes['class']
    self._chart = attributes.get('aria-label', self._chart)
    if tag == 'polyline':
      points = [point.split(',') for point in attributes['points'].split()]
      self._run = next(filter(None, reversed(self.texts)))
      self.lines[self._axis, self._chart, self._run] = np.array(points, float)
    if attributes.get('class') == 'fork':
      centre = [float(attributes[name]) for name in ('cx', 'cy')]
      self.forks[self._axis, self._chart, self._run] = centre

  def handle_data(self, text):
    self.texts.append(text.strip())
    tag, attributes = self.tags[-1] if self.tags else ('', {})
    if tag == 'text' and attributes.get('text-anchor') == 'middle' and text.strip():
      self.ticks.setdefault((self._axis, self._chart), {})[text] = float(attributes['x'])

  def all(self, wanted):
    return [attributes for tag, attributes in self.tags if tag == wanted]

  def says(self, words):
    return any(words in text for text in self.texts)


def write_rows(folder, rows, settings=None, facts=None):
  folder.mkdir(parents=True)
  (folder / 'metrics.jsonl').write_text(''.join(f'{json.dumps(row)}\n' for row in rows))
  lines = (f'{name} : {value}\n' for name, value in (settings or {}).items())
  (folder / 'model_params.txt').write_text(''.join(lines), 'utf-8')
  if facts:
    (folder / 'facts.json').write_text(json.dumps(facts))
  return folder


def write_run(folder, compute, loss, settings=None, facts=None, rates=(1, 1, 1, 0.1)):
  """A finished run of four steps, with `compute` times FLOPS and this final held-out loss."""
  rows = [
    {'step': step, 'loss': loss + 1 / step, 'learning_rate': rate, 'step_seconds': 1.0}
    | {'tokens_seen': 100 * step, 'flops_seen': compute * FLOPS * step / 4}
    | ({'eval_loss': loss} if step == len(rates) else {})
    for step, rate in enumerate(rates, 1)
  ]
  usual = {
    'task.model': 'TransformerLm',
    'task.model.embedding_tpl.model_dims': compute,
    'task.train.num_train_steps': 4,
    'task.train.seed': 0,
    'datasets[1].seq_len': 128,
    _FFN: 'GatedMlp',
  }
  return write_rows(folder, rows, usual | (settings or {}), FACTS | (facts or {}))
