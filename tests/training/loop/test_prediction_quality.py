"""Perplexity and token accuracy in evaluation, against transformers' logits."""

import numpy as np
import pytest

from paxml_moe.training.loop.evaluation import Evaluator
from tests.experiments.harness import FIXTURES, imported
from tests.jobs.harness import write_examples

MODEL = FIXTURES / 'llama'
pytestmark = pytest.mark.slow


@pytest.fixture(scope='module')
def examples(oracle):
  """Ids that follow the model's own choice half of the time, with each target's loss and hit."""
  import torch

  model = oracle.transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
  draw, found = np.random.default_rng(0), []
  for length in draw.integers(3, 8, 12):
    ids, losses, hits = [int(draw.integers(3, 60))], [], []
    while len(ids) < length:
      with torch.no_grad():
        logprobs = model(torch.tensor([ids])).logits[0, -1].double().log_softmax(-1).numpy()
      ids.append(int(logprobs.argmax() if draw.random() < 0.5 else draw.integers(3, 60)))
      losses.append(-logprobs[ids[-1]])
      hits.append(logprobs.argmax() == ids[-1])
    weights = [1, *draw.integers(0, 2, length - 2).tolist()]
    found.append({'ids': ids, 'weights': weights, 'losses': losses, 'hits': hits})
  return found


def record(example):
  return {'input_ids': example['ids'], 'loss_mask': [0, *example['weights']]}


def evaluate(data, **settings):
  run = imported(MODEL, EVAL_DATA=data, MAX_SEQ_LEN=16, **settings)
  return Evaluator(run.program, run.job.eval_input)(run.weights)


def assert_matches(result, examples, part=''):
  losses, hits, weights = (
    np.concatenate([one[name] for one in examples]) for name in ('losses', 'hits', 'weights')
  )
  perplexity, accuracy = (np.average(values, weights=weights) for values in (losses, hits))
  assert result[f'eval_perplexity{part}'] == pytest.approx(np.exp(perplexity), rel=1e-4)
  assert 0 < accuracy < 1 and result[f'eval_token_accuracy{part}'] == pytest.approx(accuracy)


@pytest.mark.parametrize(
  'settings',
  [
    {},
    {'devices': 8, 'ICI_MESH_SHAPE': {'fsdp': 2, 'context': 2, 'tensor': 2}},
    {'OBJECTIVE': 'distillation', 'TEACHER': str(MODEL), 'DISTILLATION_TEMPERATURE': 2.0},
  ],
  ids=['one device', 'a mesh', 'distillation'],
)
def test_both_are_weighted_means_over_all_the_data_and_over_each_part(examples, settings):
  write_examples('a.jsonl', map(record, examples[:5]))
  write_examples('b.jsonl', map(record, examples[5:]))
  result = evaluate(['a.jsonl', 'b.jsonl'], **settings)
  assert_matches(result, examples)
  assert_matches(result, examples[5:], '/b.jsonl')
