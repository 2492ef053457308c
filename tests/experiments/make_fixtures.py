"""Writes a tiny model of each family, and what transformers makes of it.

Run it from the repository's root: python -m tests.experiments.make_fixtures [FAMILY ...]
"""

import json
import re
import shutil
import sys

import numpy as np

from tests.experiments import harness

_COMMON = {
  'vocab_size': 72,
  'hidden_size': 24,
  'intermediate_size': 44,
  'num_hidden_layers': 2,
  'num_attention_heads': 6,
  'rms_norm_eps': 3e-3,
  'max_position_embeddings': 64,
  'rope_theta': 300.0,
}
_HEADS = _COMMON | {'num_key_value_heads': 2, 'head_dim': 16}
_EXPERTS = {'num_experts': 8, 'num_experts_per_tok': 3, 'moe_intermediate_size': 20}
_YARN = {'rope_type': 'yarn', 'factor': 4.0, 'original_max_position_embeddings': 16}
_BANDED = _YARN | {'rope_type': 'llama3', 'low_freq_factor': 0.5, 'high_freq_factor': 2.0}
_HYBRID = _HEADS | {
  'layer_types': ['linear_attention', 'full_attention'],
  'partial_rotary_factor': 0.5,
  'linear_num_key_heads': 2,
  'linear_num_value_heads': 4,
  'linear_key_head_dim': 10,
  'linear_value_head_dim': 7,
  'linear_conv_kernel_dim': 3,
}
_SHARED = _EXPERTS | {'shared_expert_intermediate_size': 28}
_GATED_STREAMS = {name: x for name, x in (_HYBRID | _SHARED).items() if name != 'intermediate_size'}
_GATED_STREAMS |= {'hc_count': 3, 'hc_lowrank': 7, 'indexer_kv_heads': 1, 'indexer_head_dim': 12}
_GATED_STREAMS |= {'indexer_n_heads': 26, 'indexer_budget': 6, 'indexer_compress_ratio': 3}
_LATENT = _COMMON | {
  'num_key_value_heads': 6,
  'kv_lora_rank': 18,
  'qk_nope_head_dim': 10,
  'qk_rope_head_dim': 8,
  'v_head_dim': 14,
  'first_k_dense_replace': 1,
  'n_routed_experts': 12,
  'num_experts_per_tok': 3,
  'moe_intermediate_size': 20,
  'n_group': 4,
  'topk_group': 2,
  'routed_scaling_factor': 1.7,
  'attention_bias': True,
  'rope_scaling': _YARN | {'mscale': 0.9, 'mscale_all_dim': 0.6},
}
# With few heads, ReLU makes scores tie at 0, and torch breaks ties in no fixed order.
_INDEXER = {'index_n_heads': 26, 'index_head_dim': 12, 'index_topk': 4}
_GROUPED = {'n_routed_experts': 12, 'n_group': 4, 'topk_group': 2, 'routed_scaling_factor': 1.7}
_LOCAL = {'num_local_experts': 8, 'num_experts_per_tok': 3}
_WINDOW = {'use_sliding_window': True, 'sliding_window': 5, 'max_window_layers': 1}

