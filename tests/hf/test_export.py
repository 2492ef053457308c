"""What `export` writes, and what it refuses to."""

import json
import socket
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest

from paxml_moe.data import tokenizers
from paxml_moe.errors import UserError
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.hf import transfer
from paxml_moe.hf.export import Export
from paxml_moe.launcher.main import main
from paxml_moe.training.loop import trainer
from tests.data import chats
from tests.experiments import harness
from tests.experiments.harness import FIXTURES, assert_same_arrays, job_of
from tests.jobs.harness import launch

_BLOCKS = 'task.model.stack_tpl.stage_tpls[*].block_tpls[*]'


def test_an_experiment_comes_back_with_its_weights_and_tokenizer(tmp_path):
  run = harness.Run('Quickstart', NUM_LAYERS=2)
  run.export(tmp_path)
  back = harness.imported(tmp_path)
  assert_same_arrays(back.weights, run.weights)
  text, tokenizer = 'naïve </s> ✓\n', tokenizers.load(back.job.train_input.tokenizer)
  ids = tokenizer.encode_document(text)
  np.testing.assert_array_equal(ids, tokenizers.load('bytes').encode_document(text))
  assert tokenizer.decode(ids) == text
  assert back.job.task.decode.stop_tokens == [1]


def test_a_base_model_tuned_on_chats_is_exported_with_the_end_of_a_turn_in_both_configs(tmp_path):
  tokenizer = chats.write_tokenizer(folder=tmp_path / 'chat')
  config = harness.read_config(FIXTURES / 'llama') | {'vocab_size': 272}
  (tmp_path / 'base.json').write_text(json.dumps(config))
  run = harness.imported(tmp_path / 'base.json', TOKENIZER=tokenizer)
  run.export(tmp_path / 'out')
  stops = [config['eos_token_id'], *(256 + chats.SPECIAL.index(s) for s in ('<|eos|>', '<|end|>'))]
  assert run.job.task.decode.stop_tokens == stops
  for name in ('config.json', 'generation_config.json'):
    assert json.loads((tmp_path / 'out' / name).read_text())['eos_token_id'] == stops


@pytest.mark.parametrize('family', ['deepseek_v2', 'deepseek_v4', 'gemma4_text', 'qwen3'])
def test_a_family_that_needs_bos_follows_its_tokenizers_config(family, tmp_path):
  name = chats.write_tokenizer(folder=tmp_path, bos_token='<|done|>', add_bos_token=True)
  data = job_of('HuggingFace', HF_MODEL=str(FIXTURES / family), TOKENIZER=name).train_input
  assert data.load_tokenizer().adds_bos == (family != 'qwen3')
  assert not data.continuing({'lanes': {}}).load_tokenizer().adds_bos  # A run of release 0.1.0.


@pytest.mark.slow
@pytest.mark.parametrize('family', harness.FAMILIES)
def test_auto_tokenizer_gives_the_ids_that_the_model_was_trained_on(
  family, oracle, tmp_path, monkeypatch
):
  monkeypatch.setattr(oracle.transformers.dynamic_module_utils, 'HF_MODULES_CACHE', str(tmp_path))
  config = harness.read_config(FIXTURES / family) | {'vocab_size': 272}
  (tmp_path / 'model.json').write_text(json.dumps(config))
  harness.imported(tmp_path / 'model.json').export(tmp_path / 'out')
  text = 'nai\u0308ve 12 ✓\n'  # Qwen's tokenizer would compose the accent.
  for trusts in (None, True):
    theirs = oracle.transformers.AutoTokenizer.from_pretrained(
      tmp_path / 'out', trust_remote_code=trusts
    )
    assert theirs(text)['input_ids'] == tokenizers.load('bytes').encode(text).tolist()


def test_trained_weights_are_rounded_only_on_request(tmp_path):
  run = harness.imported(FIXTURES / 'deepseek_v3')
  for dtype, expected in [(None, np.float32), ('bfloat16', ml_dtypes.bfloat16)]:
    folder = tmp_path / str(dtype)
    run.export(folder, trained=True, dtype=dtype)
    assert harness.read_config(folder)['dtype'] == np.dtype(expected).name
    for name, tensor in harness.read_tensors(folder).items():
      assert tensor.dtype == (np.float32 if 'correction_bias' in name else expected)


def test_the_launcher_exports_and_never_overwrites(tmp_path, capsys):
  flags = ['--exp=HuggingFace', '--mode=export', f'--fdl.HF_MODEL={FIXTURES}/mistral']
  flags += [f'--job_log_dir={tmp_path}/job', f'--output={tmp_path}/out']
  assert main(flags) == 0
  assert_same_arrays(*map(harness.read_tensors, (tmp_path / 'out', FIXTURES / 'mistral')))
  assert main(flags) == 2
  assert 'already exists' in capsys.readouterr().err


@pytest.mark.parametrize(
  ('experiment', 'settings', 'message'),
  [
    ('Mistral7B', {'MHC_EXPANSION_RATE': 4}, 'no mHC'),
    ('SmolLM2', {'SLIDING_WINDOW': 4}, r'SLIDING_WINDOW=4\. .*window: 4 -> None'),
    ('SmolLM2', {'task.model.head_tpl.logit_cap': 5.0}, 'logit_cap'),
    ('Mixtral8x7B', {f'{_BLOCKS}.ffn_tpl.router_tpl.scoring': 'sigmoid'}, 'scoring'),
    ('Qwen35Dense', {'SHARED_EXPERTS': 1}, 'Parallel'),
    ('Qwen3Next80B', {'SHARED_EXPERTS': 0}, 'SHARED_EXPERTS'),
    ('Qwen3CustomMoe30B', {}, 'Chain'),
    ('EnvyTest', {}, 'cannot be exported'),
  ],
)
def test_a_model_that_its_config_would_not_describe_is_refused(
  experiment, settings, message, tmp_path
):
  with pytest.raises(UserError, match=message):
    Export(job_of(experiment, mini=True, **settings), str(tmp_path))


