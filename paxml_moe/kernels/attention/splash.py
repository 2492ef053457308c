"""Attention on a TPU, by JAX's splash kernel."""

import dataclasses
import functools
import math
from typing import Any

import jax
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel

from paxml_moe.kernels.attention.blocked import pad_length
from paxml_moe.kernels.attention.ring import UNMASKED_SCOPE, Inputs, Kernel, Softmax

_LANES = 128
_DEFAULT_BLOCK = 512  # Blocks twice this size overflow VMEM with wide heads.


@dataclasses.dataclass(frozen=True)
class SplashAttention(Kernel):
  block_size: int | None
  interpret: bool

  def attend(self, inputs: Inputs, sinks: Array | None) -> Array:
    kernel, arrays = self._prepare(inputs, (0, 0), residual_checkpoint_name='attention_context')
    return _by_token(jax.vmap(functools.partial(kernel, sinks=sinks))(*arrays), inputs.query)

  def attend_part(self, part: Inputs) -> Softmax:
    kernel, arrays = self._prepare(part, save_residuals=True)
    with jax.named_scope('causal' if part.causal else UNMASKED_SCOPE):
      output, (normalizer,) = jax.vmap(kernel)(*arrays)
    return Softmax(_by_token(output, part.query), _by_token(normalizer, part.query))

  def part_gradients(self, part: Inputs, final: Softmax, grad: Array) -> tuple[Array, ...]:
    kernel, arrays = self._prepare(part)

    # Only this private function of JAX accepts a normalizer that also covers other keys.
    def of_sequence(arrays: Any, final: Softmax, grad: Array) -> Any:
      saved: Any = (*arrays, None, *final, kernel.dq_mask_info, kernel.dkv_mask_info)
      return splash_attention_kernel._splash_attention_bwd(**kernel.kwargs, res=saved, do=grad)[3:6]

    with jax.named_scope('causal' if part.causal else UNMASKED_SCOPE):
      found = jax.vmap(of_sequence)(arrays, *jax.tree.map(_by_head, (final, grad)))
    return tuple(_by_token(gradient, part.query) for gradient in found)

  def _prepare(self, inputs: Inputs, fills: tuple[int, int] = (-2, -1), **options: Any) -> Any:
    """The kernel for one sequence, and its arguments. `fills` pad the query and key groups."""
    query, groups, keys, first, window = inputs
    arrays = list(map(_by_head, (query, *keys[:2])))
    ids = pad_length(groups, _LANES, fills[0]), pad_length(keys.groups, _LANES, fills[1])
    shape = arrays[0].shape[2], arrays[1].shape[2]
    mask: Any = splash.CausalMask(shape, offset=first) if inputs.causal else splash.FullMask(shape)
    if window is not None and window < shape[1]:
      mask = splash.LocalMask(shape, window_size=(window - 1, 0), offset=first)
    block = math.gcd(self.block_size or _DEFAULT_BLOCK, *shape)
    # Separate dq and dkv kernels: the fused one would hold a copy of dq for each block of keys.
    blocks = splash.BlockSizes(
      block_q=block,
      block_kv=block,
      block_q_dkv=block,
      block_kv_dkv=block,
      block_q_dq=block,
      block_kv_dq=block,
    )
    masks = splash.MultiHeadMask([mask] * query.shape[2])
    kernel = splash.make_splash_mha_single_device(
      masks, block_sizes=blocks, interpret=self.interpret, **options
    )
    return kernel, (*arrays, splash.SegmentIds(*ids))


def _by_head(x: Array) -> Array:
  return pad_length(x, _LANES).swapaxes(1, 2)


def _by_token(x: Array, like: Array) -> Array:
  return x.swapaxes(1, 2)[:, : like.shape[1]]