# Settings that no default hides. A family that is not here gets its --mini model.
CONFIGS = {
  'llama': _HEADS
  | {
    'attention_bias': True,
    'mlp_bias': True,
    'tie_word_embeddings': True,
    'rope_scaling': _BANDED,
  },
  'mistral': _HEADS | {'sliding_window': 5, 'rope_scaling': {'rope_type': 'linear', 'factor': 3.0}},
  'mixtral': _HEADS | {'num_local_experts': 4, 'num_experts_per_tok': 3, 'hidden_act': 'gelu'},
  'llama4_text': _HEADS
  | {
    'intermediate_size_mlp': 52,
    'num_local_experts': 4,
    'num_experts_per_tok': 2,
    'interleave_moe_layer_step': 2,
    'no_rope_layer_interval': 2,
    'attention_chunk_size': 7,
    'floor_scale': 5,
    'attn_scale': 0.4,
  },
  'qwen3': _HEADS
  | {
    'use_sliding_window': True,
    'sliding_window': 5,
    'max_window_layers': 1,
    'rope_scaling': _YARN,
  },
  'qwen3_moe': _HEADS | _EXPERTS | {'mlp_only_layers': [1], 'attention_bias': True},
  'qwen3_next': _HYBRID | _SHARED | {'decoder_sparse_step': 2, 'attention_bias': True},
  'qwen3_5_text': _HYBRID,
  'qwen3_5_moe_text': _HYBRID | _SHARED,
  'qwen4_moe_text': _GATED_STREAMS | {'norm_topk_prob': False, 'attention_bias': True},
  'qwen4_exp_text': _GATED_STREAMS
  | {
    'output_gate_type': 'sigmoid',
    'ple_layer_ids': [1],
    'ple_embed_dim': 30,
    'ple_conv_kernel_size': 3,
    'ngram_size': 4,
    'heads_per_ngram': 2,
    'ngram_vocab_size_base': 20,
    'make_ngram_vocab_size_divisible_by': 8,
    'split_ngram_parts': 12,  # With over ten, numeric order differs from that of the names.
    'seed': 5,
    'eos_token_id': 33,  # It occurs within the documents.
  },
  'deepseek_v2': _LATENT
  | {'q_lora_rank': None, 'topk_method': 'group_limited_greedy', 'mlp_bias': True},
  'deepseek_v3': _LATENT | {'q_lora_rank': 22},
  'deepseek_v32': _LATENT | _INDEXER | {'q_lora_rank': 22},
  'deepseek_v4': {name: value for name, value in _COMMON.items() if name != 'intermediate_size'}
  | _INDEXER
  | {
    'num_hidden_layers': 3,
    'compress_ratios': [0, 4, 128],
    'compress_rates': {'compressed_sparse_attention': 3, 'heavily_compressed_attention': 7},
    'compress_rope_theta': 900.0,
    'rope_scaling': _YARN,
    'sliding_window': 5,
    'head_dim': 16,
    'qk_rope_head_dim': 8,
    'q_lora_rank': 22,
    'o_groups': 2,
    'o_lora_rank': 14,
    'num_hash_layers': 1,
    'n_routed_experts': 5,
    'num_experts_per_tok': 2,
    'moe_intermediate_size': 20,
    'routed_scaling_factor': 1.7,
    'swiglu_limit': 1.2,
    'mlp_bias': True,
    'hc_mult': 3,
    'hc_sinkhorn_iters': 4,
    'hc_eps': 2e-3,
  },
  'gemma4_text': {name: value for name, value in _HEADS.items() if name != 'rope_theta'}
  | {
    'hidden_size_per_layer_input': 0,
    'sliding_window': 5,
    'global_head_dim': 32,
    'num_global_key_value_heads': 1,
    'attention_k_eq_v': True,
    'final_logit_softcapping': 2.5,
    'enable_moe_block': True,
    'num_experts': 8,
    'top_k_experts': 3,
    'moe_intermediate_size': 20,
  },
  'granitemoe': _COMMON
  | _LOCAL
  | {'num_key_value_heads': 2, 'attention_bias': True, 'tie_word_embeddings': True}
  | {'embedding_multiplier': 3.0, 'attention_multiplier': 0.8, 'residual_multiplier': 0.6}
  | {'logits_scaling': 1.5},
  'gpt_oss': _HEADS
  | _LOCAL
  | {'sliding_window': 5, 'swiglu_limit': 1.2, 'rope_scaling': _YARN | {'truncate': False}},
  'glm4_moe': _HEADS
  | _GROUPED
  | {'num_experts_per_tok': 3, 'moe_intermediate_size': 20}
  | {'attention_bias': True, 'use_qk_norm': True},
  'glm4_moe_lite': _LATENT | {'q_lora_rank': 22},
  # A shared layer follows a dense layer, a shared one, and a full one that replaces the selection.
  'glm_moe_dsa': _LATENT
  | _INDEXER
  | {'q_lora_rank': 22, 'num_hidden_layers': 5, 'index_topk_pattern': 'FSSFS'},
  'kimi_k2': _LATENT | {'q_lora_rank': 22, 'n_group': 1, 'topk_group': 1, 'attention_bias': False},
  'kimi_linear': {name: _LATENT[name] for name in _LATENT if not name.startswith(('rope', 'n_r'))}
  | {'num_hidden_layers': 3, 'num_experts': 12, 'n_shared_experts': 2, 'pad_token_id': 0}
  | {
    'linear_attn_config': {'kda_layers': [1, 3], 'full_attn_layers': [2]}
    | {'num_heads': 4, 'head_dim': 10, 'short_conv_kernel_size': 3},
  },
  'nemotron_h': {name: _HEADS[name] for name in _HEADS if not name.startswith(('rms', 'rope'))}
  | _GROUPED
  | {
    'num_hidden_layers': 4,
    'hybrid_override_pattern': 'M*E-',
    'layer_norm_epsilon': 3e-3,
    'mlp_bias': True,
    'num_experts_per_tok': 3,
    'moe_intermediate_size': 20,
    'moe_shared_expert_intermediate_size': 28,
    'moe_latent_size': 12,
    'mamba_num_heads': 6,
    'mamba_head_dim': 7,
    'n_groups': 2,
    'ssm_state_size': 10,
    'conv_kernel': 3,
    'chunk_size': 16,
    'use_bias': True,
    'time_step_limit': [0.3, 1.2],
  },
  'qwen2': _HEADS | _WINDOW,
  'qwen2_moe': _HEADS | _SHARED | _WINDOW | {'decoder_sparse_step': 2},
  'olmoe': _COMMON
  | {'num_key_value_heads': 2, 'num_experts': 8, 'num_experts_per_tok': 3, 'clip_qkv': 1.1},
  'minimax_m2': _HEADS | _LOCAL | {'partial_rotary_factor': 0.5},
}