@pytest.mark.parametrize(
  ('family', 'settings', 'named'),
  [
    ('mistral', {'UPCYCLE_EXPERTS': 4, 'FFN_PATTERN': '[dense,moe]'}, 'express FFN_PATTERN='),
    ('llama', {'SLIDING_WINDOW': 4}, 'SLIDING_WINDOW=4'),
    ('mistral', {'UPCYCLE_EXPERTS': 4}, None),
  ],
)
def test_a_run_that_could_not_be_exported_is_told_so_before_it_trains(
  family, settings, named, tmp_path, monkeypatch
):
  def stop(*_, **__):
    raise UserError('Training would start here.')

  monkeypatch.setattr(trainer, 'train', stop)
  knobs = {'HF_MODEL': FIXTURES / family, 'TRAIN_DATA': 'synthetic', **settings}
  lines = launch(tmp_path, '--exp=HuggingFace', status=2, **knobs).err.splitlines()
  assert 'would start here' in lines[-1]
  told = [line for line in lines if '--mode=export will refuse' in line]
  assert [named in line for line in told] == [True] * bool(named)


def test_how_a_model_is_run_does_not_stand_in_the_way(tmp_path):
  settings = {'USE_REPEATED_LAYER': False, 'DELTA_CHUNK_SIZE': 4, 'MOE_DISPATCH': 'dense'}
  assert Export(job_of('Qwen3Next80B', **settings), str(tmp_path)).format.model_type == 'qwen3_next'
  assert Export(job_of(MoeTransformer), str(tmp_path)).format.model_type == 'mixtral'


@pytest.mark.slow
def test_the_product_imports_neither_torch_nor_transformers(tmp_path):
  flags = ['--exp=HuggingFace', '--mode=export', f'--fdl.HF_MODEL={FIXTURES}/llama']
  flags += [f'--job_log_dir={tmp_path}/job', f'--output={tmp_path}/out']
  script = (
    'import sys; sys.modules.update(torch=None, transformers=None)\n'
    f'from paxml_moe.launcher.main import main; sys.exit(main({json.dumps(flags)}))'
  )
  subprocess.run([sys.executable, '-c', script], cwd=FIXTURES.parents[2], check=True, timeout=300)


@pytest.mark.slow
def test_two_processes_import_and_export_the_same_tensors(tmp_path):
  with socket.create_server(('127.0.0.1', 0)) as free:
    port = free.getsockname()[1]
  command = [sys.executable, '-m', 'paxml_moe', '--exp=HuggingFace', '--mode=export']
  command += [f'--fdl.HF_MODEL={FIXTURES}/qwen3_moe', '--fdl.ICI_MESH_SHAPE={fsdp:2,expert:2}']
  command += [f'--job_log_dir={tmp_path}/job', f'--output={tmp_path}/out', '--cpu_devices=2']
  command += [f'--server_addr=127.0.0.1:{port}', '--num_hosts=2']
  hosts = [subprocess.Popen([*command, f'--host_idx={i}'], cwd=FIXTURES.parents[2]) for i in (0, 1)]
  try:
    assert [host.wait(300) for host in hosts] == [0, 0]
  finally:
    for host in hosts:
      host.kill()
  assert_same_arrays(*map(harness.read_tensors, (tmp_path / 'out', FIXTURES / 'qwen3_moe')))


@pytest.mark.parametrize('kind', [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_no_device_gathers_more_of_a_layer_than_the_experts_that_are_asked_for(kind):
  mesh = jax.make_mesh((4, 2), ('expert', 'fsdp'), (kind, kind))
  values = np.random.default_rng(0).normal(size=(3, 64, 32, 32)).astype(np.float32)
  values[1, 17, 0, 0] = -0.0
  sharding = jax.sharding.NamedSharding(mesh, jax.P(None, 'expert', 'fsdp'))
  arguments = jax.device_put(values, sharding), (1, np.array([17, 18]))
  pick = transfer.picker(mesh)
  assert np.asarray(pick(*arguments)).tobytes() == values[1, 17:19].tobytes()
  memory = pick.lower(*arguments).compile().memory_analysis()
  assert memory.temp_size_in_bytes + memory.output_size_in_bytes < values[1].nbytes / 4


def test_a_published_model_and_its_adapters_take_another_chat_template(tmp_path):
  (template := tmp_path / 'chatml.jinja').write_text(chats.CHATML)
  knobs = {'TOKENIZER': 'bytes', 'VOCAB_SIZE': 264, 'HF_WEIGHTS': False, 'LORA_RANK': 2}
  run = harness.imported(FIXTURES / 'llama', CHAT_TEMPLATE=str(template), **knobs)
  Export(run.job, str(out := tmp_path / 'out')).write_adapter(run.program.blueprint, run.weights)
  assert (out / 'chat_template.jinja').read_text().endswith(chats.CHATML)
  assert json.loads((out / 'generation_config.json').read_text())['eos_token_id'] == [1, 260]
