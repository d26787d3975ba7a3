"""Times a training step at Llama 3.2 1B's shape: eager, with pytile, Liger and torch.compile."""

import argparse
import importlib.util
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
import transformers

from pytile import ops

SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPE |= {"vocab_size": 128256, "tie_word_embeddings": True, "max_position_embeddings": 8192}
LAYERS, BATCH, LENGTH = 16, 4, 4096
WARM_UPS, STEPS = 3, 10


class Result(NamedTuple):
    milliseconds: float
    gigabytes: float
    loss: float
    gradient_norm: float


def with_liger(model: Any) -> None:
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(model=model)


def with_compile(model: Any) -> None:
    for layer in model.model.layers:
        layer.compile()
    model.loss_function = torch.compile(model.loss_function)


ENTRANTS: dict[str, Callable[[Any], object]] = {
    "eager": lambda model: None,
    "pytile": ops.accelerate,
    "Liger": with_liger,
    "torch.compile": with_compile,
}


def prepare(entrant: str, layers: int = LAYERS) -> tuple[Any, Callable[[], torch.Tensor]]:
    """The model, and a function that runs one step and gives its loss."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**SHAPE, num_hidden_layers=layers)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        tokens = torch.randint(config.vocab_size, (BATCH, LENGTH))
    ENTRANTS[entrant](model)

    def step() -> torch.Tensor:
        model.zero_grad()
        (loss := model(input_ids=tokens, labels=tokens, use_cache=False).loss).backward()
        return loss.detach()

    return model, step


def measure(entrant: str) -> Result:
    (model, step), seconds = prepare(entrant), []
    for _ in range(WARM_UPS + STEPS):
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        loss = float(step())
        seconds.append(time.perf_counter() - start)
    peak, norms = torch.cuda.max_memory_allocated(), [it.grad.float().norm() for it in model.parameters()]
    return Result(statistics.median(seconds[WARM_UPS:]) * 1e3, peak / 1e9, loss, float(torch.stack(norms).norm()))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"{torch.cuda.get_device_name()}; torch {torch.__version__}; transformers {transformers.__version__}\n")
    print("| | Step, ms | Peak GB | Loss | Norm of the gradient |\n|---|---|---|---|---|")
    for entrant in (it for it in ENTRANTS if it != "Liger" or importlib.util.find_spec("liger_kernel")):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as own:  # Liger patches transformers itself
            print("| {} | {:.1f} | {:.1f} | {:.4f} | {:.4f} |".format(entrant, *own.submit(measure, entrant).result()))


if __name__ == "__main__":
    main()
