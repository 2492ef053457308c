"""What the benchmark of decoding measures."""

from benchmarks import generation
from benchmarks.gpu import workloads


def test_a_tokens_time_leaves_out_the_prompt_and_lengths_vary_tenfold(monkeypatch):
  stream, calls = generation.Sampler.stream, []

  def noting(sampler, weights, requests):
    calls.append(lengths := [])
    for sample in stream(sampler, weights, requests):
      lengths += [len(sample.new_ids)] * int(sample.is_done)
      yield sample

  monkeypatch.setattr(generation.Sampler, 'stream', noting)
  monkeypatch.setattr(generation, 'seconds_of', lambda call: call() and 100 + 2 * max(calls[-1]))
  config = workloads.config_of('granite', toy=True) | {'num_hidden_layers': 1}
  case = generation.time_case('decode', config, generation.Shape(4, 4, 24))
  assert (case['token_seconds'], case['first_token_seconds']) == (2, 102)
  assert calls[0] == [20] * 4 and (len(calls[-1]), min(calls[-1]), max(calls[-1])) == (32, 2, 20)
  assert case['varied_tokens_per_second'] == sum(calls[-1]) / 140
  assert 0.85 <= case['live_share'] < 1
