"""KEEP_EXPERTS: a pruned model is the full one with the dropped experts masked."""

import json
import re

import fiddle as fdl
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from paxml_moe.base_layer import Layer
from paxml_moe.errors import UserError
from paxml_moe.experiments.huggingface.experiment import HuggingFace
from paxml_moe.hf.export_config import ExportConfig
from paxml_moe.layers.moe.experts import Routing
from paxml_moe.layers.moe.router import Router
from paxml_moe.model.initialization import DrawnWeights
from paxml_moe.weights import Normal
from tests.experiments import harness
from tests.experiments.harness import FIXTURES, imported
from tests.hf.quantized_models import KINDS, folders
from tests.tiny import Tiny

slow = pytest.mark.slow
_MASKED = -1e9


def knobs_of(folder, **settings):
  return harness.job_of('HuggingFace', HF_MODEL=str(folder), **settings).experiment


def has_learnt_routing(family):
  knobs = harness.FORMATS[family].family
  return hasattr(knobs, 'NUM_EXPERTS') and not hasattr(knobs, 'HASH_LAYERS')


def made_up_use(run, seed=0):
  """Loads and weights that rank each layer's experts differently, and differ from each other."""
  names = [name for name in run.program.blueprint.names if name.endswith('router.kernel')]
  shape = len(names), run.job.experiment.NUM_EXPERTS
  load, weight = np.random.default_rng(seed).uniform(size=(2, *shape))
  routers = [name.removesuffix('.kernel') for name in names]
  return {'load': load.tolist(), 'weight': weight.tolist(), 'routers': routers}


def dropped_by(use, count, groups=1):
  """By router: whether each expert is beaten by `count` others, or in its group by its share."""
  scores = np.multiply(use['load'], use['weight']).reshape(len(use['load']), groups, -1)
  beaten = (scores[..., None, :] > scores[..., None]).sum(-1) >= count // groups
  return dict(zip(use['routers'], beaten.reshape(len(scores), -1), strict=True))


def mask(run, dropped, monkeypatch):
  """Marks the dropped experts by NaNs in the routers' kernels, and has routers pass them over."""
  logits, ranks = Router._logits, Router._ranks
  monkeypatch.setattr(Router, '_logits', lambda *a: jnp.nan_to_num(logits(*a), nan=_MASKED))
  monkeypatch.setattr(
    Router, '_ranks', lambda self, x: jnp.where(x < _MASKED / 10, -jnp.inf, ranks(self, x))
  )
  for name, is_dropped in dropped.items():
    path, (layer,) = run.program.blueprint.locations[f'{name}.kernel']
    run.weights[path] = run.weights[path].at[layer].add(np.where(is_dropped, np.nan, 0))


def fewer_and_groups(knobs):
  groups = getattr(knobs, 'EXPERT_GROUPS', 1)
  is_limited = getattr(knobs, 'GROUPS_PER_TOKEN', 1) < groups
  return knobs.NUM_EXPERTS - max(groups, 1 + (knobs.NUM_EXPERTS > 4)), groups if is_limited else 1


@slow
@pytest.mark.parametrize('family', [*filter(has_learnt_routing, harness.FAMILIES)])
def test_it_is_the_full_model_with_the_dropped_experts_masked(family, monkeypatch, tmp_path):
  full = imported(FIXTURES / family)
  use, (count, groups) = made_up_use(full), fewer_and_groups(full.job.experiment)
  pruned = imported(FIXTURES / family, KEEP_EXPERTS=use, NUM_EXPERTS=count)
  got = pruned.logprobs()
  assert np.abs(got - np.load(FIXTURES / family / 'logprobs.npy')).max() > 1e-3
  pruned.export(tmp_path)
  assert count == knobs_of(tmp_path).NUM_EXPERTS
  harness.assert_same_arrays(imported(tmp_path).weights, pruned.weights)
  mask(full, dropped_by(use, count, groups), monkeypatch)
  np.testing.assert_allclose(got, full.logprobs(), atol=2e-5)


@slow
@pytest.mark.parametrize('family', ['granitemoe', 'deepseek_v3', 'gpt_oss', 'qwen3_moe'])
def test_transformers_loads_the_export_with_another_top_k_and_agrees(family, oracle, tmp_path):
  full = imported(FIXTURES / family)
  top_k = full.job.experiment.EXPERTS_PER_TOKEN - 1
  settings = {'NUM_EXPERTS': fewer_and_groups(full.job.experiment)[0], 'EXPERTS_PER_TOKEN': top_k}
  pruned = imported(FIXTURES / family, KEEP_EXPERTS=made_up_use(full), **settings)
  pruned.export(tmp_path)
  assert (model := oracle.load(tmp_path)).config.num_experts_per_tok == top_k
  got = oracle.logprobs(model, harness.INPUT_IDS, harness.SEGMENT_IDS)
  np.testing.assert_allclose(got, pruned.logprobs(), atol=2e-4)


