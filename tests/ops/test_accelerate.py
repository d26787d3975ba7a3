"""Accelerated models against eager ones. In bfloat16, they must be about as close to float32 as eager bfloat16 is."""

import copy
import inspect
import pickle
from contextlib import nullcontext
from functools import partial, wraps

import pytest
import torch
import transformers

from pytile import ArgumentError, ops

SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 256, "head_dim": 64}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.08, "pad_token_id": 0}
FAMILIES = {
    "Llama": {"tie_word_embeddings": True},
    "Mistral": {"sliding_window": 7},
    "Qwen2": {},
    "Qwen3": {},
    "Gemma2": {"sliding_window": 7, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "Gemma3Text": {"sliding_window": 7},
    # Every token takes both experts, or rounding would decide which it takes.
    "Qwen3Moe": {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "output_router_logits": True},
}


def make(family="Llama", **settings):
    config = getattr(transformers, f"{family}Config")(
        **SIZES | FAMILIES[family] | settings, attn_implementation="eager"
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in (it for it in model.parameters() if it.ndim == 1):
        weight.data += torch.randn_like(weight) / 4
    return model.bfloat16().train()


def accelerated(model):
    ops.accelerate(model := copy.deepcopy(model))
    return model


def batch(count=2):
    tokens = torch.randint(1, 256, (count, 16))
    return {"input_ids": tokens, "labels": tokens.masked_fill(torch.rand(tokens.shape) < 0.2, -100), "use_cache": False}


def step(model, inputs):
    (loss := model(**inputs).loss).backward()
    return {"loss": loss.detach()} | {name: it.grad for name, it in model.named_parameters() if it.requires_grad}


def assert_as_close(found, eager, exact):
    """Eager's one loss may be close by chance, so it gets at least the error of half a rounding."""
    assert found.keys() == exact.keys()
    for name, wanted in exact.items():
        ours, theirs = (float((it[name].float() - wanted).norm() / wanted.norm()) for it in (found, eager))
        assert ours <= 2 * max(theirs, 2**-11 * (name == "loss")), name


def check(model, run, ours=None):
    exact, ours = copy.deepcopy(model).float(), ours or accelerated(model)
    assert_as_close(run(ours), run(model), run(exact))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_every_gradient(on_hopper, family):
    model, inputs = make(family), batch()
    report = ops.accelerate(ours := copy.deepcopy(model))
    feed_forward = {"experts", "route"} if "Moe" in family else {"gated_mlp"}
    assert {"attention", "rope", "rms_norm", "linear_cross_entropy", *feed_forward} <= report.replaced.keys()
    assert not report.left_alone and ours(**inputs).logits is None
    check(model, partial(step, inputs=inputs), ours)


@pytest.mark.parametrize("family", FAMILIES)
def test_fifty_steps_follow_the_same_curve(on_hopper, family):
    batches, model = [batch() for _ in range(5)], make(family)

    def train(model):
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3), []
        for inputs in batches * 10:
            losses.append(step(model, inputs)["loss"])
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(losses)

    found, wanted = train(accelerated(model)), train(model)
    assert wanted[-1] < wanted[0] / 2
    torch.testing.assert_close(found, wanted, rtol=0.02, atol=0.02)


def test_checkpointing_and_accumulation(on_hopper):
    model, halves = make(), [batch(), batch()]
    count = sum((it["labels"][:, 1:] >= 0).sum() for it in halves)

    def run(model):
        model.gradient_checkpointing_enable()
        return [step(model, it | {"num_items_in_batch": count}) for it in halves][-1]

    check(model, run)


def test_autocast_of_float32_weights(on_hopper):
    model, inputs = make().float(), batch()
    ours, exact = accelerated(model), step(copy.deepcopy(model), inputs)
    with torch.autocast(on_hopper, torch.bfloat16):
        assert_as_close(step(ours, inputs), step(model, inputs), exact)
    with pytest.raises(ArgumentError, match=r"use torch\.autocast"):
        ours(**inputs)


@pytest.mark.parametrize("family", ["Llama", "Qwen3Moe"])
def test_torch_compile(on_hopper, family):
    model, inputs = make(family, output_router_logits=False), batch()
    ours = accelerated(model)
    ours.compile(fullgraph=True, backend="inductor" if on_hopper == "cuda" else "aot_eager")
    check(model, partial(step, inputs=inputs | {"attention_mask": torch.ones(2, 16, dtype=torch.long)}), ours)


def test_generate(on_hopper):
    model, prompt = make().eval(), batch(1)["input_ids"]
    tokens = accelerated(model).generate(prompt, max_new_tokens=3, do_sample=False)
    logits = model.float()(tokens).logits[0, 15:-1]
    assert (logits.amax(-1) - logits.gather(-1, tokens[0, 16:, None])[:, 0]).max() < 0.05


class Adapted(torch.nn.Module):
    """As LoRA's layers do, it shows its base's weight."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, None

    def forward(self, x):
        return self.base(x) + x.mean(-1, keepdim=True)


@pytest.mark.parametrize("is_later", [False, True])
def test_wrapped_and_hooked_layers_still_run(on_hopper, is_later):
    def adapt(model):
        layer = model.model.layers[0]
        layer.mlp.up_proj, model.lm_head = Adapted(layer.mlp.up_proj), Adapted(model.lm_head)
        layer.post_attention_layernorm.register_forward_hook(lambda _, __, out: out + 0.5)
        return model

    model = make()
    report = ops.accelerate(ours := copy.deepcopy(model) if is_later else adapt(copy.deepcopy(model)))
    assert sorted(name for it in report.left_alone.values() for name in it) == (
        [] if is_later else ["", "model.layers.0.mlp"]
    )
    check(adapt(model), partial(step, inputs=batch()), adapt(ours) if is_later else ours)


@pytest.mark.parametrize("change", ["loss", "rotation", "global hook"])
def test_a_users_own_functions_still_run(on_hopper, monkeypatch, change):
    model, llama = make(), transformers.models.llama.modeling_llama
    if change == "loss":
        plain = model.loss_function
        model.loss_function = wraps(plain)(
            lambda logits, **rest: plain(logits, **rest) + logits.float().square().mean()
        )
    elif change == "rotation":
        monkeypatch.setattr(llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))

    def double(module, _, out):
        return out * 2 if isinstance(module, torch.nn.Linear) else None

    with torch.nn.modules.module.register_module_forward_hook(double) if change == "global hook" else nullcontext():
        check(model, partial(step, inputs=batch() | {"ignore_index": -100}))


def test_a_tuple_keeps_its_logits(on_hopper):
    assert accelerated(make())(**batch(), return_dict=False)[1].shape == (2, 16, 256)


def test_nothing_else_changes(tmp_path):
    model = make()
    other, before = type(model)(model.config), dict(model.named_parameters())
    assert repr(ops.accelerate(model)) == repr(ops.accelerate(model))
    assert other.config._attn_implementation == "eager" and other(**batch()).logits is not None
    assert all(it is before[name] for name, it in model.named_parameters())
    assert inspect.signature(model.forward) == inspect.signature(other.forward)
    assert type(pickle.loads(pickle.dumps(model))) is type(model)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded) is type(other) and loaded.config._attn_implementation == "sdpa"
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_base_model_still_shares_the_configuration_of_the_model_around_it():
    model = make()
    pair = torch.nn.ModuleList([model, type(model)(model.config)])
    assert "linear_cross_entropy" not in ops.accelerate(model.model).replaced
    assert model.config is model.model.config is model.model.layers[0].self_attn.config
    assert [it.config._attn_implementation for it in pair] == ["pytile", "eager"]
    assert pair[1].config is pair[1].model.config


def test_a_text_model_still_has_its_part_of_the_whole_configuration():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=SIZES, vision_config=vision, attn_implementation="eager")
    model = transformers.Gemma3ForConditionalGeneration(config)
    ops.accelerate(model.model.language_model)
    assert model.config is model.model.config and model.config.text_config is model.model.language_model.config
    assert model.config.vision_config is model.model.vision_tower.config
    assert config.text_config._attn_implementation == "eager"


def test_what_has_no_kernel_is_reported():
    report = repr(ops.accelerate(make(hidden_act="relu", attention_dropout=0.1)))
    assert "no kernel for ReLU" in report and "no dropout" in report and "rms_norm (3)" in report
    with pytest.raises(ArgumentError, match="Linear has no layers that pytile knows"):
        ops.accelerate(torch.nn.Linear(2, 2))


def test_a_real_model_gives_the_same_loss(on_hopper):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        with torch.device("cpu"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    tokens = torch.tensor([tokenizer("The capital of France is Paris, which lies on the Seine.").input_ids])
    with torch.no_grad():
        wanted = model.to(on_hopper).train()(tokens, labels=tokens).loss
        ops.accelerate(model.bfloat16())
        torch.testing.assert_close(model(tokens, labels=tokens).loss, wanted, rtol=0.01, atol=0)
