import fiddle as fdl
import pytest

from paxml_moe.config import knobs
from paxml_moe.config.job import Job
from paxml_moe.errors import UserError
from paxml_moe.experiments.families.llama4 import Llama4Explicit128E
from paxml_moe.experiments.transformer import DenseTransformer
from paxml_moe.launcher import flags
from paxml_moe.layers.normalization import RmsNorm
from tests.tiny import Tiny

BLOCKS = 'task.model.stack_tpl.stage_tpls[0].block_tpls'


def job_of(*argv, experiment=Tiny, mini=False):
  return Job.create(experiment, flags.parse(['--exp=any', *argv]).overrides, mini, num_devices=8)


def blocks_of(job):
  return job.config.task.model.stack_tpl.stage_tpls[0].block_tpls


def set_clip(config, norm=2.0):
  config.task.train.learner.clip_norm = norm


def test_derived_knobs_follow_an_override():
  assert blocks_of(job_of('--fdl.MODEL_DIMS=32'))[0].mixer_tpl.head_dims == 8


def test_a_path_is_set_after_the_knobs():
  job = job_of('--fdl.task.train.num_train_steps=7', '--fdl.NUM_TRAIN_STEPS=5')
  assert job.task.train.num_train_steps == 7
  assert job.settings()['task.train.num_train_steps'] == '7'


def test_a_path_reaches_a_default_template_and_only_the_one_it_names():
  path = f'--fdl.{BLOCKS}[1].ffn_tpl.router_tpl.choice_tpl.num_groups=2'
  blocks = blocks_of(job_of(path, experiment=Llama4Explicit128E))
  assert [blocks[index].ffn_tpl.router_tpl.choice_tpl.num_groups for index in (1, 3)] == [2, 1]


def test_a_star_reaches_every_item_that_has_the_field():
  path = f'--fdl.{BLOCKS}[*].ffn_tpl.router_tpl.z_loss_weight=0.5'
  blocks = blocks_of(job_of(path, experiment=Llama4Explicit128E))
  assert [block.ffn_tpl.router_tpl.z_loss_weight for block in blocks[1::2]] == [0.5, 0.5]


def test_a_slot_takes_a_class_or_none():
  norm = 'paxml_moe.layers.normalization.RmsNorm(epsilon=0.5)'
  job = job_of(
    f'--fdl.{BLOCKS}[0].ffn_post_norm_tpl={norm}', '--fdl.task.model.final_norm_tpl=None'
  )
  assert blocks_of(job)[0].ffn_post_norm_tpl == fdl.Config(RmsNorm, epsilon=0.5)
  assert job.config.task.model.final_norm_tpl is None


@pytest.mark.parametrize(
  ('argv', 'expected'),
  [
    (['--fdl=set:CLIP_NORM=3'], 3),
    (['--fdl.CLIP_NORM', '4'], 4),
    (['--fdl=set:task.train.learner.clip_norm=5'], 5),
    ([f'--fdl=fiddler:{__file__}:set_clip(norm=6)'], 6),
    ([f'--fiddler={__file__}:set_clip'], 2),
  ],
)
def test_paxs_spellings_work(argv, expected):
  assert job_of(*argv).task.train.learner.clip_norm == expected


@pytest.mark.parametrize('flag', ['--fdl_config=', '--fdl=config:'])
def test_fiddles_config_flag_names_the_experiment(flag):
  parsed = flags.parse([f'{flag}my.module.Big(NUM_LAYERS=3)'])
  assert (parsed.exp, parsed.overrides.knobs) == ('my.module.Big', {'NUM_LAYERS': 3})


