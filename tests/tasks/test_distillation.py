"""Teachers, and the divergence from them."""

import json
import shutil

import jax
import numpy as np
import pytest

from paxml_moe import saved_model
from paxml_moe.errors import UserError
from paxml_moe.model.model import under
from paxml_moe.policy import Policy
from paxml_moe.training.step import objective
from paxml_moe.training.step.objective import context_of
from tests import tiny
from tests.data import chats
from tests.experiments import harness
from tests.experiments.harness import FIXTURES
from tests.jobs.harness import launch, write_examples

_DISTILLING = {'OBJECTIVE': 'distillation', 'VOCAB_SIZE': 72}


def test_the_loss_follows_its_formula_on_whole_logits():
  knobs = {'TEACHER': str(FIXTURES / 'llama'), 'DISTILLATION_TEMPERATURE': 2.0}
  slices = {'task.model.head_tpl.max_logits': 1}
  program = tiny.program_of(**_DISTILLING, **knobs, DISTILLATION_WEIGHT=0.25, **slices)
  weights, batch = program.initial_weights(), tiny.first_batch()

  def logprobs(program, weights, temperature):
    def logits(weights, batch):
      readout = program.model(weights, context_of(batch)).readout
      return readout.hidden @ readout.table.value.T

    return np.asarray(jax.nn.log_softmax(program.jit(logits)(weights, batch) / temperature))

  published = harness.imported(FIXTURES / 'llama')
  teacher, student = (
    logprobs(published.program, published.weights, 2),
    logprobs(program, weights, 2),
  )
  entropy = -np.take_along_axis(logprobs(program, weights, 1), batch.labels[..., None], -1)[..., 0]
  losses = 0.25 * 4 * (np.exp(teacher) * (teacher - student)).sum(-1) + 0.75 * entropy
  got = program.eval_step(weights, program.put_batch(batch, program.batch_size))['loss']
  assert got.compute() == pytest.approx(np.average(losses, weights=batch.weights), 1e-5)


def test_a_job_folder_teaches_with_its_own_model_and_weights(tmp_path):
  Policy(tiny.Tiny, {'SEED': 3, 'MODEL_DIMS': 8, 'ICI_MESH_SHAPE': {'data': 8}}).save(tmp_path)
  weights = tiny.program_of(OBJECTIVE='distillation', TEACHER=str(tmp_path)).initial_weights()
  theirs = tiny.program_of(SEED=3, MODEL_DIMS=8).initial_weights()
  harness.assert_same_arrays(
    {path: weights[f'frozen_models.teacher.{path}'] for path in theirs}, theirs
  )


def test_a_teacher_of_another_vocabulary_is_refused(tmp_path):
  program = tiny.program_of(OBJECTIVE='distillation', TEACHER=str(FIXTURES / 'llama'))
  with pytest.raises(UserError, match=r'different sizes: \[64, 72\]'):
    program.lower()
  harness.Run('SmolLM2', mini=True, ICI_MESH_SHAPE={}).export(tmp_path / 'teacher')
  ours = chats.write_tokenizer(folder=tmp_path / 'tokenizer')
  with pytest.raises(UserError, match='gives ids other meanings'):
    tiny.program_of(OBJECTIVE='distillation', TEACHER=f'{tmp_path}/teacher', TOKENIZER=ours)
  with pytest.raises(UserError, match='needs a TEACHER'):
    tiny.program_of(OBJECTIVE='distillation')


def _teacher_with(folder, vocab_size, extra_tokens=()):
  """The Llama fixture with a random table of this size, and a tokenizer of 263 tokens or more."""
  config, tensors = harness.files_of('llama')
  for name in {'model.embed_tokens.weight', 'lm_head.weight'} & tensors.keys():
    shape = (vocab_size, config['hidden_size'])
    tensors[name] = np.random.default_rng(0).standard_normal(shape, np.float32)
  harness.write_model(folder, config | {'vocab_size': vocab_size}, tensors)
  return chats.write_tokenizer(folder=folder, special=extra_tokens)


