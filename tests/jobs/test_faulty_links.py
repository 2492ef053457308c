"""Real processes whose collectives are wrong or hang."""

import os
import re

import pytest

from tests.jobs import harness

pytestmark = pytest.mark.slow
FAULTY = f'--exp={harness.HERE / "faulty_links.py"}:Faulty'


def test_a_process_whose_devices_hang_still_exits(start):
  variables = {'PLANTED': 'hang', 'PAXML_MOE_COLLECTIVE_SECONDS': '5'}
  process = start(harness.arguments('job', FAULTY, '--cpu_devices=2'), env=os.environ | variables)
  ended = process.ended()
  assert ended.status == 1 and 'The reduce-scatter over fsdp hangs' in ended.err


@pytest.mark.parametrize(
  ('planted', 'message'),
  [
    ('wrong', r'The reduce-scatter over fsdp gives wrong values on device \d+ \(in process 1\)'),
    ('hang', r'The reduce-scatter over fsdp hangs: .* 10 s \(in process 0, 1\)'),
    ('no network', r'The first all-gather among the processes hangs.*network between the hosts'),
  ],
)
def test_a_fault_in_one_of_two_processes_stops_both(start_two, planted, message):
  limit = {'PAXML_MOE_COLLECTIVE_SECONDS': '10'}
  for process in start_two('job', FAULTY, variables=(limit, limit | {'PLANTED': planted})):
    ended = process.ended()
    assert ended.status == 1 and re.search(message, ended.err), ended.err


def test_a_process_that_is_refused_before_the_first_collective_ends_the_other(start_two):
  first, second = start_two('job', only_second=['--fdl.TOPOLOGY=h100-8'])
  assert second.ended().status == 2 and first.ended().status != 0
