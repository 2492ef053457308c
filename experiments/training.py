"""The knobs for training, data, sharding and sampling, which apply to any model."""

import math
from typing import Annotated, Any, Literal, TypeAlias

import fiddle as fdl
from fiddle import selectors

from paxml_moe.base_experiment import BaseExperiment
from paxml_moe.base_task import Decode, Train, XlaFlags
from paxml_moe.config import knobs
from paxml_moe.config.values import Amount, Count, Size
from paxml_moe.data.inputs import PackedInput
from paxml_moe.data.long_examples import Choice
from paxml_moe.data.tokenizers.base import AddBos
from paxml_moe.errors import UserError, check_range
from paxml_moe.experiment_registry import full_name
from paxml_moe.hardware import topologies
from paxml_moe.jobs.chat_templates import LearntTemplate
from paxml_moe.jobs.warm_start import AveragedWeights, CheckpointWeights
from paxml_moe.layers.stack import Stack
from paxml_moe.metric_writers import WeightsAndBiases
from paxml_moe.model.growing import GrownVocabulary
from paxml_moe.sharding.axes import PIPELINE
from paxml_moe.sharding.mesh import MeshLayout, MeshShape, count_slices, named_sizes
from paxml_moe.tasks.language_model import LanguageModelTask
from paxml_moe.training import optimizers, schedules
from paxml_moe.training.learner import Learner
from paxml_moe.training.spikes import SpikeGuard

_MINI_ROWS = 32
_OPTIMIZER = 'optimizer'
_Seed: TypeAlias = Annotated[int, 0, 2**32 - 1]
_Tokens: TypeAlias = Annotated[int, 1, 2**63 - 1]
_Objective: TypeAlias = Literal['next_token', 'dpo', 'distillation', 'grpo', 'gspo']
_OBJECTIVES = {
  'dpo': 'preferences.PreferenceTraining',
  'distillation': 'distillation.Distillation',
  **dict.fromkeys(('grpo', 'gspo'), 'group_policy.GroupPolicyTraining'),
}


