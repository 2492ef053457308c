import logging

import fiddle as fdl
import jax
import numpy as np
import pytest
from flax import linen as nn

from benchmarks import mup as checks
from paxml_moe.errors import UserError
from paxml_moe.hf.export_config import ExportConfig
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.training import optimizers
from paxml_moe.weights import Constant, WeightSpec
from tests import tiny
from tests.experiments import harness

WIDE = {'MODEL_DIMS': 64, 'NUM_HEADS': 16, 'NUM_KV_HEADS': 8, 'EXPERT_DIMS': 32}  # Tiny, times 4.


def weights_of(experiment=tiny.Tiny, mini=False, **knobs):
  """Each weight's spec, by the last two parts of its path."""
  specs = Blueprint.of(harness.job_of(experiment, mini, **knobs).task.model, 32).weights
  return {'.'.join(path.split('.')[-2:]): spec for path, spec in specs.items()}


@pytest.mark.slow
@pytest.mark.parametrize('base', [16, {'MODEL_DIMS': 16}])
def test_at_the_base_width_nothing_changes(base):
  plain, scaled = (tiny.program_of(TIE_EMBEDDINGS=True, MUP_BASE_DIMS=at) for at in (None, base))
  assert scaled.lower().as_text() == plain.lower().as_text()
  for path, spec in plain.blueprint.weights.items():
    ours = scaled.blueprint.weights[path].init
    assert all(getattr(spec.init, name) == value for name, value in vars(ours).items()), path


@pytest.mark.slow
@pytest.mark.parametrize('knobs', [{}, {'TIE_EMBEDDINGS': True, 'INIT_STD': 0.1}])
def test_updates_keep_their_size_at_eight_times_the_width_and_without_mup_they_grow(knobs):
  narrow = checks.coordinates(MODEL_DIMS=32, **knobs)
  wide, plain = (checks.coordinates(MODEL_DIMS=256, MUP_BASE_DIMS=at, **knobs) for at in (32, None))
  for name, (size, update) in narrow.items():
    assert 1 / 1.5 < wide[name][1] / update < 1.5, name
    # Logits start smaller, as 1 / sqrt(width).
    assert (8**-0.5 if 'logits' in name else 1) / 1.5 < wide[name][0] / size < 1.5, name
    assert plain[name][1] / update > 2, name


@pytest.mark.parametrize('std', [None, 0.1])
def test_initial_weights_follow_the_table(std):
  base = weights_of(INIT_STD=std)
  wide = weights_of(INIT_STD=std, MUP_BASE_DIMS=16, **WIDE)
  ratios = {'embedding.table': 1, 'head.table': 1 / 4, 'router.kernel': 1 / 4}
  for name, spec in base.items():
    if not name.endswith('gain'):
      assert wide[name].init.std / spec.init.std == pytest.approx(ratios.get(name, 1 / 2)), name


@pytest.mark.slow
@pytest.mark.parametrize('optimizer', ['adamw', 'adafactor'])
def test_a_step_is_smaller_for_matrices_and_readouts_and_weight_decay_is_not(optimizer):
  knobs = {**WIDE, 'OPTIMIZER': optimizer, 'LEARNING_RATE': 0.1, 'LR_SCHEDULE': 'constant'}
  plain, scaled = (tiny.program_of(MUP_BASE_DIMS=at, **knobs) for at in (None, 16))
  old = jax.device_get(plain.initial_weights())
  theirs, ours = (tiny.one_step(program, weights=old)[2] for program in (plain, scaled))
  for path, weight in old.items():
    decayed = weight * (1 if path.endswith('gain') else 1 - 0.1 * 0.1)
    factor = 1 if path.endswith(('gain', 'embedding.table')) else 1 / 4
    np.testing.assert_allclose(ours[path] - decayed, (theirs[path] - decayed) * factor, atol=1e-6)


@pytest.mark.parametrize(('base', 'wide'), [((16, 32), (64, 128)), ((32, 16), (32, 128))])
def test_muons_update_keeps_its_gain_from_inputs_to_outputs(base, wide):
  def gain(shape, ratios):
    spec = WeightSpec(shape, (), Constant(0), matrix=((0,), (1,)), width_ratios=ratios)
    rule = optimizers.Muon().transformation({'w': spec})
    gradient = {'w': np.eye(*shape, dtype=np.float32) * (np.arange(shape[1]) < 4)}
    update = jax.jit(lambda x: rule.update(x, rule.init(x), x)[0]['w'])(gradient)
    return np.linalg.norm(update, 2) * (shape[0] / shape[1]) ** 0.5

  assert gain(wide, tuple(np.divide(wide, base))) == pytest.approx(gain(base, None), rel=1e-3)


