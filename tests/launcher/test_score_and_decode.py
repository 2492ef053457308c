import json

import numpy as np
import pytest

ONE_DEVICE = '--cpu_devices=1'
IDS = np.random.default_rng(0).integers(0, 64, (3, 7))
SEGMENTS = np.array([[1] * 7, [5, 5, 2, 2, 2, 5, 5], [0, 1, 1, 1, 1, 0, 0]])


def score(launch, *argv, **arrays):
  np.savez('in.npz', **arrays)
  status, _, printed = launch('--mode=score', '--input=in.npz', '--output=out.npz', *argv)
  return dict(np.load('out.npz')) if status == 0 else None, printed


def test_score_takes_any_shape_on_any_mesh_and_respects_documents(launch):
  mesh = '--fdl.ICI_MESH_SHAPE={fsdp: 2, expert: 2, context: 2}'
  packed, printed = score(launch, mesh, input_ids=IDS, segment_ids=SEGMENTS)
  assert 'initial weights' in printed
  assert packed['logprobs'].dtype == np.float32 and packed['routed_experts'].shape == (3, 7, 2, 2)
  np.testing.assert_array_equal(
    packed['logprobs'] < 0, (np.diff(SEGMENTS) == 0) & (SEGMENTS[:, 1:] > 0)
  )
  np.testing.assert_array_equal((packed['routed_experts'] == -1).all((2, 3)), SEGMENTS == 0)
  np.testing.assert_array_equal(packed['input_ids'], IDS * (SEGMENTS > 0))
  np.testing.assert_array_equal(packed['loss_mask'][:, 1:], packed['logprobs'] < 0)
  alone, _ = score(launch, ONE_DEVICE, input_ids=IDS[1:2, 5:])
  np.testing.assert_allclose(packed['logprobs'][1, 5:], alone['logprobs'][0], atol=1e-5)


@pytest.mark.parametrize(
  ('arrays', 'message'),
  [
    ({'input_ids': IDS + 60}, 'outside the vocabulary of 64'),
    ({'input_ids': IDS[0]}, 'shape [B, T]'),
    ({'input_ids': IDS / 2}, 'must be integers'),
    ({'input_ids': IDS, 'segments': SEGMENTS}, 'Did you mean segment_ids'),
    ({'input_ids': IDS, 'forced_routed_experts': np.zeros((3, 7, 1, 2), int)}, '[3, 7, 2, 2]'),
    ({'input_ids': np.array([{}])}, 'plain arrays'),
  ],
)
def test_score_refuses_bad_arrays(launch, arrays, message):
  scores, printed = score(launch, ONE_DEVICE, **arrays)
  assert scores is None and message in printed


def test_rollouts_can_be_scored_and_trained_on(launch, tmp_path):
  prompts = [{'text': 'a'}, {'text': 'héllo'}, {'input_ids': [7, 8, 9]}]
  (tmp_path / 'prompts.jsonl').write_text('\n'.join(map(json.dumps, prompts)))
  model = [ONE_DEVICE, '--fdl.VOCAB_SIZE=259', '--fdl.MAX_DECODE_STEPS=5', '--fdl.TEMPERATURE=0.5']
  status, _, printed = launch(
    *model, '--mode=decode', '--input=prompts.jsonl', '--output=out.jsonl'
  )
  assert status == 0 and 'Sampled 3 rollouts (15 tokens)' in printed
  rollouts = list(map(json.loads, (tmp_path / 'out.jsonl').read_text().splitlines()))
  assert rollouts[1]['text'].startswith('héllo') and rollouts[2]['input_ids'][:3] == [7, 8, 9]
  assert rollouts[2]['loss_mask'] == [0] * 3 + [1] * 5

  launch(*model, '--mode=score', '--input=out.jsonl', '--output=scores.npz')
  scores = np.load('scores.npz')
  for row, rollout in enumerate(rollouts):
    length = len(rollout['input_ids'])
    np.testing.assert_allclose(
      scores['logprobs'][row, : length - 1], rollout['logprobs'][1:], atol=1e-4
    )
    for name in ('input_ids', 'loss_mask', 'routed_experts'):
      np.testing.assert_array_equal(scores[name][row, :length], rollout[name])

  assert launch(*model, '--fdl.TRAIN_DATA=out.jsonl', '--fdl.LEARNING_RATE=0.1')[0] == 0
  first, _, last = map(json.loads, (tmp_path / 'runs/Tiny/metrics.jsonl').read_text().splitlines())
  assert first['replay_mismatch'] == 0 and first['logprob_gap'] < 1e-5
  assert last['replay_mismatch'] > 0 and last['logprob_gap'] > 0.1
