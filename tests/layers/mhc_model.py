"""A small model with hyper-connections, for the tests of the layers and of their kernels."""

import fiddle as fdl
from flax import linen as nn

from paxml_moe.base_layer import Layer, Template
from paxml_moe.layers import hyper_connections as mhc
from paxml_moe.layers.block import Block
from paxml_moe.layers.linear import Projection
from paxml_moe.layers.stack import Repeat


class Model(Layer):
  """Two scanned and rematerialized blocks of one matmul each."""

  mixing_tpl: Template
  rate: int
  dims: int

  @nn.compact
  def __call__(self, x, ctx):
    block = fdl.Config(
      Block,
      mixer_tpl=fdl.Config(Projection, self.dims),
      ffn_tpl=None,
      mixer_norm_tpl=None,
      residual_tpl=fdl.Config(mhc.HyperConnection, mixing_tpl=self.mixing_tpl),
    )
    stack = Repeat([block], times=2, name='stack')
    streams = mhc.ExpandStreams(self.rate)(x)
    streams = stack(streams, ctx.replace(training=True), 0, True, 'save_nothing')
    return mhc.WeightedStreams(name='reduce')(streams, ctx)

  @nn.nowrap
  def run(self, params, x, ctx):
    return self.apply({'params': params}, x, ctx)
