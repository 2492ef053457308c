"""Runs transformers, in its environment: a step for each line read, whose time it prints.

python transformers_side.py train CONFIG.json TOKENS.jsonl ROWS
python transformers_side.py lora MODEL TOKENS.jsonl ROWS RANK
python transformers_side.py decode MODEL TOKENS.jsonl ROWS NEW_TOKENS
"""

import itertools
import json
import pathlib
import sys
import time

import torch
import transformers


class TrainingStep:
  """Each call trains on the next batch, and returns the seconds that it took.

  With a `dtype` other than float32, the model holds copies in that type of the float32 weights
  that the optimizer updates, as in FSDP's mixed precision. Autocast would not do: it passes over
  `grouped_mm`, so transformers would multiply its experts in float32.
  """

  def __init__(
    self,
    config_file: str,
    tokens_file: str,
    rows: int,
    device: str = 'cpu',
    dtype: torch.dtype = torch.float32,
    remat: bool = False,
  ) -> None:
    config = transformers.AutoConfig.for_model(**json.loads(pathlib.Path(config_file).read_text()))
    options = {'attn_implementation': 'sdpa'}
    if hasattr(config, 'num_experts_per_tok'):
      options['experts_implementation'] = 'grouped_mm'
    torch.manual_seed(0)
    self._device = torch.device(device)
    with self._device:  # Billions of weights would take minutes to draw on the host.
      self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options)
    self.model.train()
    if remat:
      self.model.gradient_checkpointing_enable({'use_reentrant': False})
    self._prepare(tokens_file, rows)

  def _prepare(self, tokens_file: str, rows: int) -> None:
    weights = [weight for weight in self.model.parameters() if weight.requires_grad]
    self.masters = [w if w.dtype == torch.float32 else w.detach().float() for w in weights]
    self._copies = [(w, m) for w, m in zip(weights, self.masters, strict=True) if w is not m]
    self._optimizer = torch.optim.AdamW(
      self.masters, 3e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    self._batches = itertools.cycle(_read(tokens_file).to(self._device).split(rows))

  def __call__(self) -> float:
    ids = next(self._batches)
    self._wait()
    start = time.perf_counter()
    self._loss = self._forward(ids)
    self._loss.backward()
    self._update()
    self._wait()
    return time.perf_counter() - start

  @property
  def loss(self) -> float:
    """The last step's."""
    return self._loss.item()

  def _forward(self, ids: torch.Tensor) -> torch.Tensor:
    logits = self.model(ids[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten())

  @torch.no_grad()
  def _update(self) -> None:
    for copy, master in self._copies:
      master.grad, copy.grad = copy.grad.float(), None
    torch.nn.utils.clip_grad_norm_(self.masters, 1.0)
    self._optimizer.step()
    self._optimizer.zero_grad()
    for copy, master in self._copies:
      copy.copy_(master)

  def _wait(self) -> None:
    if self._device.type == 'cuda':
      torch.cuda.synchronize()


class LoraStep(TrainingStep):
  """PEFT's adapters on the attention and the experts of a published model."""

  def __init__(self, name: str, tokens_file: str, rows: int, rank: int) -> None:
    import peft

    base, self._device = _load(name), torch.device('cpu')
    names = {name.rpartition('.')[2] for name, one in base.named_parameters() if one.ndim == 3}
    attention = ['q_proj', 'k_proj', 'v_proj', 'o_proj']
    config = peft.LoraConfig(r=rank, target_modules=attention, target_parameters=sorted(names))
    self.model = peft.get_peft_model(base, config).train()
    self._prepare(tokens_file, rows)


class DecodedToken:
  """Each call continues the prompts greedily, and returns the seconds for each further token."""

  def __init__(self, name: str, tokens_file: str, rows: int, new_tokens: int) -> None:
    self._model, self._prompts = _load(name).eval(), _read(tokens_file)[:rows]
    self._count = new_tokens

  def __call__(self) -> float:
    return (self._generate(1 + self._count) - self._generate(1)) / self._count

  def _generate(self, count: int) -> float:
    start, mask = time.perf_counter(), torch.ones_like(self._prompts)
    lengths = {'min_new_tokens': count, 'max_new_tokens': count}
    self._model.generate(self._prompts, attention_mask=mask, do_sample=False, **lengths)
    return time.perf_counter() - start


def _load(name: str) -> torch.nn.Module:
  options = {'attn_implementation': 'sdpa', 'experts_implementation': 'grouped_mm'}
  return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)


def _read(tokens_file: str) -> torch.Tensor:
  lines = pathlib.Path(tokens_file).read_text().splitlines()
  return torch.tensor([json.loads(line)['input_ids'] for line in lines])


if __name__ == '__main__':
  kind, model, tokens_file, *sizes = sys.argv[1:]
  steps = {'train': TrainingStep, 'lora': LoraStep, 'decode': DecodedToken}
  step = steps[kind](model, tokens_file, *map(int, sizes))
  for _ in sys.stdin:
    print(step(), flush=True)
