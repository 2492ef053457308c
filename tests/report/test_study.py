"""Which runs a report fits together, and which it leaves out."""

import json

import pytest

from paxml_moe import report
from paxml_moe.config.job import Job, Overrides
from paxml_moe.experiments.quickstart import Quickstart
from tests.report.jobs import FLOPS, MOE, Page, write_run

SIZES = (1, 10, 100)
_MOE = 'MoE (2 of 8 experts)'


def planted(compute):
  return 3 * compute**-0.1


@pytest.fixture
def runs(tmp_path):
  for size in SIZES:
    write_run(tmp_path / f'runs/dense{size}', size, planted(size))
  return tmp_path / 'runs'


def write(runs, **options):
  return report.write(runs, runs / 'page.html', **options)


def test_an_moe_that_is_worth_twice_its_compute_has_a_multiplier_of_two(runs, launch):
  for size in SIZES:
    write_run(runs / f'an_moe{size}', size, planted(2 * size), MOE)
  status, rows, _ = launch('--mode=report', 'runs', exp=None)
  fits = write(runs).fits
  assert (
    status == 0 and [row['scaling_law'] for row in rows] == [fits[_MOE]] * 3 + [fits['dense']] * 3
  )
  moe = fits[_MOE]
  assert (moe['baseline'], moe['floor'], moe['exponent']['value']) == (
    'dense',
    None,
    pytest.approx(0.1),
  )
  assert [one['value'] for one in moe['compute_multiplier']] == pytest.approx([2] * 3, rel=1e-5)
  overlap = [moe['compute_multiplier'][end]['loss'] for end in (0, -1)]
  assert overlap == pytest.approx([planted(2), planted(100)])
  gaps = {one['flops'] / FLOPS: one['value'] for one in moe['loss_gap']}
  assert gaps == pytest.approx({size: planted(2 * size) - planted(size) for size in SIZES})
  page = Page(write(runs).html)
  assert len(page.all('polygon')) == 2 and page.says('No floor: it needs 5 budgets')


def test_series_with_nothing_in_common_are_not_compared(runs):
  for size in 1000, 10_000:
    write_run(runs / f'moe{size}', size, planted(size), MOE)
  written = write(runs)
  moe, page = written.fits[_MOE], Page(written.html)
  assert moe['compute_multiplier'] == moe['loss_gap'] == [] and page.says('no loss in common')
  assert moe['exponent']['low'] is None and page.says('No intervals')
  assert len(page.all('polygon')) == 1


def test_seeds_are_repeats_and_the_luckiest_is_not_picked(tmp_path):
  for size in SIZES:
    for seed, luck in enumerate((-0.05, 0.05)):
      settings = {'task.train.seed': seed, 'task.train.save_interval_steps': seed}
      write_run(tmp_path / f'{size}_{seed}', size, planted(size) + luck, settings)
  law = write(tmp_path).fits['dense']
  assert len(law['runs']) == 6 and law['coefficient']['value'] == pytest.approx(planted(10))
  assert law['exponent']['low'] < 0.095 < 0.105 < law['exponent']['high']


@pytest.mark.parametrize(
  ('reason', 'run'),
  [
    ('dense10 has a lower', {'loss': 2.5, 'settings': {'task.train.learner.learning_rate': 9}}),
    ('dense10 has a lower', {'loss': 2.5, 'compute': 9.8}),
    ('dense100 has a lower', {'loss': 90.0, 'compute': 1000}),
    ('same run as dense10', {'loss': planted(10)}),
    ('unfinished, at step 3 of 4', {'rates': (1, 1, 0.1)}),
    ('did not cool down', {'rates': (1, 1, 1, 1)}),
    ('no held-out loss', {'loss': float('nan')}),
    ('trained weights', {'settings': {'task.train.initial_weights': 'CheckpointWeights'}}),
    ('objective', {'settings': {'OBJECTIVE': "'distillation'"}}),
  ],
)
def test_a_run_that_does_not_count_leaves_the_fit_alone_and_is_explained(runs, reason, run):
  before = write(runs).fits
  write_run(runs / 'other', **{'compute': 10, 'loss': 1.0} | run)
  written = write(runs)
  assert written.fits == before and Page(written.html).says(reason)
  assert [row['left_out_of_fit'] for row in written.runs[:3]] == [None] * 3
  assert reason in written.runs[3]['left_out_of_fit']


