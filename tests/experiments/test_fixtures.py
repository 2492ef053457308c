"""Each family against what transformers computed for a committed tiny model."""

import functools

import numpy as np
import pytest

from paxml_moe.inference.sampling import Sampler
from tests.experiments import harness
from tests.experiments.harness import FAMILIES, FIXTURES


@functools.cache
def run_of(family):
  return harness.imported(FIXTURES / family, MAX_DECODE_STEPS=20, STOP_TOKENS=[])


@pytest.mark.parametrize('family', FAMILIES)
def test_packed_rows_match_transformers_on_each_document_alone(family):
  expected = np.load(FIXTURES / family / 'logprobs.npy')
  np.testing.assert_allclose(run_of(family).logprobs(), expected, atol=2e-4, rtol=0)


# Between them they have every kind of cache.
_CACHES = ('llama4_text', 'qwen3_next', 'deepseek_v32', 'deepseek_v4', 'gemma4_text', 'gpt_oss')
_CACHES += ('qwen4_exp_text',)


@pytest.mark.parametrize(
  'family',
  [pytest.param(one, marks=() if one in _CACHES else pytest.mark.slow) for one in FAMILIES],
)
def test_cached_decoding_gives_the_scores_of_a_whole_pass(family):
  run, (ids, segments, logprobs) = run_of(family), np.zeros((3, *harness.INPUT_IDS.shape))
  prompts = [harness.INPUT_IDS[0, :13], harness.INPUT_IDS[1, :2]]
  for row, sample in enumerate(Sampler(run.program)(run.weights, prompts)):
    places = row, slice(len(prompts[row]) + 20)
    ids[places], segments[places], logprobs[places] = sample.input_ids, 1, sample.logprobs
  expected = run.logprobs(ids.astype(int), segments.astype(int))
  np.testing.assert_allclose(logprobs[:, 1:], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize('family', FAMILIES)
def test_trained_weights_get_the_names_that_transformers_saves(family, tmp_path):
  run_of(family).export(tmp_path, trained=True)
  saved = harness.read_tensors(FIXTURES / family)
  text_names = {name.replace('language_model.', '') for name in saved}
  assert harness.read_tensors(tmp_path).keys() == text_names


@pytest.mark.parametrize('family', FAMILIES)
def test_import_then_export_gives_the_same_tensors_and_model(family, tmp_path):
  run_of(family).export(tmp_path, max_file_bytes=20_000)
  assert len(list(tmp_path.glob('*.safetensors'))) > 1
  harness.assert_same_arrays(
    harness.read_tensors(tmp_path), harness.read_tensors(FIXTURES / family)
  )
  again = harness.job_of('HuggingFace', HF_MODEL=str(tmp_path))
  assert again.config.task.model == run_of(family).job.config.task.model
