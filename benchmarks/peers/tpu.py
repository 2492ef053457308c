"""Five training steps compiled for TPUs, by MaxText and by us, with one compiler."""

import dataclasses
import pathlib
from collections.abc import Iterator
from typing import Any

from benchmarks.peers.environments import Bench
from paxml_moe.compilation import hlo
from paxml_moe.hardware.chips import GIB

_RING_3D = ' '.join(
  f'{name}=true'
  for name in (
    'use_ring_of_experts',
    'use_ragged_sort',
    'moe_tc_ragged_sort',
    'moe_tc_ragged_weights_on_activation',
    'use_tokamax_gmm',
    'use_gmm_v2',
    'moe_tc_ragged_3d_gmm',
    'moe_tc_ragged_3d_dispatch',
    'use_tokamax_splash',
  )
)


@dataclasses.dataclass(frozen=True)
class Workload:
  """One step, for both sides.

  Attributes:
    maxtext: Its settings.
    overrides: What our experiment of the same name needs to be alike.
  """

  maxtext: str
  overrides: tuple[str, ...] = ()


WORKLOADS = {
  'Llama4Explicit128E': Workload(
    'model_name=llama4-17b-128e compile_topology=v5p-1024 per_device_batch_size=1 '
    'max_target_length=8192 ici_fsdp_parallelism=64 ici_expert_parallelism=8 num_vocab_tiling=8'
  ),
  'Llama4Explicit16EZero1': Workload(
    'model_name=llama4-17b-16e compile_topology=v5p-256 per_device_batch_size=1 '
    'gradient_accumulation_steps=4 max_target_length=4096 ici_data_parallelism=8 '
    'ici_fsdp_parallelism=1 ici_expert_parallelism=16 shard_optimizer_over_data=true '
    'num_vocab_tiling=8'
  ),
  'Qwen35Dense': Workload(
    'model_name=qwen3.5-9b compile_topology=v6e-8 per_device_batch_size=1 '
    'max_target_length=2048 ici_fsdp_parallelism=8 num_vocab_tiling=8'
  ),
  'DeepSeekV2Lite': Workload(
    'model_name=deepseek2-16b compile_topology=v5p-8 per_device_batch_size=8 '
    'max_target_length=4096 ici_fsdp_parallelism=4 num_vocab_tiling=8'
  ),
  'DeepSeekV3Ring3D': Workload(
    'model_name=deepseek3-671b compile_topology=tpu7x-1024 per_device_batch_size=1 '
    'max_target_length=4096 ici_fsdp_parallelism=64 ici_expert_parallelism=16 '
    f'custom_mesh_and_rule=ep-as-dp ragged_buffer_factor=2.0 {_RING_3D} num_vocab_tiling=8',
    ('--fdl.MOE_TOKEN_DTYPE=None', '--fdl.MOE_GRADIENT_QUANTIZATION=None'),
  ),
}


def compile_maxtext(bench: Bench, name: str) -> dict[str, Any]:
  settings = 'compile_topology_num_slices=1 skip_jax_distributed_system=true'
  script = str(pathlib.Path(__file__).with_name('maxtext_side.py'))
  command = [bench.python('maxtext'), script, *f'{WORKLOADS[name].maxtext} {settings}'.split()]
  return bench.measure(f'{name}.maxtext', command, reuse=True)


def compile_ours(bench: Bench, name: str) -> dict[str, Any]:
  flags = [f'--exp={name}', '--mode=compile', f'--job_log_dir={bench.folder / name}']
  flags += ['--fdl.CHECKPOINT_POLICY=save_nothing', '--fdl.OFFLOAD=[]']  # As MaxText runs.
  command = [bench.python('paxml_moe'), 'main.py', *flags, *WORKLOADS[name].overrides]
  return bench.measure(f'{name}.ours', command, reuse=True)


def compare(bench: Bench, name: str) -> Iterator[tuple[str, float, float]]:
  """(measure, the peer's figure, ours)."""
  theirs, ours = compile_maxtext(bench, name), compile_ours(bench, name)

  def working(result: dict[str, Any]) -> float:
    return (result['peak_hbm_bytes'] - result['state_bytes_per_device']) / GIB

  yield 'working memory, GiB', working(theirs), working(ours)
  yield 'time to a compiled step, s', theirs['wall_seconds'], ours['wall_seconds']
  collectives = hlo.collectives(pathlib.Path(theirs['hlo']).read_text())
  sent = sum(collective.bytes_sent for collective in collectives)
  yield 'sent by a device, GiB', sent / GIB, ours['exchanged_bytes_per_device'] / GIB
