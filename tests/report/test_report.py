import base64
import io
import json
import re
import shutil
import subprocess

import numpy as np
import pytest

import paxml_moe
from paxml_moe import report as reports
from paxml_moe.errors import UserError
from tests.report.jobs import Page, write_rows, write_run

HOSTILE = '<img src=x onerror="document.title=1"> & {{ 7 * 7 }} é'


def write_job(folder, losses, prompt='x', loads=None):
  folder.mkdir(parents=True)
  rows = [
    {'step': step, 'loss': loss, 'tokens_per_second_per_device': 100.0}
    for step, loss in enumerate(losses, 1)
  ]
  (folder / 'metrics.jsonl').write_text(''.join(f'{json.dumps(row)}\n' for row in rows) + '{"st')
  (folder / 'model_params.txt').write_text(f'SEED : 0\nSAMPLE_PROMPT : {prompt}\n', 'utf-8')
  lines = (json.dumps({'step': step, 'expert_load': load}) for step, load in (loads or {}).items())
  (folder / 'layer_metrics.jsonl').write_text(''.join(f'{line}\n' for line in lines))


@pytest.fixture
def report(launch, tmp_path):
  loads = {
    1: {'0': [0, 4, 4, 4], '2': [3, 3, 3, 3]},
    95: {'0': [6, 0, 6, 0], '2': [3, 3, 3, 3]},
    100: {'0': [6, 1, 5, 0], '2': [3, 3, 3, 3]},
  }
  write_job(tmp_path / 'grid/a', [5 - step / 50 for step in range(100)], HOSTILE, loads)
  write_job(tmp_path / 'grid/<b>&', [4.0, None, 3.0])
  status, result, _ = launch('--mode=report', 'grid', '--output=out/page.html', exp=None)
  assert status == 0
  return result, tmp_path / 'out/page.html'


def test_a_report_has_curves_differences_and_dead_experts(report):
  result, path = report
  page = Page(path.read_text('utf-8'))
  assert [(row['name'], row['step'], row['dead_experts']) for row in result] == [
    ('<b>&', 3, 0),
    ('a', 100, 1),
  ]
  assert [len(line['points'].split()) for line in page.all('polyline')] == [2, 100, 3, 100]
  heights = [float(point.split(',')[1]) for point in page.all('polyline')[1]['points'].split()]
  assert heights == sorted(heights) and heights[0] < heights[-1]  # A falling loss goes down.
  assert 'SAMPLE_PROMPT' in page.texts and 'SEED' not in page.texts
  assert len(page.all('rect')) == 8
  assert [text for text in page.texts if text.endswith(': dead')] == ['layer 0, expert 3: dead']


def test_users_text_stays_text_and_nothing_is_fetched(report):
  page = Page(report[1].read_text('utf-8'))
  assert HOSTILE in page.texts and '<b>&' in page.texts
  assert not {tag for tag, _ in page.tags} & {'img', 'script', 'link', 'b'}
  assert not [tag for tag, attributes in page.tags if attributes.keys() & {'src', 'href'}]


@pytest.mark.parametrize('losses', [[], [None], [2.0], [2.0] * 5000], ids=len)
def test_a_run_of_any_length_gives_a_small_page(launch, tmp_path, losses):
  write_job(tmp_path / 'job', losses)
  assert launch('--mode=report', '--job_log_dir=job', exp=None)[0] == 0
  assert (tmp_path / 'report.html').stat().st_size < 20_000


def test_a_folder_with_no_run_is_an_error(launch, tmp_path):
  (tmp_path / 'metrics.jsonl').write_text('{"iteration": 1}\n')
  status, _, printed = launch('--mode=report', '.', exp=None)
  assert status == 2 and 'no line has a step' in printed
  status, _, printed = launch('--mode=report', 'nothing*', exp=None)
  assert status == 2 and 'nothing* is no job folder' in printed


def page_of(*places):
  return Page(reports.write(places, places[0].parent / 'page.html').html)


def steady(steps, first=1, **fields):
  return [
    {'step': step, 'loss': 5 - step / 50, 'step_seconds': 2.0, 'learning_rate': 0.01}
    | {'tokens_seen': 1000 * step, 'flops_seen': 1e9 * step}
    | fields
    for step in range(first, steps + 1)
  ]


def test_each_axis_puts_a_run_where_its_ticks_say(tmp_path):
  page = page_of(write_rows(tmp_path / 'a', steady(100)))
  for axis, tick in ('steps', '40'), ('tokens', '40k'), ('seconds', '2'), ('flops', '3e10'):
    step = {'seconds': 60, 'flops': 30}.get(axis, 40)
    for chart in 'Training loss', 'Learning rate':
      assert page.lines[axis, chart, 'a'][step - 1, 0] == page.ticks[axis, chart][tick]
  assert 'minutes of training' in page.texts


