"""Each expert's load and mean routing weight."""

import dataclasses
import json

import numpy as np
import pytest

from paxml_moe.errors import UserError
from paxml_moe.inference import expert_use
from tests.experiments import harness
from tests.experiments.harness import FIXTURES, imported
from tests.tiny import Tiny

slow = pytest.mark.slow
_SHAPE = {'MAX_SEQ_LEN': 16, 'GLOBAL_BATCH_SIZE': 4}


def write_documents(path, lengths, seed=0):
  """Returns the tokens that the model reads: the last of a document is only a target."""
  draw = np.random.default_rng(seed)
  documents = [draw.integers(3, 60, length).tolist() for length in lengths]
  path.write_text(''.join(json.dumps({'input_ids': ids}) + '\n' for ids in documents))
  return [ids[:-1] for ids in documents]


def measure(run, data, **options):
  data = dataclasses.replace(run.job.train_input, data=data)
  return expert_use.measure(run.program, run.weights, data, **options)


@slow
@pytest.mark.parametrize('family', ['mixtral', 'olmoe', 'qwen3_moe'])
def test_it_agrees_with_transformers_router_logits(family, oracle, tmp_path):
  import torch

  documents = write_documents(tmp_path / 'a.jsonl', [17, 5, 9, 12, 3, 14, 11, 16, 2])
  use = measure(imported(FIXTURES / family, **_SHAPE), str(tmp_path / 'a.jsonl'))
  config = (model := oracle.load(FIXTURES / family)).config
  with torch.no_grad():
    each = [model(torch.tensor([ids]), output_router_logits=True) for ids in documents]
  assert use['tokens'] == sum(map(len, documents))
  by_layer = zip(*(outputs.router_logits for outputs in each), strict=True)
  for logits, load, weight in zip(by_layer, use['load'], use['weight'], strict=True):
    weights, ids = torch.cat(logits).softmax(-1).topk(config.num_experts_per_tok)
    if getattr(config, 'norm_topk_prob', True):
      weights /= weights.sum(-1, keepdim=True)
    visits = [ids == expert for expert in range(len(load))]
    np.testing.assert_allclose(load, [own.double().mean() for own in visits], atol=1e-12)
    np.testing.assert_allclose(weight, [weights[own].mean().nan_to_num() for own in visits], 1e-5)


def test_several_inputs_give_a_result_each_and_their_total(tmp_path):
  run, (a, b) = harness.Run(Tiny, **_SHAPE), (tmp_path / 'a.jsonl', tmp_path / 'b.jsonl')
  documents = write_documents(a, [17, 5, 9, 12, 3, 14, 11]) + write_documents(b, [4, 6], seed=1)
  use = measure(run, [str(a), str(b)], step=7)
  assert [(one['data'], one['tokens']) for one in use['inputs']] == [(str(a), 64), (str(b), 8)]
  assert (use['tokens'], use['step'], use['layers']) == (72, 7, [0, 1])

  ids = np.array([document + [0] * (16 - len(document)) for document in documents])
  routes = run._score(run.weights, ids, ids > 0).routed_experts
  for result, own in (use, routes), (use['inputs'][1], routes[7:]):
    visits = (own[..., None] == np.arange(8)).sum((0, 1, 3))
    np.testing.assert_allclose(result['load'], visits / (2 * result['tokens']))
    # The two weights of a token sum to 1.
    np.testing.assert_allclose(np.multiply(result['load'], result['weight']).sum(1), 0.5, 1e-6)


@slow
def test_a_mixture_counts_by_its_weights_and_a_budget_ends_the_reading(tmp_path):
  run, (a, b) = harness.Run(Tiny, **_SHAPE), (tmp_path / 'a.jsonl', tmp_path / 'b.jsonl')
  write_documents(a, [17] * 20), write_documents(b, [4, 6], seed=1)
  use = measure(run, {str(a): 1, str(b): 3})
  first, second = (np.array(one['load']) for one in use['inputs'])
  np.testing.assert_allclose(use['load'], (first + 3 * second) / 4)
  assert measure(run, str(a), max_tokens=100)['tokens'] == 128
  assert 1000 <= measure(run, 'synthetic', max_tokens=1000)['tokens'] < 1064
  with pytest.raises(UserError, match='named twice'):
    measure(run, [str(a), str(a)])


@slow
@pytest.mark.parametrize(
  'mesh', [{'fsdp': 2, 'expert': 2, 'context': 2}, {'pipeline': 2, 'tensor': 2}], ids=str
)
def test_a_mesh_and_noise_in_training_change_nothing(mesh, tmp_path):
  write_documents(tmp_path / 'a.jsonl', [17, 5, 9, 12, 3, 14, 11, 16, 2] * 3)
  settings = {'MTP_DEPTH': 1, 'FFN_PATTERN': ['dense', 'moe'], 'NUM_LAYERS': 4, **_SHAPE}
  expected = measure(harness.Run(Tiny, **settings), str(tmp_path / 'a.jsonl'))
  assert expected['layers'] == [1, 3, 4]
  assert expected['routers'][1:] == ['layers.3.ffn.router', 'mtp_0.stack.layers.0.ffn.router']
  settings |= {'DROPOUT': 0.5, 'ROUTER_JITTER': 0.5, 'GRADIENT_ACCUMULATION_STEPS': 2}
  settings |= {'GLOBAL_BATCH_SIZE': 8, 'ICI_MESH_SHAPE': mesh}
  run = harness.Run(Tiny, devices=int(np.prod([*mesh.values()])), **settings)
  use = measure(run, str(tmp_path / 'a.jsonl'))
  for key in 'tokens', 'layers', 'routers', 'load', 'fingerprint':
    assert use[key] == expected[key], key
  np.testing.assert_allclose(use['weight'], expected['weight'], 1e-5)


def test_a_dense_model_is_refused():
  with pytest.raises(UserError, match='has no experts'):
    measure(harness.Run(Tiny, FFN_PATTERN=['dense']), 'synthetic')
