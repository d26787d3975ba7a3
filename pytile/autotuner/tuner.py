"""The tuner as an object, for a plain function that returns a `@T.prim_func`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, Unpack

from pytile.autotuner.candidates import Call, Candidate, Config, Configs, checked, keywords, settings_for
from pytile.autotuner.listed import ListedSearch
from pytile.autotuner.options import Options
from pytile.autotuner.trials import get_autotune_inputs
from pytile.ir.function import PrimFunc
from pytile.jit.kernel import JITKernel, OutIdx, Settings, check_settings, compile

# These tell TileLang how to spread a search over threads and GPUs. They are accepted, and do nothing.
ABOUT_WORKERS = (
    "use_pipeline",
    "enable_grouped_compile",
    "group_compile_size",
    "benchmark_devices",
    "benchmark_multi_gpu",
)


@dataclass(frozen=True)
class AutotuneResult:
    kernel: JITKernel
    config: Config
    latency: float  # milliseconds
    ref_latency: float | None
    dropped: list[tuple[Config, str]]  # with the reasons

    @property
    def func(self) -> PrimFunc:
        return self.kernel.prim_func

    @property
    def libcode(self) -> str:
        return self.kernel.get_kernel_source()


class AutoTuner:
    def __init__(self, fn: Callable[..., PrimFunc], configs: Configs | Callable[[], Configs]) -> None:
        self.fn = fn
        self.configs = checked(configs() if callable(configs) else configs, inspect.signature(fn))
        self.out_idx: OutIdx = None
        self.settings: Settings = {}
        self.options = Options()

    @classmethod
    def from_kernel(cls, kernel: Callable[..., PrimFunc], configs: Configs | Callable[[], Configs]) -> Self:
        return cls(kernel, configs)

    def set_compile_args(self, out_idx: OutIdx = None, **settings: Unpack[Settings]) -> Self:
        """Takes the keywords of `pytile.compile`."""
        check_settings(settings)
        self.out_idx, self.settings = out_idx, settings
        return self

    def set_profile_args(self, **options: Any) -> Self:
        """Takes the options of `pytile.autotune`."""
        self.options = replace(self.options, **options)
        return self

    def run(
        self, warmup: float | None = None, rep: float | None = None, timeout: float | None = None, **options: Any
    ) -> AutotuneResult:
        """Its arguments override those of `set_profile_args`."""
        budgets = {"warmup": warmup, "rep": rep, "timeout": timeout}
        options = {name: value for name, value in options.items() if name not in ABOUT_WORKERS}
        options |= {name: value for name, value in budgets.items() if value is not None}
        call = Call(self.fn, {}, self._candidate, get_autotune_inputs())
        winner = ListedSearch(call, replace(self.options, **options), self.configs).run()
        kernel = self._candidate(winner.config).compile()
        kernel.update_tuner_result(winner.latency, winner.config, winner.ref_latency)
        return AutotuneResult(kernel, winner.config, winner.latency, winner.ref_latency, winner.dropped)

    __call__ = run

    def _candidate(self, config: Config) -> Candidate:
        def trace() -> PrimFunc:
            return self.fn(**keywords(config))

        settings = settings_for(config, self.settings)
        return Candidate(config, settings, self.out_idx, trace, lambda: compile(trace(), self.out_idx, **settings))
