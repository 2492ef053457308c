"""A family from outside the package, with its published format: ERNIE 4.5's dense models."""

import fiddle as fdl

from paxml_moe.experiment_registry import register
from paxml_moe.experiments.huggingface.experiment import HuggingFace
from paxml_moe.experiments.huggingface.transformer import TransformerFormat
from paxml_moe.experiments.transformer import DenseTransformer
from paxml_moe.hf import formats


class Ernie(DenseTransformer):
  """Llama's block, in which RoPE pairs neighbouring channels."""

  def rope(self) -> fdl.Config:
    return fdl.copy_with(super().rope(), pairing='adjacent')


@formats.register
class ErnieFormat(TransformerFormat):
  model_type = 'ernie4_5'
  architecture = 'Ernie4_5ForCausalLM'
  family = Ernie
  defaults = TransformerFormat.defaults | {
    'vocab_size': 103_424,
    'hidden_size': 1024,
    'intermediate_size': 3072,
    'num_hidden_layers': 18,
    'num_attention_heads': 16,
    'num_key_value_heads': 2,
    'head_dim': 128,
    'max_position_embeddings': 131_072,
    'rms_norm_eps': 1e-5,
    'rope_theta': 500_000.0,
    'tie_word_embeddings': True,
  }
  fixed = TransformerFormat.fixed | {'use_bias': False}


@register(tags=['ernie4_5', 'dense'])
class ErnieSmall(Ernie):
  """From fresh weights."""


class Published(HuggingFace):
  """`--exp=ernie.py:Published` takes an HF_MODEL of this family too."""