def config_of(family):
  """As transformers takes it."""
  kind = harness.FORMATS[family]
  fields = CONFIGS.get(family) or kind.fixed | kind.write(
    harness.job_of(kind.family, mini=True).experiment
  )
  return {'model_type': kind.known_as or family, **fields}


def multimodal_model(family, oracle):
  """A random model with this text model, and a tiny vision tower."""
  vision = {'hidden_size': 16, 'intermediate_size': 64, 'num_hidden_layers': 1, 'depth': 1}
  vision |= {'num_attention_heads': 2, 'num_key_value_heads': 2, 'num_heads': 2}
  vision |= {'out_hidden_size': 24, 'vision_output_dim': 8, 'position_embedding_size': 8}
  vision |= {'projector_input_dim': 8, 'projector_output_dim': 8}
  config = {
    'model_type': family.removesuffix('_text'),
    'text_config': CONFIGS[family],
    'vision_config': vision,
  }
  return oracle.random_model(config, auto_class=oracle.transformers.AutoModelForImageTextToText)


def name_the_family(folder, family):
  config = harness.read_config(folder) | {'model_type': family}
  (folder / 'config.json').write_text(json.dumps(config, indent=2, sort_keys=True) + '\n')


def name_the_dense_mlp(folder):
  """As Kimi Linear is published. transformers saves that MLP under the experts' module name."""
  import safetensors.torch

  tensors = safetensors.torch.load_file(file := folder / 'model.safetensors')
  dense = re.compile(r'block_sparse_moe(?=\.\w+_proj\.)')
  renamed = {dense.sub('mlp', name): tensor.clone() for name, tensor in tensors.items()}
  safetensors.torch.save_file(renamed, file, {'format': 'pt'})


def main(families):
  from tests.experiments import oracle

  for family in families or harness.FAMILIES:
    folder = harness.FIXTURES / family
    shutil.rmtree(folder, ignore_errors=True)
    model = oracle.random_model(config_of(family))
    expected = oracle.logprobs(model, harness.INPUT_IDS, harness.SEGMENT_IDS)
    model.bfloat16().save_pretrained(folder)
    name_the_family(folder, family)
    if family == 'kimi_linear':
      name_the_dense_mlp(folder)
    (folder / 'generation_config.json').unlink()
    np.save(folder / 'logprobs.npy', expected)


if __name__ == '__main__':
  main(sys.argv[1:])
