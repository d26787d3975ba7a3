"""A Mamba-2 layer, in three stages: project and convolve; advance the state; project back."""

from typing import Any

import pytile.language as T

from .crew import Crew, silu, vector


class Mamba:
    WEIGHTS = (
        "in_proj.weight",
        "conv1d.weight",
        "conv1d.bias",
        "dt_bias",
        "A_log",
        "D",
        "norm.weight",
        "out_proj.weight",
    )

    def __init__(self, crew: Crew, Windows: Any, States: Any, Projected: Any, Gated: Any) -> None:
        self.crew, self.Windows, self.States, self.Projected, self.Gated = crew, Windows, States, Projected, Gated

    def matrices(self, weights: Any) -> tuple[Any, Any]:
        crew, sizes = self.crew, self.crew.sizes
        return (
            crew.rows(weights("in_proj.weight"), sizes.projected, sizes.hidden),
            crew.rows(weights("out_proj.weight"), sizes.hidden, sizes.inner),
        )

    def feed(self, weights: Any, number: Any) -> None:
        for rows in self.matrices(weights):
            self.crew.ring.feed(rows)

    def run(self, weights: Any, number: Any) -> None:
        crew, (inwards, outwards) = self.crew, self.matrices(weights)
        self.project(inwards, weights, number)
        self.advance(weights, number)
        crew.normalise(self.Gated, weights("norm.weight"), crew.sizes.groups)
        crew.add_up(outwards)

    @T.macro
    def project(self, rows: Any, weights: Any, number: Any) -> None:
        """The block that has a channel's row also convolves it."""
        crew, sizes = self.crew, self.crew.sizes
        Taps = vector(weights("conv1d.weight"), sizes.channels, sizes.taps)
        Bias = vector(weights("conv1d.bias"), sizes.channels)
        crew.add_up(rows)
        T.sync_threads()
        for i in T.Parallel(sizes.most(sizes.projected)):
            channel = rows.first + i - sizes.inner
            if i < rows.stop - rows.first:
                if 0 <= channel < sizes.channels:
                    window = [*(self.Windows[number, channel, j] for j in range(1, sizes.taps)), crew.sums[i]]
                    window = [T.alloc_var("float32", it) for it in window]
                    mixed = Bias[channel] + sum(it * Taps[channel, j] for j, it in enumerate(window))
                    self.Projected[rows.first + i] = silu(mixed)
                    for j, it in enumerate(window):
                        self.Windows[number, channel, j] = it
                else:
                    self.Projected[rows.first + i] = crew.sums[i]
        crew.arrive()

    @T.macro
    def advance(self, weights: Any, number: Any) -> None:
        """A row of the state is one feature of one head."""
        crew, sizes, Projected = self.crew, self.crew.sizes, self.Projected
        (first, stop), count = crew.share(sizes.inner), sizes.most(sizes.inner)
        StepBias, LogRate, Skip = (vector(weights(name), sizes.mamba_heads) for name in ("dt_bias", "A_log", "D"))
        state, terms = (T.alloc_fragment((count, sizes.state), "float32") for _ in range(2))
        step, decay, skip, x, gate, y = (T.alloc_fragment((count,), "float32") for _ in range(6))

        T.copy(self.States[number, first, 0], state)
        for i in T.Parallel(count):
            head = (first + i) // sizes.mamba_dim
            step[i], decay[i], skip[i] = StepBias[head], LogRate[head], Skip[head]
        crew.wait()
        for i in T.Parallel(count):
            raw = step[i] + Projected[sizes.inner + sizes.channels + (first + i) // sizes.mamba_dim]
            step[i] = T.max(raw, 0) + T.log1p(T.exp(-T.abs(raw)))
            decay[i] = T.exp(-T.exp(decay[i]) * step[i])
            gate[i], x[i] = Projected[first + i], Projected[sizes.inner + first + i]
        for i, n in T.Parallel(count, sizes.state):
            b = 2 * sizes.inner + (first + i) // (sizes.inner // sizes.groups) * sizes.state + n
            state[i, n] = state[i, n] * decay[i] + step[i] * x[i] * Projected[b]
            terms[i, n] = state[i, n] * Projected[b + sizes.groups * sizes.state]
        T.reduce_sum(terms, y, dim=1)
        for i in T.Parallel(count):
            if first + i < stop:
                self.Gated[first + i] = (y[i] + skip[i] * x[i]) * silu(gate[i])
        crew.arrive()
        T.copy(state, self.States[number, first:stop, :])  # no other block reads it
