"""The experiment and the data of these tests."""

from paxml_moe.experiments.families.qwen3 import Qwen3Moe

RECORDS = [{'text': f'{n} plus {n} is {2 * n}.'} for n in range(60)]


class Small(Qwen3Moe):
  NUM_LAYERS = 2
  MODEL_DIMS = 16
  NUM_HEADS = 2
  NUM_KV_HEADS = 1
  DIMS_PER_HEAD = 8
  VOCAB_SIZE = 264
  NUM_EXPERTS = 4
  EXPERTS_PER_TOKEN = 2
  EXPERT_DIMS = 8
  FPROP_DTYPE = 'float32'
  CHECKPOINT_POLICY = 'save_everything'

  GLOBAL_BATCH_SIZE = 4
  MAX_SEQ_LEN = 32
  NUM_TRAIN_STEPS = 6
  LEARNING_RATE = 0.01
  LR_SCHEDULE = 'constant'
  SAVE_INTERVAL_STEPS = 3
  EVAL_INTERVAL_STEPS = 3
  MAX_DECODE_STEPS = 6
