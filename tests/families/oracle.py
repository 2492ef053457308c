"""Tiny transformers models in which no default hides a mistake. Needs torch."""

import copy

import numpy as np
import torch
import transformers


def random_model(config, seed=0, auto_class=transformers.AutoModelForCausalLM):
  """A float32 model whose every scale and bias is random, and whose values fit bfloat16."""
  fields = copy.deepcopy(config)
  model = auto_class.from_config(
    transformers.AutoConfig.for_model(fields.pop('model_type'), **fields), dtype=torch.float32
  )
  generator = torch.Generator().manual_seed(seed)
  for name, tensor in model.state_dict().items():
    if name.endswith('tid2eid'):  # Distinct experts for each token.
      lots = torch.rand(len(tensor), model.config.n_routed_experts, generator=generator)
      tensor.copy_(lots.topk(tensor.shape[1]).indices)
    if not tensor.is_floating_point():
      continue
    noise = torch.randn(tensor.shape, generator=generator)
    if name.endswith(('bias', 'A_log')):
      values = 0.3 * noise - 2 * name.endswith('A_log')  # A state that is slow to decay.
    elif tensor.ndim < 2:
      values = (tensor == 1).float() + 0.2 * noise
    else:
      values = noise * tensor.shape[-1] ** -0.5
    tensor.copy_(values.bfloat16())
  return model.eval()


def load(folder):
  """Fails if transformers has to make up a weight, or to leave one out."""
  model, report = transformers.AutoModelForCausalLM.from_pretrained(
    folder, dtype=torch.float32, output_loading_info=True
  )
  assert not any(report.values()), report
  return model.eval()


@torch.no_grad()
def logprobs(model, input_ids, segment_ids):
  """As `score` gives them, [B, T-1], from each document run alone."""
  result = np.zeros((len(input_ids), input_ids.shape[1] - 1), np.float32)
  for row, (ids, segments) in enumerate(zip(input_ids, segment_ids, strict=True)):
    for segment in set(segments) - {0}:
      places = np.flatnonzero(segments == segment)
      tokens = torch.tensor(ids[places], dtype=torch.long)
      scores = model(tokens[None], use_cache=False).logits[0].log_softmax(-1)
      result[row, places[:-1]] = scores[:-1].gather(1, tokens[1:, None])[:, 0].numpy()
  return result
