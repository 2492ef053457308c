"""The peak resident memory of fine-tuning a published model on a CPU.

python -m benchmarks.published_memory
"""

import pathlib
import tempfile
from typing import Any

from benchmarks import launching
from benchmarks.launching import SMOL

_ROWS = {'MAX_SEQ_LEN': 64, 'GLOBAL_BATCH_SIZE': 4}


def launch(model: str, *flags: str, **knobs: Any) -> launching.Ended:
  with tempfile.TemporaryDirectory() as folder:
    return launching.launch(pathlib.Path(folder), model, *flags, **knobs)


def main() -> None:
  compiled = launch(SMOL, '--mode=compile', **_ROWS).result['peak_hbm_bytes']
  peak, _ = launch(SMOL, TRAIN_DATA='synthetic', NUM_TRAIN_STEPS=6, **_ROWS)
  print(
    f'{SMOL}, training and a save: {peak / 1e9:.2f} GB, {peak / compiled:.2f} times its compiled '
    f'peak ({compiled / 1e9:.2f})'
  )


if __name__ == '__main__':
  main()