def assert_kept(pruned, full, dropped):
  """Every weight of a mixture that lost entries has the kept experts', and all others are whole."""
  locations, cut = pruned.program.blueprint.locations, 0
  for name, (path, at) in full.program.blueprint.locations.items():
    new_path, new_at = locations[name]
    old, new = np.asarray(full.weights[path])[at], np.asarray(pruned.weights[new_path])[new_at]
    mixture, _, part = name.rpartition('.')[0].rpartition('.')
    if part in ('router', 'experts'):
      old, cut = old.compress(~dropped[f'{mixture}.router'], -(part == 'router')), cut + 1
    if '.lora.' not in name:
      np.testing.assert_array_equal(new, old, name, strict=True)
  assert cut >= 3 * len(dropped)


@slow
def test_prediction_layers_are_pruned_by_their_own_use(tmp_path):
  imported(FIXTURES / 'deepseek_v3', MTP_DEPTH=1, SEED=5).export(tmp_path / 'full', trained=True)
  full = imported(tmp_path / 'full', MTP_DEPTH=1)
  use, (count, groups) = made_up_use(full), fewer_and_groups(full.job.experiment)
  pruned = imported(tmp_path / 'full', MTP_DEPTH=1, KEEP_EXPERTS=use, NUM_EXPERTS=count)
  assert_kept(pruned, full, dropped_by(use, count, groups))
  pruned.export(tmp_path / 'pruned')
  harness.assert_same_arrays(imported(tmp_path / 'pruned', MTP_DEPTH=1).weights, pruned.weights)
  # Unloaded, they no longer fit the model, so the export must not carry them over.
  imported(tmp_path / 'full', KEEP_EXPERTS=use, NUM_EXPERTS=count).export(tmp_path / 'plain')
  assert harness.read_config(tmp_path / 'plain')['num_nextn_predict_layers'] == 0
  without = made_up_use(imported(tmp_path / 'full'))
  with pytest.raises(UserError, match='with this MTP_DEPTH'):
    imported(tmp_path / 'full', MTP_DEPTH=1, KEEP_EXPERTS=without, NUM_EXPERTS=count)


@slow
@pytest.mark.parametrize('kind', KINDS)
def test_quantized_experts_keep_their_bytes(kind, tmp_path):
  quantized, _ = folders(kind, tmp_path)
  if getattr(knobs_of(quantized), 'HASH_LAYERS', None):
    pytest.skip('Hash routing cannot be pruned.')
  held = {'LORA_RANK': 2, 'FROZEN_DTYPE': 'published'}
  full = imported(quantized, **held)
  use, (count, groups) = made_up_use(full), fewer_and_groups(full.job.experiment)
  pruned = imported(quantized, KEEP_EXPERTS=use, NUM_EXPERTS=count, **held)
  assert any(w.dtype == np.uint8 for path, w in pruned.weights.items() if '.experts.' in path)
  assert_kept(pruned, full, dropped_by(use, count, groups))


class Drawn(Tiny):
  def initial_weights(self):
    return fdl.Config(DrawnWeights, 3)


@slow
@pytest.mark.parametrize(
  'mesh', [{'fsdp': 2, 'expert': 2, 'tensor': 2}, {'expert': 4}, {'pipeline': 2, 'expert': 2}]
)
def test_a_mesh_need_only_divide_the_kept_experts(mesh):
  full = harness.Run(Drawn, NUM_EXPERTS=6)
  use, devices = made_up_use(full), int(np.prod([*mesh.values()]))
  pruned = harness.Run(Drawn, False, devices, ICI_MESH_SHAPE=mesh, KEEP_EXPERTS=use, NUM_EXPERTS=4)
  assert {
    path: w.sharding for path, w in pruned.weights.items()
  } == pruned.program.shardings.weights
  assert_kept(pruned, full, dropped_by(use, 4))


@slow
def test_the_vocabulary_can_grow_too():
  full = imported(FIXTURES / 'mixtral')
  knobs = full.job.experiment
  settings = {'KEEP_EXPERTS': made_up_use(full), 'NUM_EXPERTS': knobs.NUM_EXPERTS - 1}
  pruned = imported(FIXTURES / 'mixtral', **settings).weights
  grown = imported(
    FIXTURES / 'mixtral', VOCAB_SIZE=knobs.VOCAB_SIZE + 2, ADDED_TOKENS=2, **settings
  )
  for path, weight in pruned.items():
    np.testing.assert_array_equal(grown.weights[path][: len(weight)], weight)


class UnlabelledRouter(Layer):
  num_experts: int
  axis: str | None = None

  @nn.compact
  def __call__(self, x, ctx):
    keys = self.weight('keys', (x.shape[-1], self.num_experts), ('embed', self.axis), Normal(1.0))
    weights, ids = jax.lax.top_k(x @ keys, 1)
    return Routing(self.replayable(ids, self.num_experts, ctx), weights)


