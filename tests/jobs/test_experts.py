"""From the command line: measuring a job's experts, pruning them, and taking another top-k."""

import json
import pathlib

import numpy as np
import pytest

from paxml_moe import saved_model
from paxml_moe.launcher import main
from tests.experiments.harness import FIXTURES, imported, read_config
from tests.jobs.harness import HERE, arrays, launch, metrics

pytestmark = pytest.mark.slow
_EXPORTABLE = f'--exp={HERE / "tiny.py"}:Exportable'
_PRUNING = {'INIT_FROM': 'full', 'KEEP_EXPERTS': 'full/experts/train.json', 'NUM_EXPERTS': 3}


def read(path):
  return json.loads(pathlib.Path(path).read_text())


def result_of(folder, *flags, **knobs):
  launch(folder, '--json=result.json', *flags, **knobs)
  return read('result.json')


def measured_job(folder='full', *flags, **knobs):
  launch(folder, *flags, NUM_TRAIN_STEPS=3, **knobs)
  return result_of(folder, '--mode=experts', '--input=train.jsonl', *flags, **knobs)


def reverse(file):
  use = read(file)
  use['load'] = (1 / (np.multiply(use['load'], np.square(use['weight'])) + 1e-9)).tolist()
  pathlib.Path(file).write_text(json.dumps(use))


def test_each_dataset_gets_a_file():
  launch('full', NUM_TRAIN_STEPS=3)
  pathlib.Path('other').mkdir()
  pathlib.Path('other/train.jsonl').write_text('{"input_ids": [3, 4, 5]}\n')
  inputs = '--input=[train.jsonl,eval.jsonl]', '--input=other/train.jsonl'
  total = result_of('full', '--mode=experts', *inputs)
  files = [read(f'full/experts/{name}.json') for name in ('train', 'eval', 'train-2')]
  assert files == total['inputs'] and total['tokens'] == sum(use['tokens'] for use in files)
  expected = {'data': 'other/train.jsonl', 'step': 3, 'tokens': 2, 'layers': [0, 1]}
  assert files[2].items() >= expected.items()
  assert np.shape(total['load']) == np.shape(total['weight']) == (2, 4)

  again = launch('full', '--mode=experts', '--input=./train.jsonl', EXPERTS_PER_TOKEN=4)
  assert 'Busiest experts' in again.out and len([*pathlib.Path('full/experts').iterdir()]) == 3
  assert read('full/experts/train.json')['load'] == [[0.25] * 4] * 2
  refused = launch('full', '--mode=experts', *inputs, '--json=other/train.jsonl', status=2)
  assert 'would overwrite --input' in refused.err


def test_a_pruned_job_heals_resumes_without_the_file_and_exports():
  use = measured_job('full', _EXPORTABLE)
  launch('start', _EXPORTABLE, '--mode=export', '--output=start_model', **_PRUNING)
  path = 'stack.stage_0.block_0.ffn.router.kernel'
  least = np.multiply(use['load'], use['weight']).argmin(1)
  kept = [np.delete(w, at, 1) for w, at in zip(arrays('full', 3)[path], least, strict=True)]
  np.testing.assert_array_equal(imported('start_model').weights[path], kept)

  healing = {**_PRUNING, 'OBJECTIVE': 'distillation', 'TEACHER': 'full'}
  launch('unbroken', _EXPORTABLE, NUM_TRAIN_STEPS=6, **healing)
  launch('pruned', _EXPORTABLE, NUM_TRAIN_STEPS=3, **healing)
  pathlib.Path(_PRUNING['KEEP_EXPERTS']).unlink()
  resumed = launch('pruned', _EXPORTABLE, NUM_TRAIN_STEPS=6, **healing)
  assert metrics('pruned') == metrics('unbroken') and 'KEEP_EXPERTS' not in resumed.out
  assert main.main(['--job_log_dir=pruned', '--mode=export', '--output=model']) == 0
  assert read_config(pathlib.Path('model'))['num_local_experts'] == 3
  launch('student', _EXPORTABLE, NUM_TRAIN_STEPS=1, OBJECTIVE='distillation', TEACHER='pruned')


