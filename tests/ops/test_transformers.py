"""Models on attn_implementation="pytile", against the same on eager attention.

Tests that take `exact` check which keys each query sees: they run `ops.reference` in float32. The rest run the kernels.
"""

from collections import Counter
from functools import partial
from inspect import signature

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import masking_utils

from pytile import ArgumentError
from pytile.ops import reference, register_with_transformers
from pytile.ops.huggingface import attend, dense, describe_mask, routes

from .comparison import assert_rounded

SIZES = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64, "head_dim": 64}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.08, "pad_token_id": 0}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
KINDS = {
    "Llama": {},
    "Mistral": {"sliding_window": 12},
    "Gemma2": {"sliding_window": 12, "attn_logit_softcapping": 0.5},
    "GptOss": {"sliding_window": 22, **EXPERTS},
    "Llama4Text": {"attention_chunk_size": 7, "intermediate_size_mlp": 64, **EXPERTS},
    "Gemma4Text": {
        "sliding_window": 12,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "vocab_size_per_layer_input": 64,
    },
}
PADDINGS = {"none": slice(0), "left": slice(9), "right": slice(-9, None), "inner": slice(10, 14)}


@pytest.fixture(autouse=True)
def registered():
    register_with_transformers()


@pytest.fixture
def exact(monkeypatch):
    """Counts the calls of each operator, and the block masks that are built."""
    counts = Counter()

    def replace(module, name, function):
        def counted(*arguments, **options):
            counts[name] += 1
            result = function(*arguments, **options)
            return result.contiguous() if isinstance(result, torch.Tensor) else result

        monkeypatch.setattr(module, name, counted)

    for module, name in ((routes, "attention"), (routes, "decode_attention"), (dense, "flex_attention")):
        replace(module, name, getattr(reference, name))
    replace(dense, "_block_mask", dense._block_mask)
    return counts


def pair(make_config, auto=transformers.AutoModelForCausalLM):
    """The same random model, on eager attention and on pytile."""
    for implementation in ("eager", "pytile"):
        torch.manual_seed(0)
        yield auto.from_config(make_config(), attn_implementation=implementation).eval()


def models(kind="Llama", **settings):
    return pair(lambda: getattr(transformers, f"{kind}Config")(**SIZES | KINDS.get(kind, {}) | settings))


def batch(padding="none", length=20):
    mask = torch.ones(2, length, dtype=torch.long)
    mask[0, PADDINGS[padding]] = 0
    return torch.randint(3, 60, (2, length)), mask


def assert_same(run, pair):
    theirs, ours = map(run, pair)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


def assert_near(run, pair):
    """pytile's model runs under autocast."""
    theirs, ours = pair
    expected = run(theirs)
    with torch.autocast(ours.device.type, torch.bfloat16):
        found = run(ours)
    for it, wanted in zip(found, expected, strict=True):
        assert_rounded(it.bfloat16(), wanted, roundings=16)


def with_gradients(model, *arguments, **inputs):
    logits = model(*arguments, use_cache=False, **inputs).logits
    weights = [it for name, it in model.named_parameters() if "k_proj.weight" in name or "relative" in name]
    return logits, *torch.autograd.grad(logits.float().square().mean(), weights)


def new_cache(model, kind):
    """As a keyword, whose name depends on the release."""
    cache = transformers.StaticCache(model.config, 40) if kind == "static" else transformers.DynamicCache()
    return {"cache" if "cache" in signature(model.forward).parameters else "past_key_values": cache}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("kind", ["Llama", "Gemma2", "GptOss", "Llama4Text"])
@torch.no_grad()
def test_prefill_in_chunks_and_decoding(exact, kind, padding, cache):
    tokens, mask = batch(padding, 27)

    def run(model):
        held, steps = new_cache(model, cache), [(0, 10), (10, 20), (20, 21), (21, 22), (22, 23), (23, 26), (26, 27)]
        logits = [model(tokens[:, a:b], attention_mask=mask[:, :b], **held).logits for a, b in steps]
        return torch.cat(logits, 1)[mask.bool()]

    assert_same(run, models(kind))
    assert kind == "Llama4Text" or padding == "inner" or not exact["flex_attention"]


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("kind", ["Llama", "Mistral", "Gemma4Text"])
def test_generate(exact, kind, cache):
    tokens, mask = batch("left")
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": mask, "cache_implementation": cache, "disable_compile": True}
    assert_same(lambda model: model.generate(tokens, **options).logits, models(kind))
    assert not exact["flex_attention"]


def test_a_llama_trains(on_hopper):
    tokens, curves = batch(length=70)[0], []
    for model in models():
        optimiser, losses = torch.optim.AdamW(model.train().parameters(), 2e-3), []
        for _ in range(6):
            with torch.autocast(on_hopper, torch.bfloat16):
                loss = model(tokens, labels=tokens).loss
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        curves.append(torch.tensor(losses))
    assert curves[0][-1] < 0.7 * curves[0][0]
    torch.testing.assert_close(*curves, rtol=torch.finfo(torch.bfloat16).eps, atol=0)


