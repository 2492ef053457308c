"""Features that change how a step is executed: dispatch, parallelism, memory and precision.

A run with these must give the result of one device without them, up to rounding.
"""

import numpy as np

from paxml_moe.base_layer.remat import LAYER_INPUTS
from paxml_moe.layers.moe.mixture import MixtureOfExperts
from paxml_moe.sharding.axes import PIPELINE
from paxml_moe.sweep.features.declaration import FEATURES, Feature, feature, has_stack, layers_in
from paxml_moe.sweep.trial import Trial

_RINGS = ('ring', 'ring_3d')
_SORTED = (*_RINGS, 'all_to_all')

FEATURES.update(
  ring=Feature({'MOE_DISPATCH': 'ring'}, needs=[('expert',)], cost=1.6),
  ring_3d=Feature({'MOE_DISPATCH': 'ring_3d'}, needs=[('expert',)], cost=1.6),
  all_to_all=Feature({'MOE_DISPATCH': 'all_to_all'}, needs=[('expert',)], cost=1.8),
  overflow=Feature({'MOE_BUFFER_FACTOR': 0.5}, needs=[_SORTED], cost=1.8),
  token_chunks=Feature({'MOE_CHUNK_TOKENS': 12}, needs=[_SORTED], cost=1.3),
  expert_chunks=Feature({'MOE_CHUNK_EXPERTS': 2}, needs=[_SORTED], cost=1.3),
  plain=Feature({'PLAIN_KERNELS': 'all'}),
)


@feature(forces_routes=True, suits=lambda job: bool(layers_in(job, MixtureOfExperts)))
def replay(run: Trial) -> bool:
  """Each expert receives exactly the tokens that the random forced routes send to it."""
  forced, shape = run.batch.forced_routed_experts, run.program.blueprint.limits.routes
  if forced is None or shape is None:
    return False
  return all(
    np.bincount(ids[ids >= 0], minlength=shape.num_experts).tolist()
    == run.layer_metrics['expert_load'][str(layer)]
    for layer, ids in zip(shape.moe_layers, np.moveaxis(forced, 2, 0), strict=True)
  )


FEATURES.update(
  data=Feature(axis='data'),
  fsdp=Feature(axis='fsdp', cost=1.15),
  expert=Feature(axis='expert'),
  tensor=Feature(axis='tensor', cost=1.15),
  context=Feature(axis='context', cost=1.4),
  slices=Feature({'DCN_MESH_SHAPE': {'data': 2}}),
  auto=Feature({'SHARD_MODE': 'auto'}, needs=[('fsdp', 'expert', 'tensor', 'context')]),
  zero1=Feature({'ZERO1': True}, needs=[('data', 'slices')]),
  accumulation=Feature({'GRADIENT_ACCUMULATION_STEPS': 2}),
  pipeline=Feature(axis=PIPELINE, needs=[('accumulation',)], suits=has_stack, cost=1.4),
  circular=Feature(
    {'PIPELINE_REPEATS': 2},
    # An odd number of layers, so that they cannot be split evenly over the two stages.
    other_result={'NUM_LAYERS': lambda own: max(own | 1, 5)},
    needs=[('pipeline',)],
  ),
  unrolled=Feature({'USE_REPEATED_LAYER': False}, cost=1.8),
  remat=Feature({'CHECKPOINT_POLICY': 'save_nothing'}, cost=1.2),
  names=Feature({'CHECKPOINT_POLICY': ['*']}, cost=1.2),
  offload=Feature(
    {'OFFLOAD': ['optimizer', LAYER_INPUTS, 'mixer_output', 'attention_context']},
    needs=[('remat', 'names')],
    suits=has_stack,
  ),
  prefetch=Feature({'PREFETCH_WEIGHTS': True}, needs=[('fsdp', 'expert', 'context')], cost=1.5),
  bfloat16=Feature({'FPROP_DTYPE': 'bfloat16'}, rounds=True, bits=16),
  rounding=Feature(
    {'MOE_TOKEN_DTYPE': 'float8_e4m3fn', 'MOE_GRADIENT_QUANTIZATION': 'rowwise'},
    needs=[_RINGS],
    rounds=True,
  ),
  fp8_matmuls=Feature({'MATMUL_DTYPE': 'float8_e4m3fn'}, rounds=True, cost=1.3),
  int8_matmuls=Feature({'MATMUL_DTYPE': 'int8'}, rounds=True, cost=1.3),
)
