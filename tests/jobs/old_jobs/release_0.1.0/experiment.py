"""The experiment that wrote job/. Like a user's own file, it must keep working as it is."""

from paxml_moe.experiments.families.deepseek import DeepSeekV3


class Old(DeepSeekV3):
  NUM_LAYERS = 1
  FIRST_DENSE_LAYERS = 0
  MODEL_DIMS = 8
  NUM_HEADS = 2
  VOCAB_SIZE = 264
  TIE_EMBEDDINGS = True
  QUERY_RANK = None
  KV_RANK = 4
  UNROTATED_DIMS = 4
  ROTATED_DIMS = 4
  VALUE_DIMS = 4
  NUM_EXPERTS = 4
  EXPERTS_PER_TOKEN = 2
  EXPERT_DIMS = 8
  EXPERT_GROUPS = 1
  GROUPS_PER_TOKEN = 1
  ROUTER_BIAS_UPDATE_RATE = 0.05
  INIT_STD = 0.3
  MOE_DISPATCH = 'dense'
  FPROP_DTYPE = 'float32'
  CHECKPOINT_POLICY = 'save_everything'

  TRAIN_DATA = 'corpus.txt'
  GLOBAL_BATCH_SIZE = 4
  MAX_SEQ_LEN = 16
  NUM_TRAIN_STEPS = 8
  SAVE_INTERVAL_STEPS = 4
  LEARNING_RATE = 0.03