def write_earlier_job(folder, changes=''):
  """Release 0.2.0's log of 10 steps on 2 devices, at 6e6 FLOPs a token. The batch size doubles."""
  tokens = [(4 if step <= 4 else 8) * 16 for step in range(1, 11)]
  rows = [
    {'step': step, 'loss': 2.0, 'step_seconds': step, 'tokens_per_second_per_device': rate}
    | {'tflops_per_second_per_device': rate * 6e6 / 1e12}
    for step, rate in ((step, count / step / 2) for step, count in enumerate(tokens, 1))
  ]
  write_rows(folder, rows, {'datasets[0].batch_size': 8, 'datasets[0].seq_len': 16})
  entry = 'After step 4:\n  GLOBAL_BATCH_SIZE: 4 -> 8\n  datasets[0].batch_size: 4 -> 8\n'
  (folder / 'config_changes.txt').write_text(entry + changes)
  return sum(tokens)


def test_the_tokens_and_flops_of_an_earlier_release_are_derived(tmp_path):
  tokens = write_earlier_job(tmp_path / 'old')
  (run,) = reports.write(tmp_path / 'old', tmp_path / 'page.html').runs
  assert (run['tokens_seen'], run['flops_seen']) == (tokens, pytest.approx(6e6 * tokens))
  assert run['parameters'] is None


def test_a_run_whose_tokens_are_not_known_is_said_to_be_left_off(tmp_path):
  write_earlier_job(tmp_path / 'old', 'After step 8:\n  datasets[0].batch_size: 8 -> 2\n')
  page = page_of(tmp_path / 'old', write_rows(tmp_path / 'new', steady(10)))
  assert {axis for axis, _, run in page.lines if run == 'old'} == {'steps', 'seconds'}
  assert page.says('record their tokens: old.') and page.says('record their FLOPs: old.')


@pytest.fixture
def tree(tmp_path):
  trunk = write_rows(tmp_path / 'moved', steady(40))
  (trunk / 'run_id.txt').write_text('abc\n')
  branch = write_rows(tmp_path / 'cooled', steady(20) + steady(30, first=21, loss=3.0))
  (branch / 'trunk.json').write_text(json.dumps({'job': '/gone', 'run_id': 'abc', 'step': 20}))
  return trunk, branch


@pytest.mark.parametrize('axis', ['steps', 'tokens', 'flops', 'seconds'])
def test_a_branch_starts_on_its_trunk_or_else_is_drawn_whole(tree, axis):
  both, alone = page_of(*tree), page_of(tree[1])
  trunk, branch = (both.lines[axis, 'Training loss', name] for name in ('moved', 'cooled'))
  assert branch[:, 0].tolist() == trunk[19:30, 0].tolist() and branch[0, 1] == trunk[19, 1]
  whole = alone.lines[key := (axis, 'Training loss', 'cooled')]
  assert len(whole) == 30 and alone.forks[key] == whole[19].tolist()
  assert both.says('from step 20 of moved') and alone.says('from step 20 of /gone')


def test_a_branch_is_not_attached_to_a_trunk_that_was_trained_again(tree, tmp_path):
  retrained = write_rows(tmp_path / 'again', steady(10) + steady(40, first=11, loss=4.0))
  (retrained / 'run_id.txt').write_text('abc\n')
  assert len(page_of(retrained, tree[1]).lines['steps', 'Training loss', 'cooled']) == 30


def write_experts(folder, data, load, step=None):
  (folder / 'experts').mkdir(parents=True, exist_ok=True)
  weight = [[0.25 if share else None for share in layer] for layer in load]
  saved = {'data': data, 'step': step, 'tokens': 1000, 'layers': list(range(3, 3 + len(load)))}
  file = folder / 'experts' / f'{len(list(folder.glob("experts/*")))}.json'
  file.write_text(json.dumps(saved | {'load': load, 'weight': weight}))
  return file