class LanguageModelExperiment(BaseExperiment):
  """Trains the language model that a subclass's `model()` gives."""

  NUM_TRAIN_STEPS: Count = 10_000  # Optimizer steps. Fine-tuning defaults to 3 epochs instead.
  NUM_EPOCHS: Amount | None = None  # Passes over the data, in place of NUM_TRAIN_STEPS.
  NUM_TOKENS: _Tokens | None = None  # Tokens to train on, in place of NUM_TRAIN_STEPS.
  SEED: _Seed = 0  # Seeds the initial weights, the data order, dropout and sampling.
  SAVE_INTERVAL_STEPS: Size = 1000  # Steps between checkpoints. The last step is saved too.
  SAVE_INTERVAL_SECONDS: Amount | None = None  # Also saves this long after the last checkpoint.
  SAVE_MAX_TO_KEEP: Size | None = 3  # How many of the newest checkpoints stay. None keeps all.
  SAVE_KEEP_INTERVAL_STEPS: Size | None = None  # Checkpoints at multiples of this are never pruned.
  EVAL_INTERVAL_STEPS: Size = 1000  # Steps between evaluations. The last step is evaluated too.
  EVAL_SPLIT: Amount | None = None  # The share of TRAIN_DATA to hold out, in place of EVAL_DATA.
  KEEP_BEST: Count = 1  # How many of the checkpoints with the best evaluations stay.
  EARLY_STOPPING: Size | None = None  # Ends the run after this many evaluations with no gain.
  HANG_SECONDS: Amount | None = 600.0  # The minimum timeout for a hung step. None disables it.
  WANDB_PROJECT: str | None = None  # Sends the metrics to this Weights & Biases project.
  # A job folder or checkpoint whose weights alone start a new run. A list of them is averaged.
  INIT_FROM: str | list[str] | None = None
  INIT_ALLOW_MISSING: list[str] | str = []  # Globs of weights that start at random if not found.
  INIT_ALLOW_UNUSED: list[str] | str = []  # Globs of pretrained weights that the model may lack.
  ADDED_TOKENS: Count = 0  # How many of the last token ids are new since the initial weights.

  OBJECTIVE: _Objective = 'next_token'  # The training objective. Some add knobs of their own.
  LORA_RANK: Count = 0  # Above 0, only LoRA adapters of this rank train. Adds the LORA knobs.
  LORA_FROM: str | None = None  # A PEFT folder, hub name or job folder to take adapters from.
  UPCYCLE_EXPERTS: Count = 0  # Upcycles each dense MLP into this many experts. Adds MoE knobs.

  OPTIMIZER: Literal['adamw', 'sgd', 'adafactor', 'muon'] = 'adamw'  # The optimizer's update rule.
  LEARNING_RATE: Amount = 3e-4  # The peak learning rate of the schedule.
  # How the rate falls after the warm-up. wsd is warmup-stable-decay.
  LR_SCHEDULE: Literal['cosine', 'linear', 'wsd', 'constant'] = 'cosine'
  MIN_LR: Amount | None = None  # The rate at the last step of a decay. None is a tenth of the peak.
  DECAY_STEPS: Size | None = None  # The length of wsd's decay. None is a fifth after the warm-up.
  LR_MULTIPLIERS: dict[str, float] = {}  # Factors on the rate, by globs over weights' names.
  WEIGHT_DECAY: Amount = 0.1  # Decoupled weight decay. It applies to matrices, and not to biases.
  CLIP_NORM: Amount | None = 1.0  # The largest global norm of the gradient. None does not clip.
  MOMENT_DTYPE: Literal['float32', 'bfloat16'] = 'float32'  # The dtype of optimizer moments.
  SECOND_MOMENT_DTYPE: Literal['float32', 'bfloat16'] | None = None  # None is MOMENT_DTYPE.
  FROZEN_WEIGHTS: list[str] | str = []  # Globs over the names of weights that do not change.
  # Skips updates whose loss or gradient norm spikes by this many standard deviations. True is 6.
  SKIP_SPIKES: bool | Amount = False
  Z_LOSS_WEIGHT: Amount = 0.0  # The weight of the z-loss, the logits' squared log-sum-exp.
  QK_CLIP: Amount | None = None  # Shrinks attention heads whose largest logit is above this.

  PERCORE_BATCH_SIZE: Amount = 1  # Sequences per device. Unused if GLOBAL_BATCH_SIZE is set.
  GLOBAL_BATCH_SIZE: Size | None = None  # Packed sequences in each optimizer step.
  MAX_SEQ_LEN: Size = 4096  # The number of tokens in each packed sequence.
  GRADIENT_ACCUMULATION_STEPS: Size = 1  # Into how many microbatches the batch is split.

  SHARD_MODE: Literal['explicit', 'auto'] = 'explicit'  # JAX's explicit or automatic sharding.
  ICI_MESH_SHAPE: MeshShape = {'fsdp': -1}  # Axes: data, pipeline, fsdp, expert, context, tensor.
  DCN_MESH_SHAPE: MeshShape | None = None  # Mesh axis sizes across slices, as in ICI_MESH_SHAPE.
  PIPELINE_REPEATS: Size = 1  # Virtual stages per pipeline stage. More shrink the bubble.
  ZERO1: bool = False  # Shards the optimizer's state over the data axis too (ZeRO-1).
  OFFLOAD: list[str] | str = []  # What to keep on the host: optimizer, layer_inputs, activations.
  TOPOLOGY: str | None = None  # What to run on or compile for, such as v5p-256 or h100-64.
  XLA_FLAGS: XlaFlags = {}  # Compiler flags over the chip's defaults. A None removes a default.
  PLAIN_KERNELS: list[str] | str = []  # Ops that use the XLA fallback, such as experts, or all.

  TRAIN_DATA: Any = 'synthetic'  # Paths, globs, seqio:<task>, hf:<dataset> or python-stdlib.
  TOKENIZER: str | None = 'bytes'  # bytes, a .model or tokenizer.json file, or a Hugging Face name.
  TEXT_FIELD: str | None = None  # The one record field to read. None infers it from the record.
  # What one document of a text file is. None is a long passage of consecutive lines.
  TEXT_UNIT: Literal['line', 'file'] | int | None = None
  TEXT_ENCODING: str | None = None  # The encoding of text files, such as cp1252. None is Unicode.
  RENAME_FIELDS: dict[str, str | None] = {}  # Renames fields of records. A None drops the field.
  LONG_EXAMPLES: Choice | None = None  # How to handle a chat over MAX_SEQ_LEN. None refuses it.
  ADD_BOS: AddBos = None  # Whether each text starts with BOS. None follows tokenizer.json.
  PARSE_SPECIAL_TOKENS: bool = False  # Encodes special tokens spelt in text as those tokens.
  CHAT_TEMPLATE: str | None = None  # A Jinja file or a chat model. None is the model's own.
  CHAT_DATE: str | None = None  # The YYYY-MM-DD for chat templates. None is the run's first day.
  # Whether a rollout's flattened `routed_experts` field covers all layers or only the MoE layers.
  ROUTE_LAYERS: Literal['all', 'moe'] | None = None
  MAX_RECORD_BYTES: Annotated[int, 1, 2**40] = 64 << 20  # A larger data record is refused.
  SKIP_BROKEN_RECORDS: bool = False  # Counts unreadable records and goes on, instead of stopping.

  MAX_DECODE_STEPS: Size = 64  # The most new tokens that are sampled for a prompt.
  TEMPERATURE: Amount = 1.0  # The sampling temperature. 0 is greedy.
  TOP_K: Size | None = None  # Samples among this many likeliest tokens.
  TOP_P: Amount | None = None  # Nucleus sampling: keeps the likeliest tokens up to this mass.
  STOP_TOKENS: list[int] | None = None  # Ids that end a sample. None is the end of a text or turn.
  SAMPLE_PROMPT: str | None = None  # Training ends by printing a continuation of this text.
  DECODE_CACHE: bool = True  # False decodes with no KV cache, for layers that lack one.
  CAUSAL: bool = True  # False allows layers that see later tokens or other documents.

  @property
  def WARMUP_STEPS(self) -> Count:
    """Steps over which the learning rate rises to its peak."""
    return min(self.NUM_TRAIN_STEPS // 20, 2000)

  @property
  def FROZEN_DTYPE(self) -> Literal['bfloat16', 'float32', 'int8', 'nf4', 'published']:
    """How a LoRA base, a teacher or a reference model is held. By default FPROP_DTYPE."""
    return getattr(self, 'FPROP_DTYPE', 'float32')

  @property
  def EVAL_DATA(self) -> Any:
    """Held-out data, named as TRAIN_DATA is. None skips evaluation. Built-in data has its own."""
    has_own = self.TRAIN_DATA in ('python-stdlib', 'synthetic') and self.EVAL_SPLIT is None
    return self.TRAIN_DATA if has_own else None

  def model(self) -> fdl.Config[Any]:
    raise NotImplementedError

  def mixins(self) -> list[str]:
    wanted = [
      _OBJECTIVES.get(self.OBJECTIVE),
      (self.LORA_RANK or self.LORA_FROM) and 'lora.LoraTraining',
      self.UPCYCLE_EXPERTS and 'upcycling.Upcycled',
    ]
    return [*super().mixins(), *(f'{__package__}.post_training.{m}' for m in wanted if m)]

  def implied(self) -> dict[str, Any]:
    steps = {} if self.NUM_TOKENS is None else {'NUM_TRAIN_STEPS': property(_steps_for_tokens)}
    return super().implied() | steps

  def task(self) -> fdl.Config[Any]:
    for name in set(self.mixins()) - set(map(full_name, type(self).__mro__)):
      raise UserError(f'These knobs call for {name}, which only the launcher or a Job can add.')
    self._check_one_length()
    train = fdl.Config(
      Train,
      learner=self.learner(),
      num_train_steps=self.NUM_TRAIN_STEPS,
      accumulation_steps=self.GRADIENT_ACCUMULATION_STEPS,
      seed=self.SEED,
      initial_weights=self.derived_weights(self.initial_weights()),
      save_interval_steps=self.SAVE_INTERVAL_STEPS,
      save_max_to_keep=self.SAVE_MAX_TO_KEEP,
      save_keep_interval_steps=self.SAVE_KEEP_INTERVAL_STEPS,
      eval_interval_steps=self.EVAL_INTERVAL_STEPS,
      xla_flags=self.XLA_FLAGS,
      save_interval_seconds=self.SAVE_INTERVAL_SECONDS,
      hang_seconds=self.HANG_SECONDS,
      metric_writers=self.metric_writers(),
      offload_optimizer=_OPTIMIZER in as_list(self.OFFLOAD),
      keep_best=self.KEEP_BEST,
      early_stopping=self.EARLY_STOPPING,
    )
    mesh = fdl.Config(
      MeshLayout,
      ici_shape=self.ICI_MESH_SHAPE,
      dcn_shape=self.DCN_MESH_SHAPE,
      mode=self.SHARD_MODE,
      zero1=self.ZERO1,
      topology=self.TOPOLOGY,
      pipeline_repeats=self.PIPELINE_REPEATS,
    )
    decode = fdl.Config(
      Decode,
      max_steps=self.MAX_DECODE_STEPS,
      temperature=self.TEMPERATURE,
      top_k=self.TOP_K,
      top_p=self.TOP_P,
      stop_tokens=self.STOP_TOKENS,
      seed=self.SEED,
      sample_prompt=self.SAMPLE_PROMPT,
      use_cache=self.DECODE_CACHE,
    )
    return fdl.Config(
      LanguageModelTask,
      model=self._offloading(self.model()),
      train=train,
      mesh=mesh,
      decode=decode,
      plain_kernels=as_list(self.PLAIN_KERNELS),
      z_loss_weight=self.Z_LOSS_WEIGHT,
      causal=self.CAUSAL,
    )

  def _check_one_length(self) -> None:
    for knob in ('NUM_TRAIN_STEPS', 'NUM_EPOCHS') if self.NUM_TOKENS else ():
      is_set = object.__getattribute__(self, knob) is not None
      if is_set and (knob == 'NUM_EPOCHS' or not knobs.overrules(type(self), 'NUM_TOKENS', knob)):
        unset = 'NUM_EPOCHS' if knob == 'NUM_EPOCHS' else 'NUM_TOKENS'
        raise UserError(
          f"NUM_TOKENS and {knob} both set the run's length. Leave one out, or set {unset}=None."
        )

  def _offloading(self, model: fdl.Config[Any]) -> fdl.Config[Any]:
    if names := tuple(name for name in as_list(self.OFFLOAD) if name != _OPTIMIZER):
      if not (stacks := list(selectors.select(model, Stack, check_nonempty=False))):
        raise UserError(f'OFFLOAD cannot move {names[0]}, since this model has no Stack.')
      for stack in stacks:
        stack.offload = names
    return model

  def metric_writers(self) -> list[Any]:
    """Callables, or configs of them, that take a `metric_writers.Run` and give a writer."""
    project = self.WANDB_PROJECT
    return [] if project is None else [fdl.Config(WeightsAndBiases, project=project)]

  def datasets(self) -> list[fdl.Config[Any]]:
    rows = self.batch_size()
    inputs = [self.input(self.TRAIN_DATA, rows, is_training=True)]
    if self.EVAL_DATA is not None or self.EVAL_SPLIT is not None:
      # Evaluate one microbatch at a time, which is known to fit. A pipeline splits batches itself.
      if MeshLayout(self.ICI_MESH_SHAPE, self.DCN_MESH_SHAPE).axis_sizes[PIPELINE] == 1:
        rows = max(rows // max(self.GRADIENT_ACCUMULATION_STEPS, 1), 1)
      data = self.TRAIN_DATA if self.EVAL_DATA is None else self.EVAL_DATA
      inputs.append(self.input(data, rows, is_training=False))
    return inputs

  def input(self, data: Any, batch_size: int, is_training: bool) -> fdl.Config[PackedInput]:
    earlier = self.earlier_job()
    return fdl.Config(
      PackedInput,
      data=data,
      tokenizer=self.TOKENIZER,
      batch_size=batch_size,
      seq_len=self.MAX_SEQ_LEN,
      is_training=is_training,
      seed=self.SEED,
      text_field=self.TEXT_FIELD,
      text_unit=self.TEXT_UNIT,
      route_layers=self.ROUTE_LAYERS,
      max_record_bytes=self.MAX_RECORD_BYTES,
      skip_broken_records=self.SKIP_BROKEN_RECORDS,
      num_epochs=self._num_epochs() if is_training else None,
      text_encoding=self.TEXT_ENCODING,
      rename_fields=dict(self.RENAME_FIELDS),
      long_examples=self.LONG_EXAMPLES,
      add_bos=None if self.TOKENIZER in (None, 'bytes') else self.ADD_BOS,
      parse_special_tokens=self.PARSE_SPECIAL_TOKENS,
      chat_date=self.CHAT_DATE,
      chat_template=self.CHAT_TEMPLATE,
      learnt_template=fdl.Config(LearntTemplate, path=earlier) if earlier else None,
      eval_split=self.EVAL_SPLIT if is_training or self.EVAL_DATA is None else None,
    )

  def earlier_job(self) -> str | None:
    """The job whose training this one takes further, and whose chat template it takes over."""
    # This look does not count as a use, so the knob is still reported if it loads nothing.
    return next(reversed(as_list(object.__getattribute__(self, 'INIT_FROM') or [])), None)

  def _num_epochs(self) -> float | None:
    """NUM_EPOCHS, or None if one class sets NUM_TRAIN_STEPS too, and so computes its own length."""
    owners = (vars(parent) for parent in type(self).__mro__ if not knobs.origin_of(parent))
    is_own = any(members.get('NUM_EPOCHS') and 'NUM_TRAIN_STEPS' in members for members in owners)
    return None if is_own else self.NUM_EPOCHS

  def batch_size(self) -> int:
    if self.GLOBAL_BATCH_SIZE is not None:
      return self.GLOBAL_BATCH_SIZE
    rows = self.PERCORE_BATCH_SIZE * self.num_devices()
    if rows < 1 or not math.isclose(rows, round(rows)):
      raise UserError(
        f'PERCORE_BATCH_SIZE={self.PERCORE_BATCH_SIZE} on {self.num_devices()} devices gives '
        f'{rows} sequences, which is not a positive integer.'
      )
    return round(rows)

  def num_devices(self) -> int:
    if self.TOPOLOGY is None:
      return self.available_devices
    return topologies.find(self.TOPOLOGY, count_slices(self.DCN_MESH_SHAPE)).num_devices

  def platform(self) -> str:
    """'cpu', 'gpu' or 'tpu': the platform of the TOPOLOGY, or else of this run's devices."""
    if self.TOPOLOGY is None:
      return self.available_platform
    return topologies.find(self.TOPOLOGY).chip.platform

  def initial_weights(self) -> fdl.Config[Any] | None:
    if self.INIT_FROM is None:
      return None
    if isinstance(self.INIT_FROM, str):
      return self.with_allowances(fdl.Config(CheckpointWeights, path=self.INIT_FROM))
    return self.with_allowances(fdl.Config(AveragedWeights, paths=self.INIT_FROM))

  def derived_weights(self, weights: fdl.Config[Any] | None) -> fdl.Config[Any] | None:
    """Wraps the source from `initial_weights` to grow a smaller model's weights into this one's."""
    if weights is None or not self.ADDED_TOKENS:
      return weights
    return fdl.Config(GrownVocabulary, source=weights, added=self.ADDED_TOKENS)

  def with_allowances(self, weights: fdl.Config[Any]) -> fdl.Config[Any]:
    """Tells a source of initial weights which weights may be missing or unused."""
    missing, unused = as_list(self.INIT_ALLOW_MISSING), as_list(self.INIT_ALLOW_UNUSED)
    seed = self.SEED if missing else 0
    return fdl.copy_with(weights, allow_missing=missing, allow_unused=unused, seed=seed)

  def learner(self) -> fdl.Config[Learner]:
    spikes = self.SKIP_SPIKES
    guard = fdl.Config(SpikeGuard, **({} if spikes is True else {'deviations': spikes}))
    return fdl.Config(
      Learner,
      optimizer=self.optimizer(),
      learning_rate=self.LEARNING_RATE,
      schedule=self.schedule(),
      clip_norm=self.CLIP_NORM,
      frozen=as_list(self.FROZEN_WEIGHTS),
      spike_guard=guard if spikes else None,
      qk_clip=self.QK_CLIP,
      rate_multipliers=dict(self.LR_MULTIPLIERS),
    )

  def optimizer(self) -> fdl.Config[Any]:
    kind = {
      'adamw': optimizers.AdamW,
      'sgd': optimizers.Sgd,
      'adafactor': optimizers.Adafactor,
      'muon': optimizers.Muon,
    }[self.OPTIMIZER]
    config: fdl.Config[Any] = fdl.Config(kind, weight_decay=self.WEIGHT_DECAY)
    if issubclass(kind, optimizers.AdamW):
      config.moment_dtype = self.MOMENT_DTYPE
      config.second_moment_dtype = self.SECOND_MOMENT_DTYPE
    return config

  def schedule(self) -> fdl.Config[Any]:
    kind = {
      'cosine': schedules.Cosine,
      'linear': schedules.Linear,
      'wsd': schedules.WarmupStableDecay,
      'constant': schedules.Schedule,
    }[self.LR_SCHEDULE]
    config: fdl.Config[Any] = fdl.Config(kind, warmup_steps=self.WARMUP_STEPS)
    if self.LR_SCHEDULE != 'constant' and self.MIN_LR is not None:
      check_range('MIN_LR, which is a rate and no share,', self.MIN_LR, at_most=self.LEARNING_RATE)
      config.final_share = self.MIN_LR and self.MIN_LR / self.LEARNING_RATE
    if self.LR_SCHEDULE == 'wsd':
      config.decay_steps = self.DECAY_STEPS
    return config

  def mini(self) -> dict[str, Any]:
    evaluates = self.EVAL_DATA is not None or self.EVAL_SPLIT is not None
    return super().mini() | {
      'NUM_TRAIN_STEPS': 3,
      'NUM_TOKENS': None,
      'NUM_EPOCHS': self.NUM_EPOCHS if self._num_epochs() is None else None,
      'WARMUP_STEPS': 0,
      'MAX_SEQ_LEN': 32,
      'LONG_EXAMPLES': self.LONG_EXAMPLES or 'split',  # No real chat fits --mini's 32 tokens.
      'GLOBAL_BATCH_SIZE': None,
      # --mini keeps its global batch at 32 sequences, for any device count that divides 32.
      'PERCORE_BATCH_SIZE': property(lambda self: max(_MINI_ROWS // self.num_devices(), 1)),
      'GRADIENT_ACCUMULATION_STEPS': min(self.GRADIENT_ACCUMULATION_STEPS, 2),
      'ICI_MESH_SHAPE': _mini_mesh(self.ICI_MESH_SHAPE, fill=True),
      'DCN_MESH_SHAPE': _mini_mesh(self.DCN_MESH_SHAPE, fill=False) or None,
      'PIPELINE_REPEATS': min(self.PIPELINE_REPEATS, 2),
      'TOPOLOGY': None,
      'XLA_FLAGS': {},
      'INIT_FROM': None,
      'WANDB_PROJECT': None,
      'TRAIN_DATA': 'synthetic',
      'EVAL_SPLIT': None,
      'EVAL_DATA': property(
        lambda self: 'synthetic' if evaluates and not self.EVAL_SPLIT else None
      ),
      'TOKENIZER': 'bytes',
      'CHAT_TEMPLATE': None,
      'MAX_DECODE_STEPS': 8,
      'STOP_TOKENS': None,
      'SAMPLE_PROMPT': None,
    }


def _steps_for_tokens(experiment: LanguageModelExperiment) -> int:
  assert experiment.NUM_TOKENS is not None
  return -(-experiment.NUM_TOKENS // (experiment.batch_size() * experiment.MAX_SEQ_LEN))


def as_list(names: list[str] | str) -> list[str]:
  return [names] if isinstance(names, str) else list(names)


def _mini_mesh(shape: MeshShape | None, fill: bool) -> dict[str, int]:
  """Gives size 2 to every mesh axis in use. With `fill`, a batch axis takes all other devices."""
  small = {axis: 2 for axis, size in named_sizes(shape).items() if size != 1}
  if fill:
    small[next((axis for axis in ('fsdp', 'data') if axis in small), 'data')] = -1
  return small
