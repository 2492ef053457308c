import jax
import numpy as np

from paxml_moe.kernels.hashing import xor_hash


def test_words_of_32_bits_give_the_hash_of_64_bit_integers():
  """Also where a product carries between the words, overflows, or is negative."""
  rng = np.random.default_rng(0)
  edges = [0, 1, 0xFFFF, 0x10000, 248_319, 2**31 - 1]
  ids = np.concatenate([rng.choice(edges, (3, 200)), rng.integers(0, 2**31, (3, 200))], 1)
  moduli = np.array([1, 2, 23, 20_000_003, 2**31 - 1])
  extremes = np.array([[2**63 - 1, 2**32 - 1, 2**32], [-1, -(2**63), 2**31]])
  ours = jax.jit(xor_hash)
  for multipliers in [*extremes, *rng.integers(-(2**63), 2**63, (4, 3))]:
    expected = np.bitwise_xor.reduce(ids * multipliers[:, None])[:, None] % moduli
    words = multipliers.astype('<i8').view('<i4').reshape(3, 2)
    found = ours(list(ids.astype(np.int32)), words, moduli.astype(np.int32))
    np.testing.assert_array_equal(found, expected)