@torch.no_grad()
def test_the_kernels_prefill_and_decode(on_hopper):
    tokens, mask = batch("left")

    def run(model):
        held = new_cache(model, "dynamic")
        first = model(tokens[:, :-1], attention_mask=mask[:, :-1], **held).logits
        return first[mask[:, :-1].bool()], model(tokens[:, -1:], attention_mask=mask, **held).logits

    assert_near(run, models())


@pytest.mark.parametrize("ahead", [False, True], ids=["mask in the graph", "mask made ahead"])
@torch.no_grad()
def test_a_static_step_is_one_graph(on_hopper, ahead):
    """`generate` makes the masks ahead. A sliding layer counts in Python, so its first steps compile twice."""
    torch.compiler.reset()
    (tokens, mask), (theirs, ours) = batch("left", 40), models("Gemma2", sliding_window=30)
    expected, ours = theirs(tokens, attention_mask=mask).logits, ours.bfloat16()
    held, step = new_cache(ours, "static"), torch.compile(ours.forward, fullgraph=True, backend="aot_eager")
    ours(tokens[:, :14], attention_mask=mask[:, :14], **held)
    for at in range(14, 19):
        masks, place = mask * (torch.arange(40) <= at), torch.full((2, 1), at)
        if ahead:
            masks = masking_utils.create_masks_for_generate(
                ours.config, torch.empty(2, 1, 0), mask[:, : at + 1], *held.values()
            )
        with torch.compiler.set_stance("fail_on_recompile" if at > 15 else "default"):
            logits = step(tokens[:, at, None].clone(), attention_mask=masks, position_ids=place, **held).logits
        assert_rounded(logits[:, 0], expected[:, at], roundings=16)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__.partition(".")[0])
        return function(*args, **kwargs or {})


@torch.no_grad()
def test_a_padded_step_only_transposes_and_decodes(on_hopper):
    q, k, padding = torch.randn(2, 4, 1, 64).bfloat16(), torch.randn(2, 2, 20, 64).bfloat16(), batch("left")[1].bool()
    settings = {"batch_size": 2, "q_length": 1, "kv_length": 20, "q_offset": 19, "allow_is_causal_skip": True}
    with Operations() as seen:
        mask = describe_mask(mask_function=masking_utils.causal_mask_function, attention_mask=padding, **settings)
        attend(torch.nn.Module(), q, k, k, mask)
    assert seen.names == ["transpose"] * 3 + ["decode_attention"]


def packing(*rows):
    return torch.stack([torch.cat([torch.arange(it) for it in row]) for row in rows])


@pytest.mark.parametrize("kind", ["Llama", "Gemma2", "GptOss", "Llama4Text"])
def test_sequences_packed_by_position(exact, kind):
    (tokens, _), positions = batch(), packing([3, 1, 16], [20])
    assert_same(lambda model: with_gradients(model, tokens, position_ids=positions), models(kind))
    assert kind == "Llama4Text" or not exact["flex_attention"]


def test_sequences_packed_by_offsets(exact):
    (theirs, ours), tokens, positions = models("Gemma2"), batch()[0][:1], packing([5, 15])
    offsets = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 5, 20]))
    found = ours(tokens, position_ids=positions, use_cache=True, **offsets).logits  # a cache hides the positions
    torch.testing.assert_close(found, theirs(tokens, position_ids=positions, use_cache=False).logits)
    with pytest.raises(ArgumentError, match="only with no padding"):
        ours(tokens, attention_mask=batch("left")[1][:1], **offsets)


def test_packed_training_is_one_graph(on_hopper):
    torch.compiler.reset()
    (tokens, _), (theirs, ours) = batch(), models(num_hidden_layers=1)
    ours.compile(fullgraph=True, backend="aot_eager")
    for attempt, positions in enumerate((packing([3, 1, 16], [20]), packing([20], [20]))):
        with torch.compiler.set_stance("fail_on_recompile" if attempt else "default"):
            assert_near(partial(with_gradients, input_ids=tokens, position_ids=positions), (theirs, ours))


def random_mask(dtype, heads=1, length=20):
    sees = (torch.rand(2, heads, length, length) < 0.5) | torch.eye(length, dtype=torch.bool)
    additive = torch.where(sees, 0 if dtype == torch.bool else torch.randn(sees.shape), torch.finfo(torch.float32).min)
    return additive, sees if dtype == torch.bool else additive


