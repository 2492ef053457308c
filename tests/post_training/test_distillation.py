"""Teachers, and the divergence from them."""

import jax
import numpy as np
import pytest

from paxml_moe.errors import UserError
from paxml_moe.execution.objective import context_of
from paxml_moe.policy import Policy
from tests import tiny
from tests.data import chats
from tests.families import harness
from tests.families.harness import FIXTURES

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