def test_the_branches_of_a_trunk_count_in_its_place_and_are_known_to_be_related(tmp_path):
  trunk = write_run(tmp_path / 'trunk', 1000, 1.0, rates=(1, 1, 1, 1))
  for size in SIZES:
    fork = {'job': str(trunk), 'run_id': '', 'step': 1}
    (write_run(tmp_path / str(size), size, planted(size)) / 'trunk.json').write_text(
      json.dumps(fork)
    )
  law = write(tmp_path).fits['dense']
  assert law['runs'] == ['1', '10', '100'] and 'share a trunk' in law['notes'][-1]


def test_runs_at_a_constant_rate_are_fitted_among_themselves(tmp_path):
  for size in SIZES:
    write_run(tmp_path / str(size), size, planted(size), rates=(1, 1, 1, 1))
  assert write(tmp_path).fits['dense']['exponent']['value'] == pytest.approx(0.1)


@pytest.mark.parametrize(
  ('what', 'change'),
  [
    ('held-out data', {'facts': {'held_out_data': 'sha256 3'}}),
    ('tokenizer', {'facts': {'tokenizer': '32,000 tokens'}}),
    ('sequence length', {'settings': {'datasets[1].seq_len': 256}}),
    ('text_field', {'settings': {'datasets[1].text_field': "'body'"}}),
  ],
)
def test_losses_that_are_not_comparable_are_fitted_apart_and_not_compared(runs, what, change):
  for size in SIZES:
    write_run(runs / f'other{size}', size, planted(size) ** 2, **change)
  written = write(runs)
  assert [law['exponent']['value'] for law in written.fits.values()] == pytest.approx([0.1, 0.2])
  assert [law['baseline'] for law in written.fits.values()] == [None, None]
  assert Page(written.html).says('not comparable') and Page(written.html).says(f'{what}:')


def test_the_same_data_under_another_path_and_a_deeper_model_stay_in_the_series(runs):
  deeper = {'task.model.stack_tpl.stage_tpls[0].block_tpls[3].mixer_tpl': 'Mamba'}
  moved = {'datasets[1].data': "'/elsewhere'", 'datasets[1].batch_size': 2}
  write_run(runs / 'large', 1000, planted(1000), deeper | moved)
  assert [len(law['runs']) for law in write(runs).fits.values()] == [4]


def test_a_choice_of_design_makes_a_series_unless_knobs_are_named(tmp_path, launch):
  for name, gain in ('AdamW', 1), ('Muon', 3):
    for size in SIZES:
      settings = {'OPTIMIZER': repr(name.lower()), 'task.train.learner.optimizer': name}
      settings |= {'PEAK': size > 10, 'task.model.stack_tpl.scan': size > 1}
      write_run(tmp_path / f'runs/{name}{size}', size, planted(gain * size), settings)
  fits = write(tmp_path / 'runs').fits
  assert list(fits) == ['dense, OPTIMIZER=adamw', 'dense, OPTIMIZER=muon']
  multiplier = fits['dense, OPTIMIZER=muon']['compute_multiplier'][1]
  assert multiplier['value'] == pytest.approx(3, rel=1e-5)
  rows = launch('--mode=report', 'runs', '--series_by=PEAK', exp=None)[1]
  assert rows[0]['scaling_law']['series'] == 'PEAK=False'
  assert rows[0]['scaling_law']['runs'] == ['Muon1', 'Muon10']