def test_a_model_that_was_never_trained_shows_which_experts_prefer_which_data(tmp_path):
  model = tmp_path / 'runs/published'
  write_experts(model, 'code', [[0.5, 0.5, 0, 0], [0.6, 0.4]])
  write_experts(model, HOSTILE, [[0, 0.5, 0.5, 0], [0.2, 0.8]])
  write_experts(model, 'later', [[1, 0, 0, 0], [1, 0]], step=7)  # Another model, so not compared.
  page = page_of(tmp_path / 'runs')
  legend = [re.findall(r'#\w+', span['style'])[0] for span in page.all('span') if 'style' in span]
  assert [cell.get('fill') for cell in page.all('rect')[:4]] == [
    legend[0],
    '#f0f0ec',
    legend[1],
    None,
  ]
  assert len(page.all('rect')) == 4 * 6 and not page.all('img')
  assert f'layer 4, expert 0: 75% code, 25% {HOSTILE}' in page.texts
  assert 'layer 4, expert 1: 40.0% of the choices, 0.80 mean loads, mean weight 0.250' in page.texts
  assert [text for text in page.texts if 'against' in text] == [
    'layer 3, expert 0: 50.0% against 0.0%',
    'layer 4, expert 0: 60.0% against 20.0%',
    'layer 3, expert 2: 50.0% against 0.0%',
    'layer 4, expert 1: 80.0% against 40.0%',
  ]


def test_a_run_called_experts_is_a_run_and_a_damaged_record_is_an_error(tmp_path):
  write_run(tmp_path / 'runs/experts', 1, 2.0)
  assert [run['name'] for run in reports.write(tmp_path / 'runs', tmp_path / 'a.html').runs] == [
    'experts'
  ]
  write_experts(tmp_path / 'model', 'code', [[1.0]]).write_text('{"layers": [0]')
  with pytest.raises(UserError, match=r'0\.json is not a record of expert use'):
    page_of(tmp_path / 'model')


def test_large_maps_become_images_with_the_same_colours(tmp_path):
  from matplotlib import image

  load = np.full((60, 384), 1 / 384)
  load[2, 5], load[2, 6] = 0, 2 / 384
  write_experts(tmp_path / 'model', 'code', load.tolist())
  (found,) = page_of(tmp_path / 'model').all('image')
  pixels = 255 * image.imread(io.BytesIO(base64.b64decode(found['href'].partition(',')[2])))
  assert pixels.shape == (60, 384, 3)
  np.testing.assert_allclose(pixels[2, 4:7], [(240, 240, 236), (17,) * 3, (240, 160, 70)], atol=8)


def test_python_writes_the_page_of_the_mode_and_a_notebook_shows_it(report, tmp_path):
  class Run:
    def __fspath__(self):
      return 'grid'

  result, path = report
  written = reports.write([Run()])
  assert (written.path, written.runs) == (str(tmp_path / 'report.html'), result)
  assert (tmp_path / 'report.html').read_bytes() == path.read_bytes()
  ((tag, frame),) = Page(written._repr_html_()).tags
  assert tag == 'iframe' and 'sandbox' in frame and frame['srcdoc'] == written.html


def test_the_report_needs_no_import_of_its_own(monkeypatch):
  monkeypatch.delattr(paxml_moe, 'report')
  assert paxml_moe.report is reports


@pytest.mark.parametrize(
  'arguments', [[[]], ['nothing'], ['a', 'a/metrics.jsonl'], ['a', None, 'OPTIMISER']], ids=str
)
def test_a_mistake_in_python_names_no_flag_and_writes_nothing(tmp_path, monkeypatch, arguments):
  monkeypatch.chdir(tmp_path)
  before = (write_run(tmp_path / 'a', 1, 2.0) / 'metrics.jsonl').read_text()
  with pytest.raises(UserError) as error:
    reports.write(*arguments)
  assert '--' not in str(error.value) and not (tmp_path / 'report.html').exists()
  assert (tmp_path / 'a/metrics.jsonl').read_text() == before


@pytest.mark.slow
def test_a_hundred_runs_give_a_page_of_bounded_size(tmp_path):
  for number in range(100):
    write_rows(tmp_path / f'runs/{number}', steady(2000))
  assert len(reports.write(tmp_path / 'runs', tmp_path / 'page.html').html) < 600_000


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which('chromium'), reason='needs chromium')
def test_a_browser_reads_the_page_as_it_was_meant(report, tmp_path):
  quiet = ('gpu', 'quic', 'background-networking', 'component-update', 'sync')
  command = ['chromium', '--headless', '--no-sandbox', '--no-first-run', '--dump-dom']
  command += [*(f'--disable-{name}' for name in quiet), f'--user-data-dir={tmp_path / "profile"}']
  shown = subprocess.run([*command, report[1].as_uri()], capture_output=True, check=True)
  page = Page(shown.stdout.decode())
  assert HOSTILE in page.texts and not page.all('img') and len(page.all('rect')) == 8
