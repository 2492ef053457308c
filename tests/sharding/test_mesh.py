import ast
import re

import jax
import pytest

from paxml_moe.errors import UserError
from paxml_moe.sharding.mesh import MeshLayout
from tests import tiny


def test_paxs_list_means_data_fsdp_tensor():
  sizes = MeshLayout([2, -1, 4]).sizes(32)
  assert sizes == {'data': 2, 'fsdp': 4, 'expert': 1, 'context': 1, 'tensor': 4}


def test_an_axis_across_slices_keeps_each_slice_together():
  mesh = MeshLayout({'fsdp': 2, 'tensor': 2}, {'fsdp': 2}).build(jax.devices())
  assert mesh.device_ids.reshape(4, 2).tolist() == [[0, 1], [2, 3], [4, 5], [6, 7]]


@pytest.mark.parametrize(
  ('settings', 'message'),
  [
    ({'ICI_MESH_SHAPE': {'tensor': 8}}, 'the number of heads: 4 is no multiple of tensor=8'),
    ({'ICI_MESH_SHAPE': {'expert': 4}, 'NUM_EXPERTS': 6}, 'experts: 6 is no multiple of expert=4'),
    ({'ICI_MESH_SHAPE': {'context': 4}, 'MAX_SEQ_LEN': 18}, '18 is no multiple of context=4'),
    ({'ICI_MESH_SHAPE': {'fsdp': 8}, 'GRADIENT_ACCUMULATION_STEPS': 4}, 'microbatches: 4 is no'),
  ],
)
def test_a_mesh_that_does_not_divide_names_the_size_and_offers_meshes_that_work(settings, message):
  with pytest.raises(UserError, match=message) as caught:
    tiny.program_of(**settings)
  offer = ast.literal_eval(re.search(r'ICI_MESH_SHAPE="(.*)"', str(caught.value))[1])
  program = tiny.program_of(**settings | {'ICI_MESH_SHAPE': offer})
  program.trace()


@pytest.mark.parametrize(
  ('shape', 'message'),
  [
    ({'fdsp': 8}, 'Did you mean fsdp'),
    ({'fsdp': -1, 'data': -1}, 'Only one axis'),
    ({'fsdp': 0}, 'positive or -1'),
    ([2, 4], 'replica, data, mdl'),
    ({'fsdp': 4}, 'needs 4 devices, but there are 8'),
  ],
)
def test_a_malformed_mesh_is_an_error(shape, message):
  with pytest.raises(UserError, match=message):
    MeshLayout(shape).sizes(8)
