"""The Hugging Face formats of Llama, Mistral and Mixtral."""

from typing import Any

from paxml_moe.experiments.families.llama import Llama, Mistral, Mixtral
from paxml_moe.experiments.huggingface import transformer
from paxml_moe.experiments.huggingface.transformer import MoeFormat, TransformerFormat
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.experiments.transformer import DenseTransformer
from paxml_moe.hf import formats
from paxml_moe.hf.adapter_layout import NUMBERED_MLP_NAMES, AdapterLayout
from paxml_moe.hf.mapping import Rule, under


@formats.register
class LlamaFormat(TransformerFormat):
  model_type = 'llama'
  architecture = 'LlamaForCausalLM'
  family = Llama
  upcycled_as = 'mixtral'
  fallback_for = DenseTransformer
  defaults = TransformerFormat.defaults | transformer.LLAMA_SIZES | {'mlp_bias': False}
  inert = TransformerFormat.inert | {'is_llama_config'}
  fixed = TransformerFormat.fixed | {'rope_interleaved': False}


@formats.register
class MistralFormat(TransformerFormat):
  model_type = 'mistral'
  architecture = 'MistralForCausalLM'
  family = Mistral
  upcycled_as = 'mixtral'
  defaults = TransformerFormat.defaults | {
    'eos_token_id': 2,
    'num_key_value_heads': 8,
    'max_position_embeddings': 131_072,
    'sliding_window': 4096,
  }
  fields = TransformerFormat.fields | {'sliding_window': 'SLIDING_WINDOW'}


@formats.register
class MixtralFormat(MoeFormat):
  model_type = 'mixtral'
  architecture = 'MixtralForCausalLM'
  adapters = AdapterLayout(expert_names=NUMBERED_MLP_NAMES)
  family = Mixtral
  fallback_for = MoeTransformer
  defaults = MistralFormat.defaults | {
    'rms_norm_eps': 1e-5,
    'rope_theta': 1e6,
    'sliding_window': None,
    'num_local_experts': 8,
    'router_aux_loss_coef': 0.001,
  }
  aliases = {'num_experts': 'num_local_experts'}
  fields = MoeFormat.fields | MistralFormat.fields

  def write(self, experiment: Any) -> dict[str, Any]:
    return super().write(experiment) | {'intermediate_size': experiment.EXPERT_DIMS}

  def ffn_tensors(self) -> list[Rule]:
    experts = transformer.expert_tensors(('w1', 'w3', 'w2'))
    published = under('block_sparse_moe', 'ffn', transformer.router_tensor('gate'), experts)
    return published + super().ffn_tensors()