def test_real_configs_of_any_width_and_depth_fall_into_their_kinds(tmp_path):
  designs = {
    'dense': {'FFN_PATTERN': ['dense']},
    'MoE (1 of 8 experts), ACTIVATION=gelu': {'ACTIVATION': 'gelu'},
    'MoE (1 of 8 experts), ACTIVATION=silu': {},
    'MoE (2 of 8 experts), model.mup=None': {'EXPERTS_PER_TOKEN': 2},
    'MoE (2 of 8 experts), model.mup=MuP': {'EXPERTS_PER_TOKEN': 2, 'MUP_BASE_DIMS': 32},
  }
  for number, design in enumerate(designs.values()):
    for size, layers in zip(SIZES, (2, 4, 10), strict=True):
      shape = {'NUM_LAYERS': layers, 'MODEL_DIMS': 16 * layers, 'LEARNING_RATE': 0.1 / layers}
      knobs = Overrides.of(design | shape | {'NUM_TRAIN_STEPS': 4})
      settings = Job.create(Quickstart, knobs, num_devices=1).settings()
      write_run(tmp_path / f'{number}_{size}', size, planted(size), settings)
  assert {name: law['runs'] for name, law in write(tmp_path).fits.items()} == {
    name: [f'{number}_{size}' for size in SIZES] for number, name in enumerate(designs)
  }


def test_a_field_that_is_unlisted_at_its_default_is_a_choice_too(runs):
  for size in SIZES:
    mup = {'task.model.mup': 'MuP', 'task.model.mup.base_tpl': 'None' if size == 1 else 'Lm'}
    write_run(runs / f'mup{size}', size, planted(2 * size), mup)
  assert list(write(runs).fits) == ['dense, model.mup=None', 'dense, model.mup=MuP']


def test_a_grid_of_rates_at_one_size_is_no_scaling_study(tmp_path):
  for rate in 1, 2:
    write_run(tmp_path / str(rate), 1, 2 + rate, {'task.train.learner.learning_rate': rate})
  written = write(tmp_path)
  assert not written.fits and not Page(written.html).says('Scaling')


@pytest.mark.slow
def test_real_runs_record_what_a_study_needs(launch, tmp_path):
  common = '--fdl.EVAL_DATA=synthetic', "--fdl.ICI_MESH_SHAPE={'fsdp': 8}"
  for name, seed, steps in ('a', 0, 4), ('b', 1, 4), ('c', 0, 30), ('d', 0, 60):
    own = f'--fdl.SEED={seed}', f'--fdl.NUM_TRAIN_STEPS={steps}', f'--job_log_dir=runs/{name}'
    status, _, printed = launch(*common, *own)
    assert status == 0, printed
  branch = '--branch_from=runs/a', '--job_log_dir=cooled', '--fdl.NUM_TRAIN_STEPS=8'
  assert launch(*branch, exp=None)[0] == 0
  lines = Page(report.write(['runs/a', 'cooled']).html).lines
  trunk, own = (lines['seconds', 'Training loss', name] for name in ('runs/a', 'cooled'))
  assert len(own) == 5 and own[0].tolist() == trunk[-1].tolist()
  described = launch('--mode=describe', *common)[1]
  written = write(tmp_path / 'runs')
  (law,) = written.fits.values()
  assert law['runs'] == ['a', 'b', 'c', 'd'] and law['series'].startswith('MoE (')
  for count in 'parameters', 'active_parameters':
    assert written.runs[0][count] == described[count]
  # Without the totals, as an earlier release logs its steps, the same ones are derived.
  log = tmp_path / 'runs/c/metrics.jsonl'
  rows = [json.loads(line) for line in log.read_text().splitlines()]
  older = ({name: row[name] for name in row if not name.endswith('_seen')} for row in rows)
  log.write_text(''.join(f'{json.dumps(row)}\n' for row in older))
  derived = write(tmp_path / 'runs').runs[2]
  for total in 'tokens_seen', 'flops_seen':
    assert derived[total] == pytest.approx(written.runs[2][total], rel=1e-9)
