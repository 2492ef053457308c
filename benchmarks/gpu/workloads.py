"""The models whose training steps are timed, and the settings that both sides are given."""

import json
import pathlib
from typing import Any

from benchmarks.peers.inputs import write_inputs

# Both sides build Granite's sizes as a Mixtral.
CONFIGS = {'granite': 'granite-shaped.json', 'qwen3': 'qwen3-30b-4-layers.json'}
# With no remat, transformers needs about 43 GiB for granite and 62 for qwen3, of an H100's 79.
ROWS, LENGTH = 2, 4096
TOY_LENGTH = 64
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


def config_of(name: str, toy: bool) -> dict[str, Any]:
  config = json.loads((pathlib.Path(__file__).parent / 'configs' / CONFIGS[name]).read_text())
  return config | {field: size for field, size in _TOY_SIZES.items() if toy and field in config}


def write_settings(
  folder: pathlib.Path, name: str, toy: bool, rows: int, remat: bool
) -> pathlib.Path:
  """A JSON file of our knobs. transformers' side reads the same one, so the two cannot differ."""
  settings = write_inputs(folder, name, config_of(name, toy), rows, TOY_LENGTH if toy else LENGTH)
  settings['FPROP_DTYPE'] = 'bfloat16'
  settings['CHECKPOINT_POLICY'] = 'save_nothing' if remat else 'save_everything'
  (file := folder / f'{name}.settings.json').write_text(json.dumps(settings))
  return file
