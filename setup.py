"""Packages layers/, tasks/ and experiments/ inside paxml_moe, where their names cannot clash."""

import pathlib

import setuptools

_INNER = ('layers', 'tasks', 'experiments')
# Each extra repeats the range. Without it, pip may try every JAX release that there has been.
# With jax 0.12.2, flax 0.12.12 cannot import `nnx`, which the GPU kernels' library needs.
_JAX_RANGE = '>=0.10.2,<0.12.2'
# The GPU's tuned kernels. We use its private names. 0.0.17 suits jax 0.11, and 0.0.18 jax 0.12.
_TOKAMAX = 'tokamax>=0.0.17,<0.0.19; python_version >= "3.12"'
# Earlier ones can corrupt results on a B200.
_CUBLAS = 'nvidia-cublas>=13.2; sys_platform == "linux"'
_WANDB = 'wandb>=0.27'  # For finish_timeout.


def _packages(folder: str, name: str) -> list[str]:
  return [name, *(f'{name}.{package}' for package in setuptools.find_packages(folder))]


setuptools.setup(
  name='paxml-moe',
  version='0.2.0',
  description='Trains mixture-of-experts language models in JAX, in the manner of Pax and Praxis.',
  long_description=pathlib.Path('README.md').read_text(encoding='utf-8'),
  long_description_content_type='text/markdown',
  python_requires='>=3.11',
  packages=_packages('paxml_moe', 'paxml_moe')
  + [package for folder in _INNER for package in _packages(folder, f'paxml_moe.{folder}')],
  package_dir={f'paxml_moe.{folder}': folder for folder in _INNER},
  package_data={'paxml_moe.experiments': ['goldens/*.txt'], 'paxml_moe.report': ['page.html']},
  entry_points={'console_scripts': ['paxml-moe = paxml_moe.launcher.main:run_and_exit']},
  install_requires=[
    f'jax{_JAX_RANGE}',
    'flax>=0.12.8',
    'fiddle>=0.3.1',
    'optax>=0.2.9',
    'orbax-checkpoint>=0.12.13',
    'clu>=0.0.12',
    'seqio>=0.0.20',
    'tensorflow',
    'tensorboard',
    'datasets',
    'etils[epath]',
    'filelock>=3.6',  # The oldest that was tried.
    'fsspec',
    'gcsfs>=2026.4',  # Earlier ones ask the metadata server in spite of NO_GCE_CHECK.
    'google-crc32c',
    'huggingface-hub>=2.8',  # Earlier ones do not turn to their cache when a connection is cut.
    'jinja2',
    'ml-dtypes',
    'numpy<2.6',  # With 2.6, TensorFlow 2.22 cannot be imported.
    'orjson',
    'protobuf',
    'pyarrow',
    'sentencepiece',
    'tenacity',
    'tensorstore',
    'tokenizers<1',  # From 1.0 on, a Tokenizer no longer encodes or decodes.
    'transformers>=5.27',  # Only to parse replies and describe tools, which need no PyTorch.
  ],
  extras_require={
    # Each runs NVIDIA GPUs, and compiles for them on any Linux. CUDA 12 suits older drivers too.
    'cuda': [f'jax[cuda12]{_JAX_RANGE}', _TOKAMAX],
    'cuda13': [f'jax[cuda13]{_JAX_RANGE}', _TOKAMAX, _CUBLAS],
    # libtpu runs TPUs, and compiles for them on any Linux on x86-64.
    'tpu': [f'jax[tpu]{_JAX_RANGE}'],
    'wandb': [_WANDB],
    'eval': ['lm-eval>=0.4.13'],
    'dev': [
      'gcp-storage-emulator',
      'matplotlib',
      'mypy',
      'pytest',
      'pytest-xdist',
      'ruff',
      'safetensors',
      'scipy',
      _WANDB,
    ],
    'oracle': ['torch'],
  },
)
