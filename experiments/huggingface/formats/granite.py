"""The Hugging Face format of Granite MoE."""

from paxml_moe.experiments.families.granite import GraniteMoe
from paxml_moe.experiments.huggingface import transformer
from paxml_moe.experiments.huggingface.transformer import MoeFormat
from paxml_moe.hf import formats
from paxml_moe.hf.mapping import Rule, under


@formats.register
class GraniteMoeFormat(MoeFormat):
  model_type = 'granitemoe'
  architecture = 'GraniteMoeForCausalLM'
  family = GraniteMoe
  defaults = MoeFormat.defaults | {
    **transformer.LLAMA_SIZES,
    'vocab_size': 32_000,
    'num_local_experts': 8,
    'num_experts_per_tok': 2,
    'router_aux_loss_coef': 0.001,
    'embedding_multiplier': 1.0,
    'attention_multiplier': 1.0,
    'residual_multiplier': 1.0,
    'logits_scaling': 1.0,
  }
  fields = MoeFormat.fields | {
    'intermediate_size': 'EXPERT_DIMS',
    'embedding_multiplier': 'EMBEDDING_SCALE',
    'attention_multiplier': 'ATTENTION_SCALE',
    'residual_multiplier': 'BRANCH_SCALE',
    'logits_scaling': 'LOGIT_DIVISOR',
  }

  def ffn_tensors(self) -> list[Rule]:
    published = [
      *transformer.router_tensor('router.layer'),
      Rule('input_linear.weight', ('experts.gate', 'experts.up'), 'out_in'),
      Rule('output_linear.weight', ('experts.down',), 'out_in'),
    ]
    held = transformer.router_tensor('router') + transformer.fused_expert_tensors()
    return under('block_sparse_moe', 'ffn', published, held)
