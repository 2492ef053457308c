"""EVAL_SPLIT divides the training data in two, with nothing shared and nothing lost."""

import json
import random

import pytest

from paxml_moe.data.batch import ModelLimits
from paxml_moe.data.inputs import PackedInput
from paxml_moe.data.prompts import PromptInput
from paxml_moe.data.sources import StreamSource, split
from paxml_moe.errors import UserError

LIMITS = ModelLimits(vocab_size=1000)
RECORDS = [{'input_ids': [number, 1, 2]} for number in range(3, 203)]


class Stream(StreamSource):
  def read(self, seed):
    return RECORDS if seed is None else random.Random(seed).sample(RECORDS, len(RECORDS))


def written(tmp_path, records):
  (path := tmp_path / 'data.jsonl').write_text(''.join(json.dumps(one) + '\n' for one in records))
  return str(path)


def first_ids(data, **fields):
  epochs = 1 if fields['is_training'] else None
  batches = PackedInput(data=data, batch_size=4, seq_len=2, num_epochs=epochs, **fields).open(
    LIMITS
  )
  return sorted(int(row[0]) for batch in batches for row in batch.input_ids if row[0])


def test_the_two_sides_make_up_the_whole():
  draw = random.Random(0)
  for _ in range(300):
    size = draw.randrange(2, 60)
    blocks = split.Blocks(size, share := draw.uniform(0.01, 0.74), 'data')
    held_out = [blocks.held_out(at) for at in range(blocks.count)]
    trained = [blocks.trained(at) for at in range(size - blocks.count)]
    assert sorted(held_out + trained) == list(range(size))
    assert abs(len(held_out) - share * size) <= 1


@pytest.mark.parametrize('is_stream', [False, True])
def test_training_never_reads_what_is_held_out_under_any_seed(tmp_path, is_stream):
  data = Stream() if is_stream else written(tmp_path, RECORDS)
  held_out = first_ids(data, is_training=False, eval_split=0.2)
  assert 25 <= len(held_out) <= 55 if is_stream else len(held_out) == 40
  for seed in 0, 1:
    trained = first_ids(data, is_training=True, eval_split=0.2, seed=seed)
    assert sorted(held_out + trained) == list(range(3, 203))


def test_prompts_are_split_too(tmp_path):
  fields = {'data': written(tmp_path, RECORDS), 'batch_size': 8, 'seq_len': 70, 'eval_split': 0.1}
  trained, held_out = (
    [one.example.input_ids[0] for one in PromptInput(**fields, is_training=side).prompts(LIMITS)]
    for side in (True, False)
  )
  assert len(held_out) == 20 and sorted(trained + held_out) == list(range(3, 203))


def test_a_held_out_record_with_a_copy_in_training_is_reported(tmp_path, caplog):
  first_ids(written(tmp_path, RECORDS[:10] * 5), is_training=False, eval_split=0.1)
  assert '5 of the 5 that EVAL_SPLIT holds out are trained on too' in caplog.text


def test_a_split_that_leaves_nothing_is_refused(tmp_path):
  with pytest.raises(UserError, match='leaves none to train on'):
    first_ids(written(tmp_path, RECORDS[:1]), is_training=True, eval_split=0.1)
  with pytest.raises(UserError, match='between 0 and 1'):
    first_ids('data.jsonl', is_training=True, eval_split=10)