@pytest.mark.parametrize(
  ('argv', 'message'),
  [
    (['--fdl.NUM_LAYER=2'], 'no knob NUM_LAYER. Did you mean NUM_LAYERS'),
    (['--fdl.NUM_LAYERS=two'], 'NUM_LAYERS takes int'),
    (['--fdl.NUM_LAYERS=0'], 'NUM_LAYERS must be at least 1'),
    (['--fdl.NUM_HEADS=0'], 'NUM_HEADS must be at least 1'),
    (['--fdl.SHARED_EXPERT_DIMS=8'], 'SHARED_EXPERT_DIMS has no effect'),
    (['--fdl.PERCORE_BATCH_SIZE=2'], 'PERCORE_BATCH_SIZE has no effect'),
    (['--fdl.HIDDEN_DIMS=8'], 'HIDDEN_DIMS has no effect'),
    (['--fdl.OPTIMIZER=sgd', '--fdl.MOMENT_DTYPE=bfloat16'], 'MOMENT_DTYPE has no effect'),
    (['--fdl.task.train.num_steps=2'], 'has no num_steps. Did you mean num_train_steps'),
    (['--fdl.task.train.seed=1.5'], 'task.train.seed takes int'),
    (['--fdl.task.model.head_tpl=3'], 'takes None or a class'),
    ([f'--fdl.{BLOCKS}[4].ffn_tpl=None'], 'has no 4'),
    (['--fiddler=nothing'], 'No fiddler is called nothing'),
  ],
)
def test_a_setting_that_would_do_nothing_is_an_error(argv, message):
  with pytest.raises(UserError, match=message):
    job_of(*argv)


def test_a_dense_model_has_no_dispatch_knob():
  with pytest.raises(UserError, match='no knob MOE_DISPATCH'):
    job_of('--fdl.MOE_DISPATCH=ring', experiment=DenseTransformer)


def test_a_misspelt_knob_in_a_class_is_an_error():
  class Misspelt(Tiny):
    NUM_LAYER = 4

  with pytest.raises(UserError, match='Misspelt sets NUM_LAYER.*Did you mean NUM_LAYERS'):
    job_of(experiment=Misspelt)


@pytest.mark.parametrize('mini', [False, True])
def test_a_knob_that_a_users_class_sets_in_vain_draws_a_warning(mini):
  class Windowed(Llama4Explicit128E):
    SLIDING_WINDOW = 512
    BALANCE_LOSS_WEIGHT = 0.5

    def router(self, layer):
      return fdl.Config(RmsNorm)

  class Sound(Tiny.__base__):
    HIDDEN_DIMS = 24  # Only EXPERT_DIMS reads it, which --mini fixes.

  warnings = job_of(experiment=Windowed, mini=mini).warnings
  assert [text.split()[0] for text in warnings] == ['SLIDING_WINDOW', 'BALANCE_LOSS_WEIGHT']
  assert job_of(experiment=Sound, mini=mini).warnings == []
  assert job_of(experiment=Llama4Explicit128E, mini=mini).warnings == []
  with pytest.raises(UserError, match='HIDDEN_DIMS has no effect'):
    job_of('--fdl.HIDDEN_DIMS=8', experiment=Sound, mini=True)


def test_a_wrong_type_in_a_class_is_an_error():
  class Wrong(Tiny):
    ZERO1 = 'no'

  with pytest.raises(UserError, match='ZERO1 takes bool'):
    job_of(experiment=Wrong)


def test_validate_can_refuse():
  class Picky(Tiny):
    def validate(self):
      raise ValueError('too small')

  with pytest.raises(UserError, match='too small'):
    job_of(experiment=Picky)


def test_each_knob_has_its_meaning_and_origin():
  job = job_of('--fdl.SEED=3', experiment=Llama4Explicit128E, mini=True)
  found = {knob.name: knob for knob in knobs.explain(job.experiment)}
  origins = [found[name].set_by for name in ('SEED', 'MODEL_DIMS', 'ROPE_THETA')]
  assert origins == ['command line', '--mini', 'Llama4']
  assert [name for name, knob in found.items() if not knob.meaning] == []


def test_mini_llama4_keeps_its_four_kinds_of_layer_and_its_mesh_axes():
  job = job_of(experiment=Llama4Explicit128E, mini=True)
  kinds = [
    (
      block.mixer_tpl.core_tpl.chunk_size is not None,
      block.mixer_tpl.rope_tpl is not None,
      fdl.get_callable(block.ffn_tpl).__name__,
    )
    for block in blocks_of(job)
  ]
  dense, moe = 'GatedMlp', 'MixtureOfExperts'
  assert kinds == [(True, True, dense), (True, True, moe), (True, True, dense), (False, False, moe)]
  assert job.experiment.NUM_LAYERS == 4
  assert job.task.mesh.sizes(8) == {'data': 1, 'fsdp': 4, 'expert': 2, 'context': 1, 'tensor': 1}