@pytest.mark.parametrize(("dtype", "heads"), [(torch.bool, 1), (torch.float32, 4)], ids=str)
def test_a_users_mask_is_prepared_once_for_each_pass(exact, dtype, heads):
    (theirs, ours), (tokens, _), mask = models("Gemma2"), batch(), random_mask(dtype, heads)[1]
    for passes in (1, 2):
        additive, new = random_mask(dtype, heads)
        mask.data.copy_(new)  # which leaves its version
        expected = with_gradients(theirs, tokens, attention_mask=additive)
        torch.testing.assert_close(with_gradients(ours, tokens, attention_mask=mask), expected, rtol=1e-3, atol=1e-4)
        assert exact == {"_block_mask": passes, "flex_attention": 2 * passes}


def test_the_kernels_take_a_users_mask(on_hopper):
    tokens, mask = batch(length=140)[0], random_mask(torch.float32, length=140)[1]
    mask[0, :, :128, 128:] = -torch.inf
    assert_near(lambda model: with_gradients(model, tokens, attention_mask=mask), models(num_hidden_layers=1))


def test_image_blocks_see_themselves(exact):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = SIZES | {"num_hidden_layers": 3, "sliding_window": 6}
    text["layer_types"] = ["sliding_attention", "full_attention", "full_attention"]
    both = pair(lambda: transformers.Gemma3Config(text_config=text, vision_config=vision))
    (tokens, mask), types = batch("left"), torch.zeros(2, 20, dtype=torch.long)
    types[:, 11:16] = 1
    assert_same(lambda model: model(tokens, attention_mask=mask, token_type_ids=types).logits[mask.bool()], both)
    assert exact == {"_block_mask": 2, "flex_attention": 3}


def test_position_biases_get_gradients(exact):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2, "vocab_size": 64}
    both, (tokens, mask) = (
        pair(lambda: transformers.T5Config(**sizes), transformers.AutoModelForSeq2SeqLM),
        batch("right"),
    )
    assert_same(lambda model: with_gradients(model, tokens, mask, decoder_input_ids=tokens[:, :11]), both)
    assert exact == {"_block_mask": 3, "flex_attention": 6}


@pytest.mark.parametrize("padding", PADDINGS)
def test_an_encoders_window(exact, padding):
    sizes, (tokens, mask) = SIZES | {"local_attention": 8, "head_dim": 32}, batch(padding)
    both = pair(lambda: transformers.ModernBertConfig(**sizes), transformers.AutoModel)
    assert_same(lambda model: model(tokens, attention_mask=mask).last_hidden_state[mask.bool()], both)


def test_a_mask_that_no_layer_uses_is_not_refused(exact):
    sizes = {"num_experts": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    tokens, _ = batch()
    assert_same(lambda model: model(tokens).logits, models("Qwen2Moe", num_experts_per_tok=2, **sizes))


def full_mask(keys=8):
    function = masking_utils.causal_mask_function
    return describe_mask(mask_function=function, batch_size=1, q_length=8, kv_length=keys, q_offset=keys - 8)


def test_a_mask_that_comes_back_is_kept():
    """PaliGemma passes the mask that it made to its language model, which makes one again."""
    config, mask = transformers.LlamaConfig(attn_implementation="pytile"), full_mask()
    assert masking_utils.create_causal_mask(config, torch.empty(1, 8, 0), mask, None) is mask


@pytest.mark.parametrize("name", ["block_indices", "dropout", "sinks", "sliding_window", "next_years_idea"])
def test_an_argument_that_it_does_not_understand_is_refused(name):
    q = torch.zeros(1, 2, 8, 64).bfloat16()
    with pytest.raises(ArgumentError, match=name):
        attend(torch.nn.Module(), q, q, q, None, **{name: torch.tensor(4)})


def test_keys_that_the_mask_does_not_cover_are_refused():
    q = torch.zeros(1, 2, 8, 64).bfloat16()
    with pytest.raises(ArgumentError, match=r"has shape \(1, 1, 8, 9\), but a layer needs \(1, 1, 8, 8\)"):
        attend(torch.nn.Module(), q, q, q, full_mask(9))


def test_a_model_that_computes_with_its_mask_is_told_so():
    mask, scores = full_mask(), torch.zeros(2, 2)
    assert not hasattr(mask, "dtype")
    for use in (
        lambda: mask.dtype,
        lambda: mask.to(torch.float32),
        lambda: mask[:, 0],
        lambda: mask[..., :4],
        lambda: mask == 0,
        lambda: scores + mask,
        lambda: 1 - mask,
        lambda: torch.cat([mask]),
    ):
        with pytest.raises(ArgumentError, match="computes with its attention mask"):
            use()


def test_a_model_with_its_own_attention_classes_is_told_so():
    config = transformers.GPTNeoConfig(hidden_size=16, num_heads=2, vocab_size=64)
    with pytest.raises(ArgumentError, match="its own attention classes"):
        transformers.AutoModel.from_config(config, attn_implementation="pytile")
