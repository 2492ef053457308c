"""Tiny models in each published quantization, and the values that their tensors stand for."""

import functools

import ml_dtypes
import numpy as np

from tests.experiments import harness
from tests.experiments.harness import files_of, imported, write_model

RANDOM = np.random.default_rng(0)
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
INT4 = {
  'quant_method': 'compressed-tensors',
  'format': 'pack-quantized',
  'ignore': ['lm_head'],
  'config_groups': {
    'group_0': {
      'input_activations': None,
      'targets': ['Linear'],
      'weights': {'num_bits': 4, 'type': 'int', 'symmetric': True}
      | {'strategy': 'group', 'group_size': 32, 'actorder': None, 'observer': 'minmax'},
    }
  },
}


def fp8(name, shape, scale_name='weight_scale_inv', scale_dtype=np.float32):
  """Each of these gives the stored tensors, and the values that they stand for."""
  codes = RANDOM.normal(size=shape).astype(ml_dtypes.float8_e4m3fn)
  blocks = -(-shape[0] // 24), -(-shape[1] // 10)  # They divide neither side.
  scales = RANDOM.uniform(0.1, 4, blocks).astype(scale_dtype)
  spread = np.kron(scales.astype(np.float32), np.ones((24, 10), np.float32))
  stored = {name: codes, name.removesuffix('weight') + scale_name: scales}
  return stored, codes.astype(np.float32) * spread[: shape[0], : shape[1]]


def _fp4(shape):
  codes = RANDOM.integers(0, 16, shape, np.uint8)
  exponents = RANDOM.integers(120, 130, (*shape[:-1], shape[-1] // 32), np.uint8)
  values = np.ldexp(FP4[codes], exponents.repeat(32, -1).astype(int) - 127)
  return codes[..., ::2] + 16 * codes[..., 1::2], exponents, values


def deepseek_v4(name, shape):
  if '.experts.' not in name:
    return fp8(name, shape, 'scale', ml_dtypes.float8_e8m0fnu)
  packed, exponents, values = _fp4(shape)
  scales = exponents.view(ml_dtypes.float8_e8m0fnu)
  return {name: packed.view(np.int8), name.replace('.weight', '.scale'): scales}, values


def mxfp4(name, shape):
  packed, exponents, values = _fp4((shape[0], shape[2], shape[1]))
  stored = {f'{name}_blocks': packed.reshape(*exponents.shape, 16), f'{name}_scales': exponents}
  return stored, values.mT.copy()


def int4(name, shape):
  codes = RANDOM.integers(-8, 8, shape)
  packed = sum((codes[:, place::8] + 8) << 4 * place for place in range(8)).astype(np.uint32)
  scales = RANDOM.uniform(0.1, 1, (shape[0], shape[1] // 32)).astype(ml_dtypes.bfloat16)
  parts = {'packed': packed.view(np.int32), 'scale': scales, 'shape': np.array(shape, np.int32)}
  values = codes.astype(np.float32) * scales.astype(np.float32).repeat(32, 1)
  return {f'{name}_{part}': array for part, array in parts.items()}, values


def scaled_fp8(name, shape, per_channel):
  """As compressed-tensors stores it for each channel, or ModelOpt for the whole tensor."""
  codes = RANDOM.normal(size=shape).astype(ml_dtypes.float8_e4m3fn)
  scales = np.array(RANDOM.uniform(0.1, 1, (*shape[:-1], 1) if per_channel else ()), np.float32)
  scales = scales.astype(ml_dtypes.bfloat16) if per_channel else scales
  stored = {name: codes, f'{name}_scale': scales}
  stored[name.replace('.weight', '.input_scale')] = np.ones(1, np.float32)
  return stored, codes.astype(np.float32) * scales.astype(np.float32)


def nvfp4(name, shape, is_modelopt):
  codes = RANDOM.integers(0, 16, shape, np.uint8)
  scales = RANDOM.uniform(1, 448, (shape[0], shape[1] // 16)).astype(ml_dtypes.float8_e4m3fn)
  packed, whole = codes[:, ::2] + 16 * codes[:, 1::2], np.float32(RANDOM.uniform(1e3, 1e4))
  if is_modelopt:
    parts = {'': packed, '_scale': scales, '_scale_2': np.array(1 / whole)}
  else:
    parts = {'_packed': packed, '_scale': scales, '_global_scale': np.array([whole])}
  values = FP4[codes] * (scales.astype(np.float32) * (1 / whole)).repeat(16, 1)
  return {name + part: array for part, array in parts.items()}, values


def compressed(format, ignore=(), **weights):
  group = {'targets': ['Linear'], 'weights': weights, 'input_activations': {'num_bits': 8}}
  config = {'format': format, 'config_groups': {'group_0': group}, 'ignore': ['lm_head', *ignore]}
  return {'quant_method': 'compressed-tensors', **config}


_FP8 = {'quant_method': 'fp8', 'weight_block_size': [24, 10]}
_EXPERTS = ('gate_proj.weight', 'up_proj.weight', 'down_proj.weight')
_NVFP4 = {'num_bits': 4, 'type': 'float', 'strategy': 'tensor_group', 'group_size': 16}
# The family, how to quantize a tensor, the quantization_config, and the tensors to quantize.
KINDS = {
  'fp8': (
    'deepseek_v3',
    fp8,
    _FP8 | {'modules_to_not_convert': ['kv_a_proj_with_mqa']},
    ('_proj.weight',),
  ),
  'fp4': (
    'deepseek_v4',
    deepseek_v4,
    _FP8,
    ('w1.weight', 'w2.weight', 'wq_b.weight', 'wo_a.weight'),
  ),
  'mxfp4': ('gpt_oss', mxfp4, {'quant_method': 'mxfp4'}, ('gate_up_proj', 'down_proj')),
  'int4': (
    'kimi_k2',
    int4,
    INT4 | {'ignore': ['re:.*self_attn', r're:.*mlp\.\w+_proj', 're:.*shared']},
    tuple(f'.{expert}.{name}' for expert in range(16) for name in _EXPERTS),
  ),
  'channels': (
    'granitemoe',
    functools.partial(scaled_fp8, per_channel=True),
    compressed('float-quantized', num_bits=8, type='float', strategy='channel'),
    ('_proj.weight', '_linear.weight'),
  ),
  'blocks': (
    'qwen3_moe',
    functools.partial(fp8, scale_name='weight_scale'),
    compressed('float-quantized', num_bits=8, type='float', block_structure=[24, 10]),
    ('_proj.weight',),
  ),
  'nvfp4': (
    'qwen3_moe',
    functools.partial(nvfp4, is_modelopt=False),
    compressed('nvfp4-pack-quantized', ['re:.*self_attn'], **_NVFP4),
    _EXPERTS,
  ),
  'modelopt_fp8': (
    'qwen3_moe',
    functools.partial(scaled_fp8, per_channel=False),
    {'quant_method': 'modelopt', 'quant_algo': 'FP8', 'kv_cache_scheme': {'num_bits': 8}},
    ('_proj.weight',),
  ),
  'modelopt_nvfp4': (
    'qwen3_moe',
    functools.partial(nvfp4, is_modelopt=True),
    {'quant_method': 'modelopt', 'quant_algo': 'NVFP4', 'ignore': ['model.layers.*.self_attn*']},
    _EXPERTS,
  ),
  # One scale covers Mamba's `in_proj`, which holds five of our matrices.
  'nemotron': (
    'nemotron_h',
    functools.partial(scaled_fp8, per_channel=False),
    {'quant_method': 'modelopt', 'quant_algo': 'FP8', 'ignore': ['backbone.layers.1.*']},
    ('in_proj.weight', 'out_proj.weight', 'latent_proj.weight', *_EXPERTS),
  ),
}


def folders(kind, folder):
  """A quantized model and its plain twin, wide enough for two blocks of 32."""
  family, quantize, quantization, endings = KINDS[kind]
  config = files_of(family)[0] | {'hidden_size': 64}
  config |= {name: 32 for name in ('intermediate_size', 'moe_intermediate_size') if name in config}
  fresh = imported(write_model(folder / 'config', config) / 'config.json')
  fresh.export(folder / 'fresh')
  plain, stored = harness.read_tensors(folder / 'fresh'), {}
  for name, tensor in plain.items():
    if name.endswith(endings):
      parts, plain[name] = quantize(name, tensor.shape)
      stored |= parts
    else:  # As published, the rest has no more precision than bfloat16.
      stored[name] = plain[name] = tensor.astype(ml_dtypes.bfloat16).astype(tensor.dtype)
  quantized = write_model(folder / 'q', config | {'quantization_config': quantization}, stored)
  return quantized, write_model(folder / 'plain', config, plain)
