"""Compiles an experiment for its TPUs with each dispatch, and prints a Markdown table.

python -m benchmarks.dispatch_table [--exp DeepSeekV3Ring3D] [--folder runs/dispatch_table]

A compile whose result is already in the folder is not repeated.
"""

import argparse
import json
import pathlib
import subprocess
import sys

from paxml_moe.tpu import hlo

_GIB = 2**30
_VARIANTS = {  # MOE_DISPATCH, MOE_TOKEN_DTYPE, MOE_GRADIENT_QUANTIZATION
  'ring_3d_fp8': ('ring_3d', 'float8_e4m3fn', 'rowwise'),
  'ring_3d': ('ring_3d', None, None),
  'ring': ('ring', None, None),
  'all_to_all': ('all_to_all', None, None),
  'dense': ('dense', None, None),
}


def _row(experiment: str, variant: str, folder: pathlib.Path) -> str:
  result_file = folder / 'result.json'
  if not result_file.exists():
    knobs = ('MOE_DISPATCH', 'MOE_TOKEN_DTYPE', 'MOE_GRADIENT_QUANTIZATION')
    flags = [f'--fdl.{knob}={value}' for knob, value in zip(knobs, _VARIANTS[variant], strict=True)]
    flags += [f'--exp={experiment}', f'--job_log_dir={folder}', f'--json={result_file}']
    # A model that does not fit exits with 1, and still has a result.
    subprocess.run([sys.executable, '-m', 'paxml_moe', '--mode=compile', *flags], stdout=sys.stderr)
  if not result_file.exists():
    return f'| `{variant}` | did not compile | | | |'
  result = json.loads(result_file.read_text())
  peak = f'{result["peak_hbm_bytes"] / _GIB:.1f}'
  if not result['fits']:
    return f'| `{variant}` | {peak} (does not fit) | | | |'
  text = (folder / 'train_step.hlo.txt').read_text()
  sent = sum(collective.bytes_sent for collective in hlo.collectives(text))
  count, written = hlo.token_relayouts(text)
  return f'| `{variant}` | {peak} | {sent / _GIB:.0f} | {count} | {written / _GIB:.0f} |'


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('--exp', default='DeepSeekV3Ring3D')
  parser.add_argument('--folder', type=pathlib.Path, default='runs/dispatch_table')
  parser.add_argument('--variants', nargs='+', choices=_VARIANTS, default=list(_VARIANTS))
  flags = parser.parse_args()
  rows = [_row(flags.exp, name, flags.folder / flags.exp / name) for name in flags.variants]
  print('| Dispatch | Peak GiB | GiB sent | Token relayouts | GiB re-laid out |')
  print('|---|--:|--:|--:|--:|', *rows, sep='\n')


if __name__ == '__main__':
  main()
