"""The XLA forms of the ops that only a decoding step uses, against their formulas."""

import pytest

from paxml_moe.kernels import backend, verify
from paxml_moe.kernels.activations import Glu
from paxml_moe.kernels.attention.cached import CachedSpec
from paxml_moe.kernels.expert_mlp import every_expert
from paxml_moe.kernels.expert_mlp.case import ExpertOptions, ExpertsProblem

CPU = backend.Backend('cpu')


@pytest.mark.parametrize(
  ('channels', 'value_channels', 'has_sinks'), [(20, (8, 20), True), (8, (0, 8), False)]
)
def test_attention_over_a_cache(channels, value_channels, has_sinks):
  spec = CachedSpec('float32', 3, 8, 0, channels, value_channels, has_sinks)
  assert verify.check('cached attention', spec.case(CPU), CPU).fault is None


@pytest.mark.parametrize(
  'options',
  [
    ExpertOptions(Glu('quick_gelu', limit=7.0, up_offset=1.0), has_biases=True, lora_rank=2),
    # An expert that a token does not visit would give it more than zero here.
    ExpertOptions(Glu('sigmoid', up_offset=1.0), weight_input=True),
  ],
)
def test_every_expert_on_every_token(options):
  top_k = 1 if options.weight_input else 3  # With 3, some tokens choose an expert twice.
  case = ExpertsProblem('float32', 16, 8, options).case_for(every_expert.run, 20, 4, top_k)
  forward = case._replace(op=lambda *x: case.op(*x)[0], formula=lambda *x: case.formula(*x)[0])
  assert verify.check('every expert', forward, CPU).fault is None
