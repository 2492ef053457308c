"""What mHC gains and costs. The first two commands scale deepseek-custom down to two cores.

python -m benchmarks.mhc ablation   # trains each rate with each seed, and plots the held-out loss
python -m benchmarks.mhc cost       # times a training step at each rate
python -m benchmarks.mhc traffic    # compiles Granite's step for an H100, with the `cuda` extra
"""

import argparse
import pathlib
from typing import Any

from paxml_moe.hardware import heap

# isort: split
import jax
import numpy as np

from benchmarks import launching
from benchmarks.gpu import workloads
from benchmarks.timing import TrainingStep, take_turns
from paxml_moe.experiments.families.deepseek_sparse import DeepSeekCustomMhc
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.launcher import compilation_cache
from paxml_moe.launcher.main import main as launch

RATES, SEEDS = (1, 4), (0, 1, 2)


class SmallCustom(DeepSeekCustomMhc):
  """An eighth of the width and two thirds of the depth, on the bytes of Python's library."""

  NUM_LAYERS = 4
  MODEL_DIMS = 128
  HIDDEN_DIMS = 256
  NUM_HEADS = 4
  QUERY_RANK = 48
  KV_RANK = 32
  UNROTATED_DIMS = 16
  VALUE_DIMS = 32
  INDEXER_HEADS = 2
  INDEXER_DIMS = 32
  INDEXER_TOP_K = 64
  EXPERT_DIMS = 64
  VOCAB_SIZE = 259

  TRAIN_DATA = 'python-stdlib'
  GLOBAL_BATCH_SIZE = 8
  MAX_SEQ_LEN = 128
  NUM_TRAIN_STEPS = 500
  EVAL_INTERVAL_STEPS = 250
  LEARNING_RATE = 3e-3
  FPROP_DTYPE = 'float32'
  CHECKPOINT_POLICY = 'save_everything'
  TOPOLOGY = None
  ICI_MESH_SHAPE = {'fsdp': -1}


def train(folder: pathlib.Path, rate: int, seed: int) -> list[dict[str, Any]]:
  """A finished run is not repeated."""
  job = folder / f'rate_{rate}_seed_{seed}'
  flags = [f'--fdl.MHC_EXPANSION_RATE={rate}', f'--fdl.SEED={seed}', f'--job_log_dir={job}']
  if launch([f'--exp={__file__}:SmallCustom', '--noenable_summary_writer', *flags]):
    raise SystemExit(1)
  return list(JobFolder(job).metrics.read())


def ablation(folder: pathlib.Path) -> None:
  from matplotlib.figure import Figure

  runs = {rate: [train(folder, rate, seed) for seed in SEEDS] for rate in RATES}
  figure = Figure(figsize=(8, 3.2), layout='constrained')
  curves, finals = figure.subplots(1, 2, width_ratios=(3, 1))
  for place, (rate, logs) in enumerate(runs.items()):
    losses = np.array([log[-1]['eval_loss'] for log in logs])
    print(f'rate {rate}: {losses.mean():.4f} +- {losses.std(ddof=1):.4f}, from {losses.round(4)}')
    smooth = (
      np.array([[row['loss'] for row in log] for log in logs]).reshape(len(logs), -1, 20).mean(2)
    )
    steps = 20 * np.arange(1, smooth.shape[1] + 1)
    curves.plot(steps, smooth.mean(0), label=f'rate {rate}')
    curves.fill_between(steps, smooth.min(0), smooth.max(0), alpha=0.25)
    finals.scatter([place] * len(losses), losses)
  curves.set(xlabel='step', ylabel='training loss, nats a byte', ylim=(None, 2.8))
  curves.legend()
  finals.set(title='held-out loss', xlim=(-0.6, 1.6))
  finals.set_xticks(range(len(RATES)), [f'rate {rate}' for rate in RATES])
  figure.savefig(folder / 'mhc-ablation.png', dpi=110)
  print(f'The plot is {folder / "mhc-ablation.png"}.')


def cost(full_width: bool, repeats: int) -> None:
  here = {'TOPOLOGY': None, 'ICI_MESH_SHAPE': {'fsdp': -1}, 'FPROP_DTYPE': 'float32'}
  rows = {'GLOBAL_BATCH_SIZE': jax.device_count(), 'MAX_SEQ_LEN': 512}
  experiment, settings = (DeepSeekCustomMhc, here | rows) if full_width else (SmallCustom, {})
  steps = [TrainingStep(experiment, settings | {'MHC_EXPANSION_RATE': rate}) for rate in RATES]
  plain, mixed = take_turns(steps, repeats)
  print(f'rate 1: {plain:.3f} s, rate 4: {mixed:.3f} s, ratio {mixed / plain:.2f}')


def traffic() -> None:
  config = workloads.config_of('granite', toy=False)
  sizes = {'GLOBAL_BATCH_SIZE': workloads.ROWS, 'MAX_SEQ_LEN': workloads.LENGTH}
  cases: list[tuple[str, int, list[str]]] = [
    *((policy, rate, []) for policy in ('auto', 'save_nothing') for rate in RATES),
    ('save_nothing', RATES[-1], ['mhc']),
  ]
  print("| Step | GB outside kernels | Launches | GB in mHC's kernels | Launches | Peak GiB |")
  print('|---|--:|--:|--:|--:|--:|')
  for policy, rate, plain in cases:
    knobs = {'CHECKPOINT_POLICY': policy, 'MHC_EXPANSION_RATE': rate, 'PLAIN_KERNELS': plain}
    step = launching.compile_step(config, TOPOLOGY='h100-1', **sizes, **knobs)
    own = [one for name, one in step['traffic_by_kernel'].items() if name.startswith('mhc_')]
    figures = [
      f'{step["bytes_outside_kernels"] / 1e9:.1f} | {step["launches_outside_kernels"]:,}',
      f'{sum(one["bytes"] for one in own) / 1e9:.1f} | {sum(one["launches"] for one in own)}',
      f'{step["peak_hbm_bytes"] / 2**30:.1f}',
    ]
    name = f'{policy}, rate {rate}' + ', XLA fallback' * len(plain)
    print('|', ' | '.join([name, *figures]), '|', flush=True)


if __name__ == '__main__':
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument('what', choices=('ablation', 'cost', 'traffic'))
  parser.add_argument('--folder', type=pathlib.Path, default=pathlib.Path('runs/mhc'))
  parser.add_argument('--full_width', action='store_true', help='cost: of deepseek-custom itself')
  parser.add_argument('--repeats', type=int, default=15)
  arguments = parser.parse_args()
  heap.reuse_freed_memory()  # As training does.
  if arguments.what == 'ablation':
    ablation(arguments.folder)
  elif arguments.what == 'traffic':
    traffic()
  else:
    compilation_cache.keep_compilations()
    cost(arguments.full_width, arguments.repeats)
