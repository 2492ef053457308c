"""Compares the step-time estimate with measured steps. It needs no GPU and no compiler.

python -m benchmarks.estimate

No constant of the estimate was fitted to these steps. The first table's were measured on one H100,
with prototypes of today's kernels. The second table's are other people's, with their own code.
"""

import json
import pathlib
import tempfile
from typing import Any, NamedTuple

from benchmarks.gpu import workloads
from paxml_moe.config.job import Job, Overrides
from paxml_moe.cost_model.kernel_time import moving_seconds
from paxml_moe.cost_model.setting import Setting
from paxml_moe.experiments.families.olmoe import Olmoe7B
from paxml_moe.experiments.families.qwen3 import Qwen3Moe30B8H100, Qwen3Moe30BH100
from paxml_moe.experiments.huggingface.experiment import HuggingFace
from paxml_moe.planning import advice, estimates


class Step(NamedTuple):
  name: str
  config: dict[str, Any]
  knobs: dict[str, Any]
  milliseconds: float
  gigabytes: float  # What the prototypes' compiled step moved outside its kernels.


_GRANITE, _QWEN3 = (workloads.config_of(name, toy=False) for name in ('granite', 'qwen3'))
_QWEN3_30B = _QWEN3 | {'num_hidden_layers': 48}
_REMAT = {'CHECKPOINT_POLICY': 'save_nothing', 'USE_REPEATED_LAYER': True}
_SCANNED = _REMAT | {'CHECKPOINT_POLICY': 'save_everything'}
_UNROLLED = _SCANNED | {'USE_REPEATED_LAYER': False}
_LORA = _REMAT | {'LORA_RANK': 16}
_EIGHT_ROWS = _REMAT | {'GLOBAL_BATCH_SIZE': 8, 'CHECKPOINT_POLICY': 'save_context'}
PROTOTYPES = (
  Step('granite, scanned, full remat', _GRANITE, _REMAT, 115, 102),
  Step('granite, scanned, no remat', _GRANITE, _SCANNED, 116, 120),
  Step('granite, unrolled, no remat', _GRANITE, _UNROLLED, 96, 86),
  Step('granite, full remat, documents of 600 tokens', _GRANITE, _REMAT, 99, 102),
  Step('granite, 8 sequences, save_context', _GRANITE, _EIGHT_ROWS, 366, 227),
  Step('granite, LoRA, full remat', _GRANITE, _LORA, 109, 63),
  Step('qwen3, scanned, full remat', _QWEN3, _REMAT, 117, 172),
  Step('qwen3, unrolled, no remat', _QWEN3, _UNROLLED, 103, 154),
  Step('Qwen3-30B, LoRA, 1 sequence', _QWEN3_30B, _LORA | {'GLOBAL_BATCH_SIZE': 1}, 644, 431),
)
_FSDP = {'ICI_MESH_SHAPE': {'fsdp': -1}, 'PERCORE_BATCH_SIZE': 4, 'PREFETCH_WEIGHTS': True}
# Other trainers' TFLOP/s for each H100, and our nearest experiment. NVIDIA's two runs force even
# routing. Of Marin's model, OLMoE has the width and the number of experts.
_PUBLISHED: tuple[tuple[str, float, type, dict[str, Any]], ...] = (
  ('NeMo Automodel, Qwen3-30B-A3B', 277, Qwen3Moe30B8H100, {}),
  ('Megatron-Bridge in fp8, the same', 204, Qwen3Moe30BH100, {}),
  ('Marin, FSDP and full remat', 270, Olmoe7B, _FSDP | _REMAT),
)


def setting_of(experiment: type, **knobs: Any) -> Setting:
  job = Job.create(experiment, Overrides(knobs))
  assert job.task.mesh.target is not None
  return advice.setting_of(job, job.program(job.task.mesh.target.num_devices), ())


def prototype_setting(step: Step) -> Setting:
  shape = {'TOPOLOGY': 'h100-1', 'GLOBAL_BATCH_SIZE': 2, 'MAX_SEQ_LEN': 4096}
  with tempfile.TemporaryDirectory() as folder:
    (file := pathlib.Path(folder) / 'config.json').write_text(json.dumps(step.config))
    return setting_of(HuggingFace, HF_MODEL=str(file), **shape | step.knobs)


def main() -> None:
  print('| Step | Measured, ms | Estimated | Range | Error | GB then | GB now | With the GB then |')
  print('|---|--:|--:|--:|--:|--:|--:|--:|')
  for step in PROTOTYPES:
    setting = prototype_setting(step)
    estimate, moved = setting.estimate, setting.bytes_outside_kernels
    adjusted = estimate.seconds + moving_seconds(
      setting.strategy.chip, step.gigabytes * 1e9 - moved
    )
    error, left = (
      f'{1e3 * time / step.milliseconds - 1:+.0%}' for time in (estimate.seconds, adjusted)
    )
    span = f'{1e3 * estimate.low:.0f} to {1e3 * estimate.high:.0f}'
    cells = step.milliseconds, round(1e3 * estimate.seconds), span, error, step.gigabytes
    _print_row(step.name, *cells, round(moved / 1e9), left)

  print('\n| Trainer | H100s | TFLOP/s per GPU | Our experiment | Estimated | Range |')
  print('|---|--:|--:|---|--:|--:|')
  for name, rate, experiment, knobs in _PUBLISHED:
    setting = setting_of(experiment, **knobs)
    strategy, estimate = setting.strategy, setting.estimate
    ours = estimates.as_json(setting)['estimated_mfu'] * strategy.chip.flops_per_second / 1e12
    teraflop = ours * estimate.seconds
    span = f'{teraflop / estimate.high:.0f} to {teraflop / estimate.low:.0f}'
    _print_row(name, strategy.num_devices, rate, experiment.__name__, round(ours), span)


def _print_row(*cells: object) -> None:
  print('|', ' | '.join(map(str, cells)), '|', flush=True)


if __name__ == '__main__':
  main()
