"""Each kind of post-training on a published model, on a CPU. It needs torch, PEFT and lm-eval.

python -m benchmarks.post_training lora upcycling dpo grpo
python -m benchmarks.post_training harness --requests=.../arc_easy/rc_0shot/requests.jsonl.gz
"""

import argparse
import gzip
import itertools
import json
import pathlib
import pydoc_data.topics
import random
import tempfile
import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from benchmarks.launching import GRANITE, SMOL, launch, start

_REWARD = f'{pathlib.Path(__file__).parents[1]}/examples/rewards.py:starts_with_answer'
_DATA = {'TRAIN_DATA': 'train.jsonl', 'EVAL_DATA': 'eval.jsonl'}


def write(path: pathlib.Path, records: Iterable[Any]) -> None:
  path.write_text(''.join(json.dumps(record) + '\n' for record in records))


def split(folder: pathlib.Path, records: list[Any], held_out: int) -> None:
  random.Random(0).shuffle(records)
  write(folder / 'eval.jsonl', records[:held_out])
  write(folder / 'train.jsonl', records[held_out:])


def prose(folder: pathlib.Path) -> None:
  """Paragraphs of Python's own reference."""
  paragraphs = '\n\n'.join(pydoc_data.topics.topics.values()).split('\n\n')
  texts = sorted({' '.join(one.split()) for one in paragraphs if one[:1].isalpha()})
  split(folder, [{'text': text} for text in texts if 120 < len(text) < 250], held_out=12)


def sums() -> list[tuple[str, int]]:
  return [
    (f'Q: What is {a} plus {b}?\nA:', a + b) for a, b in itertools.product(range(10), repeat=2)
  ]


def rows_of(job: pathlib.Path) -> list[dict[str, Any]]:
  return list(map(json.loads, (job / 'metrics.jsonl').read_text().splitlines()))


def lora(folder: pathlib.Path, _: Any) -> dict[str, Any]:
  import peft
  import torch
  import transformers

  prose(folder)
  knobs = {'LORA_RANK': 8, 'MAX_SEQ_LEN': 64, 'FROZEN_DTYPE': 'bfloat16'}
  run = {'NUM_TRAIN_STEPS': 6, 'LEARNING_RATE': 1e-3, 'TRAIN_DATA': 'train.jsonl'}
  peak, _ = launch(folder, GRANITE, **knobs, **run)
  saved = sum(file.stat().st_size for file in (folder / 'job/checkpoints').rglob('*'))
  launch(folder, GRANITE, '--mode=export', '--adapter', '--output=adapter', **knobs)
  text = json.loads((folder / 'eval.jsonl').read_text().splitlines()[0])['text']
  ids = transformers.AutoTokenizer.from_pretrained(GRANITE)(text, return_tensors='pt').input_ids
  np.savez(folder / 'ids.npz', input_ids=ids.numpy())
  launch(folder, GRANITE, '--mode=score', '--input=ids.npz', '--output=scores.npz', **knobs)
  base = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)

  def gap(model: Any) -> float:
    with torch.no_grad():
      theirs = model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    return float(np.abs(np.load(folder / 'scores.npz')['logprobs'] - theirs.numpy()).max())

  return {
    'peak GB': peak / 1e9,
    'checkpoint GB': saved / 1e9,
    'gap to the base': gap(base),
    'gap to PEFT': gap(peft.PeftModel.from_pretrained(base, folder / 'adapter')),
  }


def upcycling(folder: pathlib.Path, _: Any) -> dict[str, Any]:
  prose(folder)
  knobs = _DATA | {'MAX_SEQ_LEN': 64, 'GLOBAL_BATCH_SIZE': 4}
  experts = {'UPCYCLE_EXPERTS': 4, 'UPCYCLE_SHARDS': 2, 'EXPERTS_PER_TOKEN': 2}
  run = {'NUM_TRAIN_STEPS': 10, 'LEARNING_RATE': 1e-4}
  return {
    'dense': launch(folder, SMOL, '--mode=eval', **knobs).result['eval_loss'],
    'upcycled': launch(folder, SMOL, '--mode=eval', **knobs, **experts).result['eval_loss'],
    'trained': launch(folder, SMOL, **knobs, **experts, **run).result['eval_loss'],
  }


