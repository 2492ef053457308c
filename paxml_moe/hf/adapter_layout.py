"""`AdapterLayout`: what PEFT, vLLM and SGLang expect of one family's LoRA adapters."""

import dataclasses

# The names of a gated MLP's gate, up and down projections, in the two usual conventions.
MLP_NAMES, NUMBERED_MLP_NAMES = ('gate_proj', 'up_proj', 'down_proj'), ('w1', 'w3', 'w2')


@dataclasses.dataclass(frozen=True)
class AdapterLayout:
  """A family's exceptions to the usual rules, from the source of vLLM 0.36 and SGLang 1.0.

  Attributes:
    held_prefix: What replaces `model.` in a loaded multimodal transformers model.
    stored_prefix: What replaces it in a multimodal checkpoint, whose names the engines use.
    expert_names: The engines' names for an expert's gate, up and down projections.
    fused_in_vllm: Whether vLLM takes fused expert adapters by default, as PEFT writes them.
    fused_in_multimodal_vllm: Whether it does so just for the multimodal model.
    not_in_vllm: A regex for the modules whose adapters vLLM would drop, refuse or misapply.
    not_in_sglang: The same for SGLang.
    not_in_peft: A regex for the modules that PEFT refuses to adapt.
  """

  held_prefix: str = 'model.language_model.'
  stored_prefix: str = 'model.language_model.'
  expert_names: tuple[str, str, str] = MLP_NAMES
  fused_in_vllm: bool = False
  fused_in_multimodal_vllm: bool = False
  not_in_vllm: str | None = None
  not_in_sglang: str | None = None
  not_in_peft: str | None = None