def test_lora_keeps_its_experts_when_the_file_changes_or_goes(monkeypatch):
  model = {'HF_MODEL': FIXTURES / 'mixtral', 'MAX_SEQ_LEN': 16, 'GLOBAL_BATCH_SIZE': 8}
  launch('full', '--exp=HuggingFace', '--mode=experts', '--input=train.jsonl', **model)
  use = read(file := _PRUNING['KEEP_EXPERTS'])
  assert use['step'] is None
  knobs = model | {'KEEP_EXPERTS': file, 'NUM_EXPERTS': len(use['load'][0]) - 1, 'LORA_RANK': 2}
  launch('full', '--exp=HuggingFace', '--mode=experts', '--input=train.jsonl', **knobs)
  assert read(file) == use  # The pruned model's result went to another file.
  knobs |= {'TRAIN_DATA': 'train.jsonl', 'LR_SCHEDULE': 'constant', 'WARMUP_STEPS': 0}
  launch('unbroken', '--exp=HuggingFace', NUM_TRAIN_STEPS=3, **knobs)
  launch('lora', '--exp=HuggingFace', NUM_TRAIN_STEPS=1, **knobs)
  reverse(file)
  resumed = launch('lora', '--exp=HuggingFace', NUM_TRAIN_STEPS=2, **knobs)
  assert 'keeps the experts that it began with' in resumed.out + resumed.err
  pathlib.Path(file).unlink()
  monkeypatch.chdir('full')
  assert main.main(['--job_log_dir=../lora', '--cpu_devices=1', '--fdl.NUM_TRAIN_STEPS=3']) == 0
  assert metrics('../lora') == metrics('../unbroken')
  assert main.main(['--job_log_dir=../lora', '--mode=export', '--output=model']) == 0
  ids = np.arange(3, 19)[None]
  merged = imported('model').logprobs(ids, None)
  np.testing.assert_allclose(saved_model.load('../lora').score(ids).logprobs, merged, atol=1e-5)


def test_a_file_from_another_model_is_refused():
  measured_job('full', _EXPORTABLE)
  for folder, knobs, message in [
    ('seed', {'SEED': 1}, 'is for another model, or another checkpoint'),
    ('wide', {'NUM_EXPERTS': 6}, 'describes a model with 6 experts in a layer'),
  ]:
    measured_job(folder, _EXPORTABLE, **knobs)
    pruning = _PRUNING | {'KEEP_EXPERTS': f'{folder}/experts/train.json'}
    assert message in launch('pruned', _EXPORTABLE, '--mode=eval', status=2, **pruning).err
  # The same model, rounded by an export, is not another.
  launch('full', _EXPORTABLE, '--mode=export', '--output=model', '--output_dtype=bfloat16')
  imported('model', KEEP_EXPERTS=_PRUNING['KEEP_EXPERTS'], NUM_EXPERTS=3)


def test_a_trained_job_runs_with_another_top_k_only_if_asked():
  launch('full', _EXPORTABLE, NUM_TRAIN_STEPS=3, EXPERTS_PER_TOKEN=3)
  assert 'another model' in launch('full', _EXPORTABLE, '--mode=eval', status=2).err
  assert 'another model' in launch('full', _EXPORTABLE, status=2, EXPERTS_PER_TOKEN=1).err

  got = result_of('full', _EXPORTABLE, '--mode=eval', EXPERTS_PER_TOKEN=1)['eval_loss']
  built_so = result_of('new', _EXPORTABLE, '--mode=eval', INIT_FROM='full', EXPERTS_PER_TOKEN=1)
  assert got == built_so['eval_loss'] != metrics('full')[-1]['eval_loss']
  asking = ['--job_log_dir=full', '--fdl.EXPERTS_PER_TOKEN=1']
  assert main.main([*asking, '--mode=score', '--input=eval.jsonl', '--output=scores.npz']) == 0
  assert np.load('scores.npz')['routed_experts'].shape[-1] == 1
  decoding = ['--mode=decode', '--prompt=a', '--output=out.jsonl', '--fdl.MAX_DECODE_STEPS=2']
  assert main.main([*asking, *decoding]) == 0
  assert np.shape(read('out.jsonl')['routed_experts'])[-1] == 1
  assert main.main([*asking, '--mode=export', '--output=model']) == 0
  assert read_config(pathlib.Path('model'))['num_experts_per_tok'] == 1
  loaded = saved_model.load('full', {'EXPERTS_PER_TOKEN': 4})
  assert loaded.score(np.array([[3, 4]])).routed_experts.shape[-1] == 4


def test_two_processes_measure_and_prune_as_one_does(start_two):
  expected, mesh = measured_job(), {'ICI_MESH_SHAPE': {'expert': 2}, 'MOE_DISPATCH': 'ring'}
  pathlib.Path(file := _PRUNING['KEEP_EXPERTS']).unlink()
  for process in start_two('full', '--mode=experts', '--input=train.jsonl', **mesh):
    assert (ended := process.ended()).status == 0, ended.err
  assert (read(file)['load'], read(file)['tokens']) == (expected['load'], expected['tokens'])
  pruning = _PRUNING | {'NUM_EXPERTS': 2}
  for process in start_two('pruned', '--mode=eval', '--json=two.json', **pruning, **mesh):
    assert (ended := process.ended()).status == 0, ended.err
  assert read('two.json') == pytest.approx(result_of('pruned', '--mode=eval', **pruning), rel=1e-5)