def dpo(folder: pathlib.Path, _: Any) -> dict[str, Any]:
  pairs = [
    {'prompt': prompt, 'chosen': f' {total}', 'rejected': f' The answer is {total}.'}
    for prompt, total in sums()
  ]
  split(folder, pairs, held_out=16)
  knobs = _DATA | {'OBJECTIVE': 'dpo', 'MAX_SEQ_LEN': 48, 'GLOBAL_BATCH_SIZE': 4}
  launch(folder, SMOL, **knobs, LEARNING_RATE=1e-5, NUM_TRAIN_STEPS=6, EVAL_INTERVAL_STEPS=3)
  rows = rows_of(folder / 'job')
  margins = {f'margin at {row["step"]}': row['eval_margin'] for row in rows if 'eval_margin' in row}
  return {'first loss': rows[0]['loss'], **margins}


def grpo(folder: pathlib.Path, _: Any) -> dict[str, Any]:
  split(folder, [{'prompt': prompt, 'answer': total} for prompt, total in sums()], held_out=16)
  knobs = _DATA | {'OBJECTIVE': 'grpo', 'REWARD': _REWARD, 'LORA_RANK': 8, 'MAX_DECODE_STEPS': 4}
  knobs |= {'MAX_SEQ_LEN': 18, 'GLOBAL_BATCH_SIZE': 32, 'LEARNING_RATE': 1e-3}
  knobs |= {'NUM_TRAIN_STEPS': 12, 'SAVE_INTERVAL_STEPS': 4}
  before = launch(folder, SMOL, '--mode=eval', **knobs).result['eval_reward']
  process, log = start(folder, SMOL, **knobs), folder / 'job/metrics.jsonl'
  while process.poll() is None and not (log.exists() and log.read_text().count('\n') >= 5):
    time.sleep(0.2)
  process.kill()
  process.wait()
  killed = rows_of(folder / 'job')
  launch(folder, SMOL, **knobs)
  rows = rows_of(folder / 'job')
  repeated = [
    [(row['loss'], row['reward']) for row in one[4 : len(killed)]] for one in (killed, rows)
  ]
  return {
    'reward before': before,
    'reward after': rows[-1]['eval_reward'],
    'killed after step': len(killed),
    'the repeated steps are equal': repeated[0] == repeated[1] != [],
  }


def harness(folder: pathlib.Path, flags: Any) -> dict[str, Any]:
  import lm_eval.tasks

  items: dict[int, dict[str, Any]] = {}
  for line in map(json.loads, gzip.decompress(flags.requests.read_bytes()).splitlines()):
    item = {'context': line['request']['context'], 'label': line['label'], 'choices': []}
    items.setdefault(line['doc_id'], item)['choices'].append(
      line['request']['continuation'].strip()
    )
  write(folder / 'items.jsonl', list(items.values())[:200])
  task = {'task': 'mine', 'output_type': 'multiple_choice', 'test_split': 'train'}
  task |= {'dataset_path': 'json', 'dataset_kwargs': {'data_files': f'{folder}/items.jsonl'}}
  task |= {'doc_to_text': 'context', 'doc_to_choice': 'choices', 'doc_to_target': 'label'}
  (folder / 'mine.yaml').write_text(json.dumps(task))
  ours = launch(folder, SMOL, '--mode=eval', '--tasks=mine', '--task_dir=.').result['tasks']
  tasks = lm_eval.tasks.TaskManager(include_path=str(folder), include_defaults=False)
  theirs = lm_eval.simple_evaluate(
    'hf',
    f'pretrained={SMOL},dtype=float32',
    ['mine'],
    batch_size=16,
    device='cpu',
    task_manager=tasks,
  )['results']
  return {
    f'{name}, {side}': results['mine'][f'{name},none']
    for name in ('acc', 'acc_norm')
    for side, results in (('ours', ours), ('transformers', theirs))
  }


def main() -> None:
  runs = {run.__name__: run for run in (lora, upcycling, dpo, grpo, harness)}
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('runs', nargs='+', choices=runs)
  parser.add_argument(
    '--requests', type=pathlib.Path, help='harness: a requests.jsonl.gz of ai2-olmo-eval'
  )
  flags = parser.parse_args()
  if 'harness' in flags.runs and not flags.requests:
    parser.error('harness needs --requests')
  for name in flags.runs:
    with tempfile.TemporaryDirectory() as folder:
      started, figures = time.monotonic(), runs[name](pathlib.Path(folder), flags)
      print(name, json.dumps(figures | {'minutes': (time.monotonic() - started) / 60}), flush=True)


if __name__ == '__main__':
  main()
