"""A model that learns something on a laptop in minutes."""

from paxml_moe.experiment_registry import register
from paxml_moe.experiments.families.llama4 import Llama4


@register(tags=['llama4', 'moe', 'laptop'])
class Quickstart(Llama4):
  """A small Llama4-shaped MoE that reads the bytes of Python's own library."""

  NUM_LAYERS = 4
  MODEL_DIMS = 128
  HIDDEN_DIMS = 256
  NUM_HEADS = 4
  NUM_KV_HEADS = 2
  DIMS_PER_HEAD = 32
  VOCAB_SIZE = 264  # The byte tokenizer's 259 ids, rounded up for tensor parallelism.
  ROPE_THETA = 1000.0
  ATTENTION_CHUNK_SIZE = 64
  QK_NORM = True
  NUM_EXPERTS = 8
  EXPERT_DIMS = 128
  FFN_PATTERN = ['dense', 'moe']
  BALANCE_LOSS_WEIGHT = 0.01

  TRAIN_DATA = 'python-stdlib'
  MAX_SEQ_LEN = 128
  NUM_TRAIN_STEPS = 700
  LEARNING_RATE = 4e-3
  SAVE_INTERVAL_STEPS = 100
  EVAL_INTERVAL_STEPS = 350
  SAMPLE_PROMPT = 'def '
  MAX_DECODE_STEPS = 120
  TEMPERATURE = 0.7

  @property
  def CHECKPOINT_POLICY(self) -> str:  # type: ignore[override]
    """No remat, since the model is small. On a GPU, auto comes to the same choice."""
    return 'auto' if self.platform() == 'gpu' else 'save_everything'

  @property
  def FPROP_DTYPE(self) -> str:  # type: ignore[override]
    """A GPU's tuned kernels take bfloat16. A CPU is faster in float32."""
    return 'bfloat16' if self.platform() == 'gpu' else 'float32'

  @property
  def PERCORE_BATCH_SIZE(self) -> float:  # type: ignore[override]
    """A batch of 16 sequences, or one for each device if there are more than 16 devices."""
    return max(16 // self.num_devices(), 1)
