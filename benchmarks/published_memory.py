"""The peak resident memory of importing, exporting and fine-tuning published models on a CPU.

python -m benchmarks.published_memory
"""

import json
import os
import pathlib
import subprocess
import sys
import tempfile

_SMOL = 'HuggingFaceTB/SmolLM2-135M-Instruct'
_GRANITE = 'ibm-granite/granite-3.1-1b-a400m-instruct'
_ROWS = ('--fdl.MAX_SEQ_LEN=64', '--fdl.GLOBAL_BATCH_SIZE=4')


def launch(model: str, *flags: str) -> tuple[int, dict]:
  """The peak in bytes, and the mode's result."""
  with tempfile.TemporaryDirectory() as folder:
    command = [sys.executable, '-m', 'paxml_moe', '--exp=HuggingFace', f'--fdl.HF_MODEL={model}']
    command += ['--job_log_dir=job', '--json=result.json', *flags]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
      sys.exit(f'{" ".join(command)} failed.')
    return usage.ru_maxrss * 1024, json.loads(pathlib.Path(folder, 'result.json').read_text())


def main() -> None:
  rows = []
  for model in (_GRANITE, _SMOL):
    weights = 4 * launch(model, '--mode=describe')[1]['parameters']
    peak, _ = launch(model, '--mode=export', '--output=out', '--output_dtype=float32')
    rows.append((f'{model}, import and export', peak, 'float32 weights', weights))
  compiled = launch(_SMOL, '--mode=compile', *_ROWS)[1]['peak_hbm_bytes']
  peak, _ = launch(_SMOL, '--fdl.NUM_TRAIN_STEPS=6', '--noenable_summary_writer', *_ROWS)
  rows.append((f'{_SMOL}, training and a save', peak, 'compiled peak', compiled))
  for what, peak, against, size in rows:
    print(f'{what}: {peak / 1e9:.2f} GB, {peak / size:.2f} times its {against} ({size / 1e9:.2f})')


if __name__ == '__main__':
  main()
