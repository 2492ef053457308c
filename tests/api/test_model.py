"""A loaded model samples, chats, scores, evaluates, takes edits, saves and exports."""

import json
import pathlib
import shutil

import numpy as np
import pytest

import paxml_moe
from paxml_moe.errors import UserError
from paxml_moe.launcher import main
from tests.api.small import RECORDS, Small

TEXTS = ['3 plus 3 is 6.', 'A much longer text, which needs a wider batch than the first.', 'Hi']
ROUTER = 'layers.1.ffn.router.kernel'
TEMPLATE = (
  '{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}'
  '{% if add_generation_prompt %}[assistant]{% endif %}'
)


def theirs(folder, ids):
  """The log-probabilities that transformers gives."""
  import torch
  import transformers

  model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
  ids = torch.tensor(np.asarray(ids, np.int64))
  logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1)
  return logprobs.gather(1, ids[1:, None])[:, 0].detach().numpy()


@pytest.mark.slow
def test_samples_are_the_launchers(trained):
  run, _ = trained
  flags = ['--mode=decode', '--prompt=3 plus', '--output=out.jsonl', '--cpu_devices=1']
  assert not main.main([f'--job_log_dir={run.job_log_dir}', *flags])
  rollout, model = json.loads(pathlib.Path('out.jsonl').read_text()), paxml_moe.load(run)
  assert '3 plus' + (first := model.sample('3 plus')) == rollout['text']
  assert model.sample('3 plus') != first == model.sample('3 plus', SEED=0) == run.sample('3 plus')
  prompt = rollout['input_ids'][: rollout['loss_mask'].index(1)]
  assert prompt + model.sample(prompt, SEED=0) == rollout['input_ids']
  greedy = model.sample(TEXTS, TEMPERATURE=0, MAX_DECODE_STEPS=3)
  assert greedy == [model.sample(text, TEMPERATURE=0, MAX_DECODE_STEPS=3) for text in TEXTS]
  assert model.sample([]) == []
  with pytest.raises(UserError, match='Did you mean TEMPERATURE'):
    model.sample('a', temperature=0)
  with pytest.raises(UserError, match='no chat template'):
    model.chat('Hi')


@pytest.mark.slow
def test_edits_reach_scores_saves_and_exports(trained):
  model = paxml_moe.load(trained[0])
  before, other = model.score(TEXTS), np.array(model.weights['layers.0.ffn.router.kernel'])
  model.weights[ROUTER] = edited = -5 * np.array(model.weights[ROUTER])
  np.testing.assert_array_equal(model.weights['layers.0.ffn.router.kernel'], other)
  after = model.score(TEXTS)
  assert after[1].logprob != before[1].logprob

  model.export('out')
  for score in after:
    expected = theirs('out', score.input_ids)
    np.testing.assert_allclose(score.logprobs[1:], expected, atol=1e-5)
    assert score.logprob == pytest.approx(expected.sum(), abs=1e-3)
  for again in paxml_moe.load(model.save('saved')), (published := paxml_moe.load('out')):
    np.testing.assert_array_equal(again.weights[ROUTER], edited)
  published.weights[ROUTER] = edited / 3
  reloaded = paxml_moe.load(published.save('from_published'))
  np.testing.assert_array_equal(reloaded.weights[ROUTER], edited / 3)
  assert paxml_moe.train(Small, TRAIN_DATA=RECORDS, INIT_FROM='saved', cpu_devices=1).step == 6

  for value, message in (np.zeros(3), 'has the shape'), (edited * np.nan, 'not all finite'):
    with pytest.raises(UserError, match=message):
      model.weights[ROUTER] = value
  with pytest.raises(UserError, match='is not empty'):
    model.save('out')


@pytest.mark.slow
@pytest.mark.parametrize('mesh', [None, {'fsdp': 2, 'pipeline': 2}])
def test_evaluation_is_the_trainers_on_any_mesh(trained, mesh):
  run, _ = trained
  model = paxml_moe.load(run.checkpoints[3], mesh=mesh)
  assert model.evaluate()['eval_loss'] == pytest.approx(run.metrics[2]['eval_loss'], rel=1e-5)
  model.weights[ROUTER] = -np.array(model.weights[ROUTER])
  record = {'prompt': '3 plus 3 is', 'completion': ' 6.'}
  assert model.evaluate([record])['eval_loss'] == pytest.approx(model.score(record).loss, rel=1e-5)


@pytest.mark.slow
def test_a_list_of_checkpoints_loads_as_their_mean(trained):
  paths = list(trained[0].checkpoints.values())
  first, second, mean = (paxml_moe.load(one).weights[ROUTER] for one in (*paths, paths))
  np.testing.assert_allclose(mean, (first + second) / 2, atol=1e-7)