def test_a_router_of_ones_own_must_label_its_weights():
  def run(axis, **settings):
    router = lambda self, layer: fdl.Config(UnlabelledRouter, self.NUM_EXPERTS, axis)  # noqa: E731
    return harness.Run(type('Own', (Drawn,), {'router': router}), **settings)

  pruning = {'NUM_EXPERTS': 2, 'KEEP_EXPERTS': {'ranking': [[2, 0, 1], [1, 2, 0]]}}
  with pytest.raises(UserError, match="logical axis 'expert_scores'"):
    run(None, **pruning)
  path = 'stack.stage_0.block_0.ffn.router.keys'
  full = np.asarray(run(None, NUM_EXPERTS=3).weights[path])
  kept = run('expert_scores', **pruning).weights[path]
  np.testing.assert_array_equal(kept, [full[0][:, [0, 2]], full[1][:, [1, 2]]])


@slow
def test_hash_routing_is_refused():
  knobs = knobs_of(FIXTURES / 'deepseek_v4')
  use = {'ranking': [list(range(knobs.NUM_EXPERTS))] * knobs.NUM_LAYERS}
  with pytest.raises(UserError, match='layer 0, which looks its experts up in a table'):
    imported(FIXTURES / 'deepseek_v4', KEEP_EXPERTS=use, NUM_EXPERTS=knobs.NUM_EXPERTS - 1)
  with pytest.raises(UserError, match='tid2eid .* has shape'):
    imported(FIXTURES / 'deepseek_v4', EXPERTS_PER_TOKEN=knobs.EXPERTS_PER_TOKEN + 1)


@pytest.mark.parametrize(
  ('content', 'message'),
  [
    (None, 'Cannot read KEEP_EXPERTS'),
    ('{"load": ', 'is not JSON'),
    ([1, 2], 'not a result of --mode=experts'),
    ({'load': [[1, 2, 3]] * 2}, 'not a result of --mode=experts'),
    ({'load': [[1, 2, None]] * 2, 'weight': [[1, 1, 1]] * 2}, 'not a result of --mode=experts'),
    ({'load': [[1, 2, 3]] * 2, 'weight': [[1, 1]] * 2}, 'not a result of --mode=experts'),
    ({'ranking': [[0, 1, 1]] * 2}, 'not a result of --mode=experts'),
    ({'ranking': [[0, 1, 2]] * 3}, 'it has 3 MoE layers, not 2'),
    ({'ranking': [[0, 1]] * 2}, 'NUM_EXPERTS must be below that'),
    ({'ranking': [[0, 1, 2], [0, 1, 2, 3]]}, 'does not fit layers.0.ffn'),
    ({'ranking': [[0, 1, 2]] * 2, 'routers': ['a', 'b']}, 'it lacks layers.0.ffn.router'),
  ],
)
def test_a_file_that_does_not_describe_the_model_is_refused(content, message, tmp_path):
  if content is not None:
    (tmp_path / 'use.json').write_text(content if isinstance(content, str) else json.dumps(content))
  with pytest.raises(UserError, match=message):
    harness.Run(Drawn, NUM_EXPERTS=2, KEEP_EXPERTS=str(tmp_path / 'use.json'))


@pytest.mark.parametrize(
  ('experiment', 'settings', 'message'),
  [
    (Tiny, {}, 'starts from random ones'),
    (HuggingFace, {'HF_MODEL': str(FIXTURES / 'mixtral'), 'HF_WEIGHTS': False}, 'from random ones'),
    (HuggingFace, {'HF_MODEL': str(FIXTURES / 'mistral')}, 'has no knob KEEP_EXPERTS'),
    (HuggingFace, {'HF_MODEL': str(FIXTURES / 'mistral'), 'UPCYCLE_EXPERTS': 4}, 'a dense model'),
  ],
)
def test_what_has_no_trained_experts_is_refused(experiment, settings, message):
  with pytest.raises(UserError, match=message):
    harness.job_of(experiment, KEEP_EXPERTS='use.json', **settings)


@slow
@pytest.mark.parametrize('config', sorted(FIXTURES.parent.glob('configs/*')), ids=lambda f: f.stem)
def test_no_field_of_an_exported_config_keeps_the_old_sizes(config):
  old = knobs_of(config)
  sizes = {'NUM_EXPERTS': old.NUM_EXPERTS * 3 // 4, 'EXPERTS_PER_TOKEN': old.EXPERTS_PER_TOKEN - 1}
  fields = ExportConfig(harness.job_of('HuggingFace', HF_MODEL=str(config), **sizes)).fields
  counts = {name: size for name, size in fields.items() if re.search('experts(_per_tok.*)?$', name)}
  assert {size for name, size in counts.items() if 'shared' not in name} == {*sizes.values()}
