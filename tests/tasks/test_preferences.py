"""Preference pairs, from the file to the loss."""

import functools
import json
import math

import jax
import numpy as np
import pytest

from paxml_moe.config.job import Job, Overrides
from paxml_moe.data import tokenizers
from paxml_moe.data.batch import ModelLimits
from paxml_moe.data.inputs import PackedInput
from paxml_moe.errors import UserError
from paxml_moe.inference.scoring import Scorer
from tests import tiny
from tests.data import chats
from tests.jobs.harness import checkpoint, launch, metrics, write_examples

PAIRS = [
  {'prompt': 'ab', 'chosen': ' c', 'rejected': ' def'},
  {'prompt': 'g', 'chosen': ' hij', 'rejected': ' k'},
  {'chosen': 'lm no', 'rejected': 'lm p'},
]


def documents_of(records, folder, tokenizer='bytes', seq_len=200, **options):
  """Each segment's text, with its loss in brackets."""
  write_examples(folder / 'pairs.jsonl', records)
  data = PackedInput(
    data=f'{folder}/pairs.jsonl',
    tokenizer=tokenizer,
    batch_size=1,
    seq_len=seq_len,
    is_training=False,
    **options,
  )
  spell, found = tokenizers.load(tokenizer).spell, []
  for batch in data.open(ModelLimits(300, pairs=True)):
    for segment in range(1, batch.segment_ids.max() + 1):
      own = batch.segment_ids == segment
      assert batch.positions[own].tolist() == list(range(own.sum()))
      first = batch.weights[own].argmax() + 1
      found.append(
        f'{spell(batch.input_ids[own][:first])}[{spell(batch.labels[own & (batch.weights > 0)])}]'
      )
  return found


def test_each_answer_is_a_document_with_its_prompt(tmp_path):
  expected = ['ab[ c', 'ab[ def', 'g[ hij', 'g[ k', 'lm[ no', 'lm[ p']
  assert documents_of(PAIRS, tmp_path) == [f'{text}<eos>]' for text in expected]


def test_chats_learn_only_the_replies_that_differ(tmp_path):
  def chat(*texts):
    return [{'role': ('user', 'assistant')[n % 2], 'content': t} for n, t in enumerate(texts)]

  chosen, rejected = chat('a', 'b', 'c', 'yes'), chat('a', 'b', 'c', 'no')
  record = {'prompt': 'a', 'messages': chosen, 'chosen': chosen, 'rejected': rejected}
  found = documents_of([record], tmp_path, chats.write_tokenizer(folder=tmp_path / 'tokenizer'))
  assert [text.partition('[')[2] for text in found] == ['yes<|end|>]', 'no<|end|>]']


def test_a_long_pair_is_cut_on_both_sides_or_dropped_and_never_split(tmp_path):
  records = [{'prompt': 'a', 'chosen': 'bcdefghij', 'rejected': 'klmnopq'}, PAIRS[1]]
  cut, dropped = (
    documents_of(records, tmp_path, seq_len=11, long_examples=one) for one in ('truncate', 'drop')
  )
  assert cut == ['a[bcdef]', 'a[klmno]', *dropped] and len(dropped) == 2
  with pytest.raises(UserError, match='preference pair of 20 tokens.*never split'):
    documents_of(records, tmp_path, seq_len=11)


def test_other_records_are_refused(tmp_path):
  with pytest.raises(UserError, match="line 2.*'chosen' and 'rejected'"):
    documents_of([PAIRS[0], {'text': 'plain'}], tmp_path)


@pytest.mark.parametrize('settings', [{}, {'LORA_RANK': 2}, {'REFERENCE': 'stored'}], ids=str)
def test_the_loss_is_the_mean_over_pairs_of_the_formula(settings):
  knobs = {'OBJECTIVE': 'dpo', 'DPO_BETA': 0.7, **settings}
  job, program = Job.create(tiny.Tiny, Overrides(knobs)), tiny.program_of(**knobs)
  batch, first = next(job.train_input.open(program.limits)), program.initial_weights()
  noise = functools.partial(np.random.default_rng(0).normal, 0, 0.05)
  trained = program.task.train.learner.trained(program.blueprint)
  moved = first | {path: first[path] + noise(first[path].shape).astype('f') for path in trained}
  score = Scorer(program)

  def summed(weights, row, segment):
    places = np.flatnonzero(batch.segment_ids[row] == segment)
    places = places[batch.weights[row, places] > 0]
    ids = np.append(batch.input_ids[row, places], batch.labels[row, places[-1]])
    padded = np.pad(ids, (0, 17 - len(ids)))[None]
    return score(weights, padded, (np.arange(17) < len(ids))[None]).logprobs.sum()

  def margin(row, pair):
    ours, theirs = (summed(w, row, pair) - summed(w, row, pair + 1) for w in (moved, first))
    if batch.extras:
      chosen, rejected = (
        one[row, batch.segment_ids[row] == pair][0] for one in batch.extras.values()
      )
      theirs = chosen - rejected
    return 0.7 * (ours - theirs)

  rows = enumerate(batch.segment_ids.max(1))
  margins = np.array([margin(row, pair) for row, last in rows for pair in range(1, last, 2)])
  assert len(margins) > len(batch.input_ids)
  got = jax.device_get(program.eval_step(moved, program.put_batch(batch, program.batch_size)))
  assert got['loss'].compute() == pytest.approx(np.logaddexp(0, -margins).mean(), 1e-5)
  assert got['margin'].compute() == pytest.approx(margins.mean(), abs=1e-5)
  chosen = batch.weights * (batch.segment_ids % 2)
  answers = {(row, batch.segment_ids[row, at]) for row, at in np.argwhere(chosen)}
  expected = np.exp(-sum(summed(moved, *answer) for answer in answers) / chosen.sum())
  assert got['perplexity'].compute() == pytest.approx(expected, 1e-4)


def test_the_reference_is_still_the_initial_weights_after_a_resume(tmp_path):
  write_examples(data := tmp_path / 'pairs.jsonl', PAIRS)
  knobs = {'OBJECTIVE': 'dpo', 'TRAIN_DATA': data, 'EVAL_DATA': data, 'NUM_TRAIN_STEPS': 6}
  refused = launch(tmp_path, '--mode=tokenize', f'--output={tmp_path}/ids', status=2, **knobs)
  assert 'no place for pairs' in refused.err
  launch(job := tmp_path / 'job', **knobs)
  whole = metrics(job)
  assert whole[0]['loss'] == pytest.approx(math.log(2), 1e-6)
  assert 0 < whole[2]['eval_margin'] < whole[5]['eval_margin']
  checkpoint(job, 6).rename(tmp_path / 'gone')
  launch(job, **knobs)
  assert json.dumps(metrics(job)) == json.dumps(whole)