@pytest.mark.slow
def test_adapters_learn_to_chat_and_export_over_the_unrounded_base(trained):
  pathlib.Path('chat.jinja').write_text(TEMPLATE)
  trained[0].export('base')
  chats = [[{'role': 'user', 'content': 'Hi'}, {'role': 'assistant', 'content': 'is'}]] * 8
  knobs = {'LORA_RANK': 4, 'FROZEN_DTYPE': 'bfloat16', 'MAX_SEQ_LEN': 32}
  knobs |= {'HF_MODEL': 'base', 'CHAT_TEMPLATE': 'chat.jinja', 'NUM_TRAIN_STEPS': 4}
  run = paxml_moe.train('HuggingFace', 'lora', TRAIN_DATA=chats, cpu_devices=1, **knobs)
  greedy = {'TEMPERATURE': 0, 'MAX_DECODE_STEPS': 4}
  reply = run.chat('Hi', **greedy)
  assert reply == run.sample([chats[0][:1]] * 2, **greedy)[1]
  assert run.score(chats[0]).loss_mask.sum() == len('is') + 1
  pathlib.Path('chat.jinja').unlink()
  assert paxml_moe.load(run.save('saved')).chat('Hi', **greedy) == reply

  run.export('ours')
  assert not main.main(
    ['--job_log_dir=lora', '--mode=export', '--output=theirs', '--cpu_devices=1']
  )
  ours, launchers = (next(pathlib.Path(one).glob('*.safetensors')) for one in ('ours', 'theirs'))
  assert ours.read_bytes() == launchers.read_bytes()
  with pytest.raises(UserError, match='held rounded'):
    run.weights[ROUTER] = run.weights[ROUTER]


@pytest.mark.slow
def test_an_objective_with_a_reference_is_evaluated_with_it(trained):
  pairs = [{'prompt': f'{n} is', 'chosen': ' odd', 'rejected': ' even'} for n in range(1, 20, 2)]
  knobs = {'OBJECTIVE': 'dpo', 'INIT_FROM': trained[0], 'TRAIN_DATA': pairs, 'EVAL_SPLIT': 0.2}
  run = paxml_moe.train(Small, cpu_devices=1, **knobs)
  assert run.evaluate()['eval_loss'] == pytest.approx(run.eval_loss, rel=1e-5)
  saved = run.save('saved')
  shutil.rmtree(run)
  assert paxml_moe.load(saved).evaluate()['eval_loss'] == pytest.approx(run.eval_loss, rel=1e-5)


def test_a_mistyped_job_folder_is_not_sought_on_the_hub(trained):
  with pytest.raises(UserError, match='The nearest job folder is'):
    paxml_moe.load(trained[0].job_log_dir + 's')


@pytest.mark.slow
def test_experts_are_counted_as_scoring_routes_them_and_pruned_by_that(trained):
  model = paxml_moe.load(paxml_moe.load(trained[0]).save('study'))
  use = model.experts({'short': TEXTS[:1], 'sums': RECORDS}, save=True)
  routes = model.score(TEXTS[0]).routed_experts
  for layer, load in enumerate(use['inputs'][0]['load']):
    counts = np.bincount(routes[:, layer].ravel(), minlength=4)
    np.testing.assert_allclose(load, counts / counts.sum(), atol=1e-6)
  assert sorted(path.stem for path in pathlib.Path('study/experts').iterdir()) == ['short', 'sums']
  knobs = {'INIT_FROM': trained[0], 'KEEP_EXPERTS': use, 'NUM_EXPERTS': 3, 'TRAIN_DATA': RECORDS}
  assert paxml_moe.train(Small, cpu_devices=1, **knobs).weights[ROUTER].shape[-1] == 3
  pruned = paxml_moe.load(trained[0], KEEP_EXPERTS=use, NUM_EXPERTS=3)
  assert pruned.score(TEXTS[1]).routed_experts.max() == 2
  assert paxml_moe.load(pruned.save('pruned')).evaluate() == pruned.evaluate()


@pytest.mark.slow
def test_an_edited_base_stays_edited(trained):
  trained[0].export('base')
  knobs = {'HF_MODEL': 'base', 'LORA_RANK': 2, 'TRAIN_DATA': RECORDS, 'NUM_TRAIN_STEPS': 1}
  run = paxml_moe.train('HuggingFace', 'lora', cpu_devices=1, MAX_SEQ_LEN=32, **knobs)
  run.weights[ROUTER] = edited = -np.array(run.weights[ROUTER])
  with pytest.raises(UserError, match='edited in memory'):
    paxml_moe.train(None, 'branch', branch_from=run)
  again = paxml_moe.load(paxml_moe.load(run.save('first')).save('second'))
  with pytest.raises(UserError, match='was edited'):
    again.export('adapters', adapter=True)
  assert main.main(['--job_log_dir=second', '--mode=export', '--adapter', '--output=adapters']) == 2
  again.export('merged')
  on = paxml_moe.train(None, 'second', new_phase=True, NUM_TRAIN_STEPS=2, cpu_devices=1)
  for model in again, on, paxml_moe.load('merged'):
    np.testing.assert_array_equal(model.weights[ROUTER], edited)


@pytest.mark.slow
def test_records_are_read_as_the_job_reads_them(trained):
  model = paxml_moe.load(trained[0], RENAME_FIELDS={'clean': 'text', 'text': None})
  record, text = model.score([{'text': 'raw', 'clean': TEXTS[0]}, TEXTS[0]])
  assert record.logprob == text.logprob


@pytest.mark.parametrize('name', [None, [], {3: 'a'}, ['a', 'b']])
def test_what_names_no_model_is_refused(name):
  with pytest.raises(UserError, match='takes a path|Only checkpoints'):
    paxml_moe.load(name)
