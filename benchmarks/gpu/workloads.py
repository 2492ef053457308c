"""The training steps that are timed, and the settings that every side is given."""

import json
import math
import pathlib
from typing import Any, NamedTuple

from benchmarks.peers.inputs import write_inputs

CONFIG_FOLDER = pathlib.Path(__file__).parent / 'configs'
# Every side builds Granite's sizes as a Mixtral.
CONFIGS = {'granite': 'granite-shaped.json', 'qwen3': 'qwen3-30b-4-layers.json'}
SIDES = ('ours', 'transformers', 'compiled')  # The last is transformers with torch.compile.
# Our step on all the host's GPUs, by the mesh axis that spans them. `SIDES` each take one GPU.
SHARDED_SIDES = {'fsdp': 'fsdp', 'ep': 'expert'}
_MOST_SHARDS = 8  # It divides both models' widths and experts. Further GPUs hold replicas.
# With no remat, transformers needs about 43 GiB for granite and 62 for qwen3, of an H100's 79.
ROWS, LENGTH = 2, 4096
TOY_LENGTH = 64
# Seven documents of 585 tokens straddle the kernels' tiles, and leave one token of padding. More
# padding would favor us, since we skip it and transformers does not.
PACKED_DOCUMENTS = 7
LORA_RANK = 16
_TOY_SIZES = {
  'num_hidden_layers': 2,
  'hidden_size': 64,
  'num_attention_heads': 4,
  'num_key_value_heads': 2,
  'head_dim': 16,
  'intermediate_size': 32,
  'moe_intermediate_size': 32,
  'num_experts': 8,
  'num_local_experts': 8,
  'num_experts_per_tok': 2,
  'vocab_size': 515,
  'bos_token_id': 1,
  'eos_token_id': 2,
}


class Workload(NamedTuple):
  model: str
  variant: str = ''  # 'packed' or 'lora'. Otherwise all weights train, on one document a row.

  @property
  def name(self) -> str:
    return '-'.join(filter(None, self))


WORKLOADS = [Workload(model, variant) for variant in ('', 'packed', 'lora') for model in CONFIGS]


def config_of(name: str, toy: bool) -> dict[str, Any]:
  return read_config(CONFIG_FOLDER / CONFIGS[name], toy)


def read_config(file: pathlib.Path, toy: bool) -> dict[str, Any]:
  config = json.loads(file.read_text())
  return config | {field: size for field, size in _TOY_SIZES.items() if toy and field in config}


def mesh_of(side: str, gpus: int) -> dict[str, int]:
  shards = math.gcd(gpus, _MOST_SHARDS)
  return {'data': gpus // shards, SHARDED_SIDES[side]: shards}


def write_settings(
  folder: pathlib.Path, workload: Workload, toy: bool, rows: int, remat: bool
) -> pathlib.Path:
  """A JSON file of our knobs. transformers' sides read the same one, so they cannot differ."""
  config, length = config_of(workload.model, toy), TOY_LENGTH if toy else LENGTH
  documents = PACKED_DOCUMENTS if workload.variant == 'packed' else 1
  settings = write_inputs(folder, workload.name, config, rows, length, documents)
  settings['FPROP_DTYPE'] = 'bfloat16'  # A GPU's default, but not that of a rehearsal's CPU.
  if workload.variant == 'lora':
    settings['LORA_RANK'] = LORA_RANK
  if remat:
    settings['CHECKPOINT_POLICY'] = 'save_nothing'
  (file := folder / f'{workload.name}.{rows}.settings.json').write_text(json.dumps(settings))
  return file
