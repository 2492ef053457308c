"""The Hugging Face format of MiniMax M2."""

from typing import Any

from paxml_moe.experiments.families.minimax import MiniMaxM2
from paxml_moe.experiments.huggingface import transformer
from paxml_moe.experiments.huggingface.transformer import MoeFormat
from paxml_moe.hf import formats
from paxml_moe.hf.adapter_layout import NUMBERED_MLP_NAMES, AdapterLayout
from paxml_moe.hf.mapping import Rule, same, under
from paxml_moe.hf.prediction_layout import PredictionLayout
from paxml_moe.hf.settings import Settings


@formats.register
class MiniMaxM2Format(MoeFormat):
  model_type = 'minimax_m2'
  architecture = 'MiniMaxM2ForCausalLM'
  adapters = AdapterLayout(expert_names=NUMBERED_MLP_NAMES)
  family = MiniMaxM2
  defaults = MoeFormat.defaults | {
    'num_key_value_heads': 8,
    'head_dim': 128,
    'max_position_embeddings': 196_608,
    'rope_theta': 5e6,
    'eos_token_id': 200_020,
    'router_aux_loss_coef': 0.001,
  }
  aliases = {'num_experts': 'num_local_experts'}
  # These fields describe a dense MLP and a shared expert, and the model has neither.
  inert = MoeFormat.inert | {'mlp_intermediate_size', 'shared_moe_mode'}
  fixed = MoeFormat.fixed | {
    'scoring_func': 'sigmoid',
    'use_routing_bias': True,
    'use_qk_norm': True,
    'qk_norm_type': 'per_layer',
    **{f'layernorm_{kind}_beta': 1 for kind in ('full_attention', 'linear_attention', 'mlp')},
  }
  fields = MoeFormat.fields | transformer.MIXTRAL_FIELDS
  prediction = PredictionLayout(('num_mtp_modules', 'mtp_transformer_layers', 'use_mtp'))

  def read(self, config: Settings) -> dict[str, Any]:
    transformer.read_kinds(config, 'attn_type_list', {1: 'full'}, cut=True)
    values, head_dims = super().read(config), config.size('head_dim')
    if values['ROPE_SHARE'] == 1:
      values['ROPE_SHARE'] = config.size('rotary_dim', head_dims) / head_dims
    config.require('rotary_dim', int(head_dims * values['ROPE_SHARE']))
    return values

  def write(self, experiment: Any) -> dict[str, Any]:
    return super().write(experiment) | {  # Serving engines need these two fields.
      'rotary_dim': int(experiment.DIMS_PER_HEAD * experiment.ROPE_SHARE),
      'attn_type_list': [1] * experiment.NUM_LAYERS,
    }

  def ffn_tensors(self) -> list[Rule]:
    router = transformer.router_tensor('gate') + same('e_score_correction_bias', 'router.bias')
    experts = transformer.expert_tensors(('w1', 'w3', 'w2'))
    held = under('mlp', 'ffn', router, transformer.fused_expert_tensors())
    return under('block_sparse_moe', 'ffn', router, experts) + held
