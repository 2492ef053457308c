"""What quantizing Granite costs in held-out loss, before and after LoRA training, on a CPU.

python -m benchmarks.quantized_base [FROZEN_DTYPE ...]

The text is English prose that comes with Python: the topics of its language reference.
"""

import functools
import json
import pathlib
import sys
import tempfile
from pydoc_data.topics import topics

from benchmarks import launching

_DTYPES = 'bfloat16', 'int8', 'nf4'
_HELD_OUT_CHARACTERS = 1500  # Of each held-out topic.
_KNOBS = {
  'TRAIN_DATA': 'train.jsonl',
  'EVAL_DATA': 'held_out.jsonl',
  'MAX_SEQ_LEN': 256,
  'GLOBAL_BATCH_SIZE': 2,
  'LORA_RANK': 8,
  'LEARNING_RATE': 1e-3,
  'NUM_TRAIN_STEPS': 16,
}


def write_data(folder: pathlib.Path) -> None:
  """Some topics repeat others, so no training paragraph may be in a held-out topic."""
  texts = [text for _, text in sorted(topics.items())]
  held_out = [text[:_HELD_OUT_CHARACTERS] for text in texts[::5]]
  seen = ''.join(texts[::5])
  train = ['\n\n'.join(part for part in text.split('\n\n') if part not in seen) for text in texts]
  for name, chosen in ('train', train), ('held_out', held_out):
    lines = [json.dumps({'text': text}) + '\n' for text in chosen if text]
    (folder / f'{name}.jsonl').write_text(''.join(lines))


def main() -> None:
  model = launching.GRANITE
  print('| FROZEN_DTYPE | Held-out loss | After LoRA | Gain |\n|---|--:|--:|--:|')
  for dtype in sys.argv[1:] or _DTYPES:
    with tempfile.TemporaryDirectory() as name:
      write_data(folder := pathlib.Path(name))
      launch = functools.partial(launching.launch, folder, model, FROZEN_DTYPE=dtype, **_KNOBS)
      before, after = (launch(f'--mode={mode}').result['eval_loss'] for mode in ('eval', 'train'))
    print(f'| {dtype} | {before:.4f} | {after:.4f} | {before - after:.4f} |', flush=True)


if __name__ == '__main__':
  main()
