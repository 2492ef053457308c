"""The families, and the settings that give them a GPU's XLA fallback on the CPU."""

from paxml_moe import experiment_registry, experiments
from paxml_moe.kernels import backend

experiments.register_all()
ENTRIES = experiment_registry.select('paxml_moe.experiments.families.*')
FAMILIES = {entry.tags[0]: entry.experiment for entry in ENTRIES}  # The first tag names the family.
# These run no code that deepseek_v3 and qwen4_exp do not.
del FAMILIES['glm4_moe_lite'], FAMILIES['qwen4_moe']
GPU_PATH = backend.Backend('gpu', 'cpu')
