"""Models with random weights, for when there is no checkpoint."""

import torch
from rich.progress import track
from torch import Tensor
from transformers import NemotronHConfig, NemotronHForCausalLM

_LETTERS = {"M": "linear_attention", "*": "full_attention", "E": "moe", "-": "mlp"}
_ROUTERS = ("gate.weight", "e_score_correction_bias")  # kept in float32


def small_config() -> NemotronHConfig:
    return NemotronHConfig(
        layers_block_type=[_LETTERS[it] for it in "ME*M-E*"], vocab_size=300, hidden_size=264, intermediate_size=200,
        mamba_num_heads=6, mamba_head_dim=24, ssm_state_size=32, n_groups=2, chunk_size=32,
        num_attention_heads=6, num_key_value_heads=2, head_dim=64,
        n_routed_experts=10, num_experts_per_tok=3, moe_intermediate_size=72, moe_shared_expert_intermediate_size=136,
        routed_scaling_factor=2.5,
    )  # fmt: skip


def full_config() -> NemotronHConfig:
    """The sizes of Nemotron's 30B hybrid, with 3B active: 23 Mamba-2 layers, 23 mixtures and 6 of attention."""
    pattern = "MEMEM*E" * 5 + "MEMEMEM*E" + "MEMEMEME"
    return NemotronHConfig(
        layers_block_type=[_LETTERS[it] for it in pattern], vocab_size=131072, hidden_size=2688,
        mamba_num_heads=64, mamba_head_dim=64, ssm_state_size=128, n_groups=8,
        num_attention_heads=32, num_key_value_heads=2, head_dim=128, max_position_embeddings=262144,
        n_routed_experts=128, num_experts_per_tok=6, moe_intermediate_size=1856,
        moe_shared_expert_intermediate_size=3712, routed_scaling_factor=2.5,
    )  # fmt: skip


@torch.no_grad()
def random_model(config: NemotronHConfig, device: str) -> NemotronHForCausalLM:
    """Every weight matters to the result: none keeps the 0 or 1 that transformers would start it with."""
    with torch.device("meta"):
        model = NemotronHForCausalLM(config)
    weights = {}
    for name, like in track(model.state_dict().items(), "Making random weights", transient=True):
        dtype = torch.float32 if name.endswith(_ROUTERS) else torch.bfloat16
        weights[name] = _fill(name, torch.empty(like.shape, dtype=dtype, device=device))
    model.load_state_dict(weights, assign=True)
    return model.eval()


def _fill(name: str, weight: Tensor) -> Tensor:
    if name.endswith("dt_bias"):
        return weight.uniform_(-4, 0)
    if name.endswith(("norm.weight", "norm_f.weight", ".D", "A_log")):
        return weight.normal_(1, 0.3)
    if weight.ndim == 1:
        return weight.normal_(0, 0.1)
    return weight.normal_(0, 1 if "embeddings" in name else weight.shape[-1] ** -0.5)