def test_a_named_base_leaves_fixed_widths_alone_and_scales_heads_that_grow():
  knobs = {'MODEL_DIMS': 64, 'MUP_BASE_DIMS': {'MODEL_DIMS': 16}}  # Heads grow from 4 to 16 wide.
  rule = optimizers.AdamW().mup_factor
  factors = {name: rule(spec) for name, spec in weights_of(**knobs).items()}
  assert (factors['experts.up'], factors['experts.down'], factors['output.kernel']) == (
    0.25,
    1,
    0.25,
  )
  job = harness.job_of(tiny.Tiny, **knobs)
  assert [text for path, text in job.settings().items() if path.endswith('core_tpl.scale')] == [
    '0.125',
    'None',
  ]
  with pytest.raises(UserError, match='cannot be exported'):
    ExportConfig(job)


def test_widths_that_did_not_grow_are_reported(caplog, monkeypatch):
  monkeypatch.setattr(logging.getLogger('paxml_moe'), 'propagate', True)
  harness.job_of(tiny.Tiny, MUP_BASE_DIMS=16, **WIDE)
  assert not caplog.text
  harness.job_of(tiny.Tiny, MUP_BASE_DIMS=16, MODEL_DIMS=64, NUM_HEADS=16)
  assert 'without EXPERT_DIMS.' in caplog.text


class WithFlax(tiny.Tiny):
  def ffn(self, layer):
    return fdl.Config(nn.Dense, self.MODEL_DIMS)


class WithOwnStd(tiny.Tiny):
  INIT_STD = property(lambda self: self.MODEL_DIMS**-0.5)


@pytest.mark.parametrize(
  ('experiment', 'knobs', 'message'),
  [
    (tiny.Tiny, {'OPTIMIZER': 'sgd'}, 'no rule for Sgd'),
    (tiny.Tiny, {'LORA_RANK': 2}, 'LoRA'),
    (tiny.Tiny, {'MUP_BASE_DIMS': {'MODEL_DIM': 8}}, 'Did you mean MODEL_DIMS'),
    (tiny.Tiny, {'MUP_BASE_DIMS': {'HIDDEN_DIMS': 8}}, 'no effect on the model'),
    (tiny.Tiny, {'MUP_BASE_DIMS': {'SHARED_EXPERTS': 1}}, 'only widths'),
    (WithFlax, {}, 'cannot tell which dimensions'),
    (WithOwnStd, {}, 'may not follow a width'),
  ],
)
def test_what_mup_cannot_scale_is_refused(experiment, knobs, message):
  with pytest.raises(UserError, match=message):
    tiny.program_of(experiment, **{'MUP_BASE_DIMS': 8, **knobs})


@pytest.mark.slow
@pytest.mark.parametrize('family', harness.FAMILIES)
def test_every_family_has_a_rule_for_every_weight(family):
  job = harness.job_of(harness.EXPERIMENTS[family], True, MUP_BASE_DIMS=16, MTP_DEPTH=1)
  weights = Blueprint.of(job.task.model, 32).weights
  for path, spec in weights.items():
    if path.endswith(('kernel', 'head.table', 'experts.gate', 'experts.up', 'experts.down')):
      assert spec.width_ratios[0] == 4, path
    elif not ('final_norm' in path and 'head.table' not in weights):
      assert spec.width_ratios is None, path


@pytest.mark.slow
@pytest.mark.parametrize(
  ('family', 'tied'), [('mixtral', False), ('mixtral', True), ('qwen3_5_text', True)]
)
def test_transformers_agrees_with_an_export(family, tied, oracle, tmp_path):
  knobs = {'TIE_EMBEDDINGS': tied, 'ICI_MESH_SHAPE': {}}
  run = harness.Run(harness.EXPERIMENTS[family], True, MUP_BASE_DIMS=16, **knobs)
  run.export(tmp_path / 'out')
  model = oracle.load(tmp_path / 'out')
  theirs = oracle.logprobs(model, harness.INPUT_IDS, harness.SEGMENT_IDS)
  np.testing.assert_allclose(run.logprobs(), theirs, atol=1e-5)


def test_a_familys_factors_keep_their_base_values_and_so_its_export_is_refused():
  job = harness.job_of('Gemma4Moe26B', True, MUP_BASE_DIMS=16)
  assert job.config.task.model.embedding_tpl.scale == 4
  with pytest.raises(UserError, match='cannot express MUP_BASE_DIMS=16'):
    ExportConfig(job)


@pytest.mark.slow
def test_a_saved_config_keeps_mup_and_the_rate_multipliers(launch):
  knobs = ['MUP_BASE_DIMS={MODEL_DIMS: 8}', "LR_MULTIPLIERS={'layers.0.*': 2}", 'EVAL_DATA=None']
  first = launch('--job_log_dir=first', '--cpu_devices=1', *(f'--fdl.{knob}' for knob in knobs))
  again = launch('--job_log_dir=again', '--cpu_devices=1', exp='first/experiment.json')
  assert first[:2] == again[:2] and first[0] == 0, first[2] + again[2]
