"""Compiles LoRA steps of large published MoEs for one GPU. It needs the `cuda` extra, but no GPU.

python -m benchmarks.lora_steps          # Every case.
python -m benchmarks.lora_steps nf4      # Those whose name has this text.
"""

import sys
from typing import Any

from benchmarks import launching
from benchmarks.gpu import workloads

_QWEN3 = workloads.config_of('qwen3', toy=False) | {'num_hidden_layers': 48}
_GPT_OSS = workloads.read_config(workloads.CONFIG_FOLDER / 'gpt-oss-120b.json', toy=False)
_STEP = {'GLOBAL_BATCH_SIZE': 1, 'MAX_SEQ_LEN': 4096, 'CHECKPOINT_POLICY': 'save_nothing'}
_CASES: list[tuple[dict[str, Any], str, str, int, dict[str, Any]]] = [
  (_QWEN3, 'h100', 'bfloat16', 16, {}),
  (_QWEN3, 'h100', 'nf4', 4, {}),
  (_QWEN3, 'l40s', 'int8', 4, {}),
  (_QWEN3, 'rtx4090', 'nf4', 4, {'MOMENT_DTYPE': 'bfloat16'}),
  (_GPT_OSS, 'h200', 'published', 4, {}),
  (_GPT_OSS, 'h100', 'published', 4, {'MOE_CHUNK_EXPERTS': 32}),
]


def main() -> None:
  print('| Step | Peak GiB | Capacity | GB outside kernels | In async copies | In kernels |')
  print('|---|--:|--:|--:|--:|--:|')
  for config, gpu, dtype, rank, knobs in _CASES:
    name = f'{config["model_type"]}, {dtype}, rank {rank}, {gpu}'
    if all(text in name for text in sys.argv[1:]):
      lora = {'FROZEN_DTYPE': dtype, 'LORA_RANK': rank}
      step = launching.compile_step(config, TOPOLOGY=f'{gpu}-1', **_STEP, **lora, **knobs)
      figures = [f'{step[f"{key}_bytes"] / 2**30:.2f}' for key in ('peak_hbm', 'hbm_capacity')]
      places = 'outside_kernels', 'in_async_copies', 'in_kernels'
      figures += [f'{step[f"bytes_{place}"] / 1e9:.0f}' for place in places]
      print('|', ' | '.join([name, *figures]), '|', flush=True)


if __name__ == '__main__':
  main()
