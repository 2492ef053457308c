"""The settings that must not change the answer, and the few runs that cover them all."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Feature:
  """What to change in the reference run. `mesh` has the axes that it needs in order to matter."""

  knobs: dict[str, Any] = dataclasses.field(default_factory=dict)
  mesh: tuple[str, ...] = ()
  replays: bool = False


# One device, the plainest dispatch, and nothing that rounds.
REFERENCE: dict[str, Any] = {
  'ICI_MESH_SHAPE': {},
  'DCN_MESH_SHAPE': None,
  'SHARD_MODE': 'explicit',
  'ZERO1': False,
  'PIPELINE_REPEATS': 1,
  'GRADIENT_ACCUMULATION_STEPS': 1,
  'USE_REPEATED_LAYER': True,
  'CHECKPOINT_POLICY': 'save_everything',
  'OFFLOAD': [],
  'PREFETCH_WEIGHTS': False,
  'MOE_DISPATCH': 'dense',
  'MOE_CHUNK_TOKENS': None,
  'MOE_CHUNK_EXPERTS': None,
  'MOE_BUFFER_FACTOR': None,
  'PLAIN_KERNELS': [],
}
EXACT: dict[str, Any] = {
  'FPROP_DTYPE': 'float32',
  'MATMUL_DTYPE': None,
  'MOE_TOKEN_DTYPE': None,
  'MOE_GRADIENT_QUANTIZATION': None,
  'MOE_DROP_OVERFLOW': False,
}

FEATURES = {
  'data': Feature(mesh=('data',)),
  'fsdp': Feature(mesh=('fsdp',)),
  'expert': Feature(mesh=('expert',)),
  'tensor': Feature(mesh=('tensor',)),
  'context': Feature(mesh=('context',)),
  'pipeline': Feature({'GRADIENT_ACCUMULATION_STEPS': 2}, ('pipeline',)),
  'slices': Feature({'DCN_MESH_SHAPE': {'data': 2}}),
  'auto': Feature({'SHARD_MODE': 'auto'}, ('fsdp',)),
  'zero1': Feature({'ZERO1': True}, ('data',)),
  'accumulation': Feature({'GRADIENT_ACCUMULATION_STEPS': 2}),
  'unrolled': Feature({'USE_REPEATED_LAYER': False}),
  'remat': Feature({'CHECKPOINT_POLICY': 'save_nothing'}),
  'ring': Feature({'MOE_DISPATCH': 'ring'}, ('expert',)),
  'ring_3d': Feature({'MOE_DISPATCH': 'ring_3d'}, ('expert',)),
  'all_to_all': Feature({'MOE_DISPATCH': 'all_to_all'}, ('expert',)),
  'overflow': Feature({'MOE_DISPATCH': 'ring', 'MOE_BUFFER_FACTOR': 0.5}, ('expert',)),
  'plain': Feature({'PLAIN_KERNELS': ['attention', 'experts']}),
  'replay': Feature(replays=True),
  'names': Feature({'CHECKPOINT_POLICY': ['*']}),
  'offload': Feature(
    {'CHECKPOINT_POLICY': 'save_nothing', 'OFFLOAD': ['optimizer', 'layer_inputs', 'mixer.*']}
  ),
  'prefetch': Feature({'PREFETCH_WEIGHTS': True}, ('fsdp',)),
  'token_chunks': Feature({'MOE_DISPATCH': 'ring', 'MOE_CHUNK_TOKENS': 24}, ('expert',)),
  'expert_chunks': Feature({'MOE_DISPATCH': 'ring', 'MOE_CHUNK_EXPERTS': 2}, ('fsdp',)),
}

# Each run has several features, to keep compilations few. Every mesh axis meets both modes.
_SHARDED = ('fsdp', 'expert', 'tensor', 'ring')
EXPLICIT_RUN, AUTO_RUN = _SHARDED, (*_SHARDED, 'auto')
RUNS = (
  EXPLICIT_RUN,
  AUTO_RUN,
  ('data', 'expert', 'context', 'zero1', 'accumulation', 'remat', 'overflow', 'all_to_all'),
  ('slices', 'context', 'auto', 'zero1', 'accumulation', 'unrolled', 'remat', 'ring_3d', 'replay'),
  ('fsdp', 'expert', 'context', 'remat', 'overflow', 'plain'),
  ('fsdp', 'expert', 'tensor', 'offload', 'names', 'prefetch', 'token_chunks', 'expert_chunks'),
  ('pipeline', 'expert', 'context', 'overflow', 'offload', 'replay'),
  ('pipeline', 'data', 'tensor', 'auto', 'zero1', 'unrolled', 'ring_3d'),
)
PIPED_RUN = ('pipeline', 'fsdp', 'expert', 'all_to_all', 'remat')
_ROWS_SPLIT = ('data', 'context', 'auto', 'zero1', 'accumulation')
_WEIGHTS_SPLIT = ('fsdp', 'expert', 'tensor', 'ring', 'remat', 'replay')
_BOTH_SPLIT = ('expert', 'context', 'tensor', 'ring', 'accumulation')
_RL = {'KL_WEIGHT': 0.1, 'SAMPLER_CORRECTION': 'token_truncate'}
# Settings that do change the answer, each with its runs. The first knob is the one that it needs.
VARIATIONS: dict[str, tuple[dict[str, Any], tuple[tuple[str, ...], ...]]] = {
  'mtp': ({'MTP_DEPTH': 2}, (_WEIGHTS_SPLIT, _ROWS_SPLIT, PIPED_RUN)),
  'lora': (
    {'LORA_RANK': 4},
    (
      ('fsdp', 'expert', 'tensor', 'ring_3d', 'remat', 'token_chunks', 'expert_chunks', 'replay'),
      ('expert', 'data', 'context', 'auto', 'zero1', 'accumulation', 'all_to_all', 'replay'),
      PIPED_RUN,
    ),
  ),
  'upcycling': ({'UPCYCLE_EXPERTS': 4}, (_WEIGHTS_SPLIT, PIPED_RUN)),
  'dpo': ({'OBJECTIVE': 'dpo'}, (_BOTH_SPLIT, _ROWS_SPLIT, PIPED_RUN)),
  'distillation': (
    {'OBJECTIVE': 'distillation', 'DISTILLATION_BETA': 0.5},
    (_BOTH_SPLIT, PIPED_RUN),
  ),
  'grpo': ({'OBJECTIVE': 'grpo', **_RL}, (_ROWS_SPLIT, PIPED_RUN)),
  'gspo': ({'OBJECTIVE': 'gspo', 'CLIP_LOW': 0.5, 'CLIP_HIGH': 0.5}, (_BOTH_SPLIT, PIPED_RUN)),
}


def applicable(names: Iterable[str], knobs: Collection[str], has_experts: bool) -> tuple[str, ...]:
  """Those that an experiment with these knobs has."""
  return tuple(
    name
    for name in names
    if all(knob in knobs for knob in FEATURES[name].knobs)
    and (has_experts or not FEATURES[name].replays)
  )


def settings(names: Collection[str]) -> dict[str, Any]:
  """The knobs of a run with these features, on at most eight devices."""
  knobs = dict(REFERENCE)
  for name in names:
    knobs |= FEATURES[name].knobs
  across_slices = knobs['DCN_MESH_SHAPE'] or {}
  # A feature's own axis comes first. Any mesh serves `auto`, so its axis is the first to go.
  ranked = sorted(names, key=lambda name: name == 'auto')
  wanted = dict.fromkeys(axis for name in ranked for axis in FEATURES[name].mesh)
  within = [axis for axis in wanted if axis not in across_slices][: 3 - len(across_slices)]
  return knobs | {'ICI_MESH_SHAPE': dict.fromkeys(within, 2)}
