"""Granite with 24 of its 32 experts: chosen by use, against five random choices, on a CPU.

python -m benchmarks.pruning

The experts are chosen on some topics of Python's language reference, and the loss is that of other
topics. It fails unless use beats every random choice, and transformers agrees with the export.
"""

import functools
import json
import pathlib
import sys
import tempfile
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from benchmarks import launching

_KEPT, _SEEDS = 24, range(5)
_CHARACTERS = 1500  # Of each topic.
_TOLERANCE = 1e-3  # In nats, on any one token.
_TIE = 1e-4  # Router logits that are this close count as equal.
_BY_USE = 'job/experts/sample.json'
_KNOBS = {'EVAL_DATA': 'held_out.jsonl', 'MAX_SEQ_LEN': 512, 'GLOBAL_BATCH_SIZE': 1}


def write_data(folder: pathlib.Path) -> None:
  """Some topics repeat others, so no paragraph that chooses experts may be in a held-out topic."""
  texts = [text for _, text in sorted(topics.items())]
  held_out, seen = texts[::10], ''.join(texts[::10])
  unseen = ('\n\n'.join(part for part in text.split('\n\n') if part not in seen) for text in texts)
  for name, chosen in ('sample', [*unseen][5::10]), ('held_out', held_out):
    lines = [json.dumps({'text': text[:_CHARACTERS]}) + '\n' for text in chosen if text]
    (folder / f'{name}.jsonl').write_text(''.join(lines))


def agrees_with_transformers(model: pathlib.Path, scores: pathlib.Path) -> bool:
  """Compares the log-probabilities that transformers gets from the export with ours.

  Where two experts tie, rounding picks one, and the outputs then differ by far more than rounding.
  So transformers is given our side of a tie, and keeps its own choice everywhere else.
  """
  import torch
  import transformers

  theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
    model, dtype=torch.float32, output_loading_info=True
  )
  if any(report.values()) or theirs.config.num_local_experts != _KEPT:
    sys.exit(f'transformers does not load the export as it is: {report}')
  ours, differences, gaps = dict(np.load(scores)), list[float](), list[float]()
  routes: list[torch.Tensor] = []  # Ours [T, K], for each layer that is still to run.

  def break_ties(router: Any, inputs: Any, outputs: Any) -> Any:
    (logits, _, own), wanted = outputs, routes.pop(0)
    gap = logits.gather(1, own).amin(1) - logits.gather(1, wanted).amin(1)
    gaps.extend(gap[(own.sort().values != wanted.sort().values).any(1)].tolist())
    ids = torch.where(gap[:, None] < _TIE, wanted, own)
    return logits, logits.gather(1, ids).softmax(1), ids

  for layer in theirs.model.layers:
    layer.block_sparse_moe.router.register_forward_hook(break_ties)
  for row, segments in enumerate(ours['segment_ids']):
    ids = torch.tensor(ours['input_ids'][row, segments > 0]).long()
    routes.extend(torch.tensor(ours['routed_experts'][row, segments > 0]).long().unbind(1))
    with torch.no_grad():
      logprobs = theirs(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    differences.extend(np.abs(logprobs.numpy() - ours['logprobs'][row, : len(logprobs)]))
  choices = (ours['segment_ids'] > 0).sum() * len(theirs.model.layers)
  print(
    f'On {len(differences):,} held-out tokens, transformers differs by at most '
    f'{max(differences):.1e}. It would make {len(gaps)} of {choices:,} choices differently, '
    f'between logits at most {max(gaps, default=0):.1e} apart.',
    flush=True,
  )
  return bool(np.max(differences) <= _TOLERANCE) and max(gaps, default=0) < _TIE


def main() -> None:
  with tempfile.TemporaryDirectory() as name:
    write_data(folder := pathlib.Path(name))
    launch = functools.partial(launching.launch, folder, launching.GRANITE, **_KNOBS)
    use = launch('--mode=experts', '--input=sample.jsonl').result
    pruned = functools.partial(launch, KEEP_EXPERTS=_BY_USE, NUM_EXPERTS=_KEPT)
    pruned('--mode=score', '--input=held_out.jsonl', '--output=scores.npz')
    pruned('--mode=export', '--output=model', '--output_dtype=bfloat16')  # Granite's own dtype.
    agrees = agrees_with_transformers(folder / 'model', folder / 'scores.npz')

    choices = {f'{_KEPT}, by use on {use["tokens"]:,} tokens': _BY_USE}
    for seed in _SEEDS:
      draw = np.random.default_rng(seed)
      ranking = [draw.permutation(len(load)).tolist() for load in use['load']]
      (folder / f'random_{seed}.json').write_text(json.dumps({'ranking': ranking}))
      choices[f'{_KEPT}, at random with seed {seed}'] = f'random_{seed}.json'
    print('\n| Experts | Held-out loss |\n|---|--:|')
    print(f'| All | {launch("--mode=eval").result["eval_loss"]:.4f} |', flush=True)
    losses = []
    for label, file in choices.items():
      losses.append(pruned('--mode=eval', KEEP_EXPERTS=file).result['eval_loss'])
      print(f'| {label} | {losses[-1]:.4f} |', flush=True)
  if not (agrees and losses[0] < min(losses[1:])):
    sys.exit('The check has failed.')


if __name__ == '__main__':
  main()