@pytest.mark.parametrize(
  ('ours', 'theirs', 'extra_tokens', 'mesh'),
  [
    (272, 288, [], {}),
    (272, 272, ['<think>', '</think>'], {}),
    (544, 264, [], {'tensor': 2, 'fsdp': 2}),  # One shard is nothing but padding.
    pytest.param(272, 400, ['<think>'], {'tensor': 2}, marks=pytest.mark.slow),
  ],
)
def test_the_divergence_leaves_out_padding_and_a_teachers_extra_tokens(
  ours, theirs, extra_tokens, mesh, tmp_path
):
  teacher = _teacher_with(tmp_path / 'teacher', theirs, extra_tokens)
  knobs = {'TEACHER': teacher, 'TOKENIZER': chats.write_tokenizer(folder=tmp_path / 'ours')}
  knobs |= {'task.model.head_tpl.max_logits': 1, 'ICI_MESH_SHAPE': mesh, 'NUM_LAYERS': 1}
  program = tiny.program_of(OBJECTIVE='distillation', VOCAB_SIZE=ours, **knobs)
  assert program.limits.vocab_size == min(ours, theirs)
  weights, batch = program.initial_weights(), program.put_batch(tiny.first_batch(), 16)

  def run(weights, batch):
    gradients, stats = objective.gradients(program.task, program.model, weights, batch)
    own = under('frozen_models.teacher.', weights)
    pairs = (program.model, weights), (program.model.frozen['teacher'], own)
    readouts = [model(held, context_of(batch)).readout for model, held in pairs]
    return gradients, stats, [(readout.hidden, readout.table.value) for readout in readouts]

  gradients, stats, heads = jax.device_get(program.jit(run)(weights, batch))
  student, teacher = (jax.nn.log_softmax(hidden @ table[:263].T) for hidden, table in heads)
  expected = np.average((np.exp(teacher) * (teacher - student)).sum(-1), weights=batch.weights)
  assert stats.task['divergence'].compute() == pytest.approx(expected, 1e-5)
  assert all(np.isfinite(gradient).all() for gradient in gradients.values())


@pytest.mark.parametrize(
  ('theirs', 'shared'),
  [(['<|im_start|>', '<|im_end|>'], 265), (['<|im_end|>', '<|im_start|>'], 263)],
)
def test_the_divergence_covers_the_template_tokens_that_the_teacher_shares(
  theirs, shared, tmp_path, caplog
):
  teacher = _teacher_with(tmp_path / 'teacher', 288, theirs)
  chats.write_tokenizer(chats.CHATML, teacher, theirs)
  knobs = {'TEACHER': teacher, 'TOKENIZER': chats.write_tokenizer(folder=tmp_path / 'ours')}
  program = tiny.program_of(
    OBJECTIVE='distillation', VOCAB_SIZE=272, CHAT_TEMPLATE=teacher, **knobs
  )
  assert program.task.vocab_size == shared
  assert ('does not know <|im_start|>' in caplog.text) == (shared == 263)


def test_a_teacher_that_lacks_some_of_the_students_tokens_is_refused(tmp_path):
  ours = chats.write_tokenizer(folder=tmp_path / 'ours', special=['<think>'])
  knobs = {'TEACHER': _teacher_with(tmp_path / 'teacher', 272), 'TOKENIZER': ours}
  with pytest.raises(UserError, match='needs every token of TOKENIZER'):
    tiny.program_of(OBJECTIVE='distillation', VOCAB_SIZE=272, **knobs)


def test_a_student_is_exported_loaded_and_sampled_after_its_teacher_is_gone(tmp_path):
  teacher, job = shutil.copytree(FIXTURES / 'llama', tmp_path / 'teacher'), tmp_path / 'job'
  flags = ['--exp=HuggingFace', f'--fdl.HF_MODEL={FIXTURES}/llama', '--fdl.TRAIN_DATA=synthetic']
  knobs = {'OBJECTIVE': 'distillation', 'TEACHER': teacher, 'NUM_TRAIN_STEPS': 1, 'MAX_SEQ_LEN': 8}
  launch(job, *flags, **knobs)
  shutil.rmtree(teacher)

  launch(job, *flags, '--mode=export', f'--output={tmp_path}/out', **knobs)
  exported = harness.read_tensors(tmp_path / 'out')['model.embed_tokens.weight']
  np.testing.assert_array_equal(saved_model.load(job).weights['embedding.table'], exported)
  write_examples(tmp_path / 'prompts.jsonl', [{'input_ids': [5, 6]}])
  files = [f'--input={tmp_path}/prompts.jsonl', f'--output={tmp_path}/samples.jsonl']
  launch(job, *flags, '--mode=decode', *files, **knobs, MAX_DECODE_STEPS=1)
  assert len(json.loads((tmp_path / 'samples.jsonl').read_text())['input_ids']) == 3
  tiny.program_of(**_DISTILLING, TEACHER=str(job))  # The student can teach in turn.
  assert f'TEACHER={teacher}' in launch(job, *flags, status=2, **knobs).err


@pytest.mark.slow
def test_decoding_says_that_it_quantizes_no_student(tmp_path):
  (prompts := tmp_path / 'prompts.jsonl').write_text('{"input_ids": [3, 4]}\n')
  flags = '--exp=HuggingFace', '--mode=decode', f'--input={prompts}'
  knobs = {'HF_MODEL': FIXTURES / 'llama', 'TEACHER': FIXTURES / 'llama', 'MAX_DECODE_STEPS': 1}
  ended = launch(tmp_path / 'job', *flags, **knobs, OBJECTIVE='distillation', FROZEN_DTYPE='nf4')
  assert 'FROZEN_DTYPE has no effect on --mode=decode' in ended.err
