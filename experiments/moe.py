"""The knobs and templates of a transformer with experts."""

from typing import Any, Literal

import fiddle as fdl

from paxml_moe.config.values import Amount, Count, Size
from paxml_moe.errors import UserError
from paxml_moe.experiments import patterns
from paxml_moe.experiments.transformer import Config, DenseTransformer
from paxml_moe.layers.moe import dispatch
from paxml_moe.layers.moe.experts import Experts
from paxml_moe.layers.moe.mixture import MixtureOfExperts
from paxml_moe.layers.moe.router import Router
from paxml_moe.model.initialization import innermost
from paxml_moe.model.pruning import PrunedWeights
from paxml_moe.templates import instantiate

DISPATCHES = {
  'dense': dispatch.DenseDispatch,
  'ring': dispatch.RingDispatch,
  'ring_3d': dispatch.Ring3DDispatch,
  'all_to_all': dispatch.AllToAllDispatch,
}


class MoeTransformer(DenseTransformer):
  """A transformer whose feed-forward layers, or some of them, are mixtures of experts."""

  FFN_PATTERN: list[str] = ['moe']  # A repeating list that makes each layer 'dense' or 'moe'.
  NUM_EXPERTS: Size = 8  # Routed experts in each MoE layer.
  EXPERTS_PER_TOKEN: Size = 2  # The router's top-k: how many routed experts a token visits.
  SHARED_EXPERTS: Count = 0  # Experts that every token visits. They are fused into one wider MLP.
  RENORMALIZE_ROUTES: bool = True  # Makes the weights of a token's experts sum to 1.
  BALANCE_LOSS_WEIGHT: Amount = 0.01  # The weight of the auxiliary load-balancing loss.
  BALANCE_SCOPE: Literal['row', 'batch'] = 'row'  # Balances loads per sequence or per batch.
  ROUTER_JITTER: Amount = 0.0  # In training, the router's input is scaled by 1 ± up to this.
  ROUTER_Z_LOSS_WEIGHT: Amount = 0.0  # The weight of the router z-loss, which keeps logits small.
  # A result of --mode=experts, by which the initial weights keep their NUM_EXPERTS most used.
  KEEP_EXPERTS: str | dict[str, Any] | None = None

  # How tokens reach their experts' devices. Every dispatch gives the same result.
  MOE_DISPATCH: Literal['dense', 'ring', 'ring_3d', 'all_to_all'] = 'ring'
  # Keeps 'all_to_all' across GPU nodes or processes, where by default 'ring' takes its place.
  MOE_FORCE_ALL_TO_ALL: bool = False
  # Quantizes the tokens that the 'ring' and 'ring_3d' dispatches all-gather.
  MOE_TOKEN_DTYPE: Literal['float8_e4m3fn'] | None = None
  # Rounds the gradient of an MoE layer's output to fp8, with 'rowwise' or 'fixed,<bound>' scaling.
  MOE_GRADIENT_QUANTIZATION: str | None = None
  MOE_BUFFER_FACTOR: Amount | None = None  # Each device's capacity factor for tokens. None is 2.
  MOE_DROP_OVERFLOW: bool = False  # Drops tokens over a device's capacity. False processes them.
  MOE_CHUNK_TOKENS: Size | None = None  # Dispatches a device's tokens in chunks of at most this.
  # A device all-gathers and runs this many experts at a time.
  MOE_CHUNK_EXPERTS: Size | None = None

  @property
  def EXPERT_DIMS(self) -> Size:
    """The width of a routed expert."""
    return self.HIDDEN_DIMS

  @property
  def SHARED_EXPERT_DIMS(self) -> Size:
    """The width of a shared expert. Unused if SHARED_EXPERTS is 0."""
    return self.EXPERT_DIMS

  def derived_weights(self, weights: Config | None) -> Config | None:
    if self.KEEP_EXPERTS is not None:
      if innermost(instantiate(weights)) is None:
        raise UserError(
          'KEEP_EXPERTS prunes trained weights, and this model starts from random ones. Set '
          'INIT_FROM, or name a model that has weights as HF_MODEL.'
        )
      weights = fdl.Config(PrunedWeights, source=weights, use=self.KEEP_EXPERTS)
    return super().derived_weights(weights)

  def is_moe(self, layer: int) -> bool:
    return patterns.kind_at('FFN_PATTERN', self.FFN_PATTERN, layer, ('dense', 'moe')) == 'moe'

  def ffn(self, layer: int) -> Config:
    return self.moe(layer) if self.is_moe(layer) else super().ffn(layer)

  def moe(self, layer: int) -> Config:
    return fdl.Config(
      MixtureOfExperts,
      router_tpl=self.router(layer),
      experts_tpl=self.experts(),
      dispatch_tpl=self.dispatch(),
      shared_tpl=self.shared_expert() if self.SHARED_EXPERTS else None,
      router_jitter=self.ROUTER_JITTER,
    )

  def router(self, layer: int) -> Config:
    router = fdl.Config(
      Router,
      num_experts=self.NUM_EXPERTS,
      top_k=self.EXPERTS_PER_TOKEN,
      renormalize=self.RENORMALIZE_ROUTES,
      balance_loss_weight=self.BALANCE_LOSS_WEIGHT,
      z_loss_weight=self.ROUTER_Z_LOSS_WEIGHT,
      init_std=self.INIT_STD,
    )
    if self.BALANCE_LOSS_WEIGHT:
      router.balance_scope = self.BALANCE_SCOPE
    return router

  def experts(self) -> Config:
    return fdl.Config(
      Experts, hidden_dims=self.EXPERT_DIMS, activation=self.ACTIVATION, init_std=self.INIT_STD
    )

  def shared_expert(self) -> Config:
    return self.mlp(self.SHARED_EXPERTS * self.SHARED_EXPERT_DIMS)

  def dispatch(self) -> Config:
    config = fdl.Config(
      DISPATCHES[self.MOE_DISPATCH],
      token_dtype=self.MOE_TOKEN_DTYPE,
      gradient_quantization=self.MOE_GRADIENT_QUANTIZATION,
      buffer_factor=self.MOE_BUFFER_FACTOR,
      drop_overflow=self.MOE_DROP_OVERFLOW,
      chunk_tokens=self.MOE_CHUNK_TOKENS,
      chunk_experts=self.MOE_CHUNK_EXPERTS,
    )
    if self.MOE_DISPATCH == 'all_to_all' and self.MOE_FORCE_ALL_TO_ALL:
      config.force_all_to_all = True
    return config

  def mini(self) -> dict[str, Any]:
    small, pattern = super().mini(), patterns.each_once(self.FFN_PATTERN)
    return small | {
      'NUM_LAYERS': max(small['NUM_LAYERS'], 2 * len(pattern)),
      'FFN_PATTERN': pattern,
      'NUM_EXPERTS': 8,
      'KEEP_EXPERTS': None,
      'EXPERTS_PER_TOKEN': min(self.EXPERTS_PER_TOKEN, 2),
      'EXPERT_DIMS': 32,
      'MOE_CHUNK_TOKENS': self.MOE_CHUNK_TOKENS and 48,
      'MOE_CHUNK_EXPERTS': self.MOE_CHUNK_EXPERTS and 2,
      'SHARED_EXPERT_DIMS': 32,
    }
