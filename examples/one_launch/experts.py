"""The feed-forward layers: a plain one, and a mixture of experts beside a shared one."""

from typing import Any

import pytile.language as T

from .crew import Crew, vector
from .ring import Rows


@T.macro
def widen(crew: Crew, rows: Rows, Wide: Any, start: Any = 0) -> None:
    def keep(row: Any, product: Any) -> None:
        positive = T.max(product, 0)
        Wide[start + row] = positive * positive

    crew.multiply(rows, keep)


class Plain:
    WEIGHTS = ("up_proj.weight", "down_proj.weight")

    def __init__(self, crew: Crew, Wide: Any) -> None:
        self.crew, self.Wide = crew, Wide

    def matrices(self, weights: Any) -> tuple[Rows, Rows]:
        crew, hidden, width = self.crew, self.crew.sizes.hidden, self.crew.sizes.mlp_width
        return crew.rows(weights("up_proj.weight"), width, hidden), crew.rows(
            weights("down_proj.weight"), hidden, width
        )

    def feed(self, weights: Any, number: Any) -> None:
        for rows in self.matrices(weights):
            self.crew.ring.feed(rows)

    def run(self, weights: Any, number: Any) -> None:
        crew, (up, down) = self.crew, self.matrices(weights)
        widen(crew, up, self.Wide)
        crew.arrive()
        crew.wait()
        crew.read(self.Wide, down.width)
        crew.add_up(down)


class Mixture:
    """No chosen expert can be fetched before the router has spoken. The whole shared expert fills that gap."""

    WEIGHTS = (
        "gate.weight", "gate.e_score_correction_bias", "shared_experts.up_proj.weight",
        "shared_experts.down_proj.weight", "experts.up_proj", "experts.down_proj",
    )  # fmt: skip

    @T.macro
    def __init__(self, crew: Crew, Routes: Any, Scores: Any, SharedWide: Any, Wide: Any) -> None:
        chosen = T.alloc_shared((crew.sizes.chosen,), "int32")
        routed = T.alloc_barrier(1)
        self.crew, self.chosen, self.routed = crew, chosen, routed
        self.Routes, self.Scores, self.SharedWide, self.Wide = Routes, Scores, SharedWide, Wide

    def fixed_matrices(self, weights: Any) -> tuple[Rows, Rows, Rows]:
        crew, sizes = self.crew, self.crew.sizes
        return (
            crew.rows(weights("gate.weight"), sizes.experts, sizes.hidden, "float32"),
            crew.rows(weights("shared_experts.up_proj.weight"), sizes.shared_width, sizes.hidden),
            crew.rows(weights("shared_experts.down_proj.weight"), sizes.hidden, sizes.shared_width),
        )

    def address(self, bank: Any, rank: Any) -> Any:
        sizes = self.crew.sizes
        expert = T.clamp(self.chosen[rank], 0, sizes.experts - 1)  # scores of NaN leave some ranks unfilled
        return bank + T.int64(expert) * (2 * sizes.expert_width * sizes.hidden)

    def up(self, weights: Any, rank: Any) -> Rows:
        """Blocks share the rows of all the chosen experts together, so most have only one expert's."""
        sizes = self.crew.sizes
        share = self.crew.share(sizes.chosen * sizes.expert_width)
        ends = (T.clamp(it - rank * sizes.expert_width, 0, sizes.expert_width) for it in share)
        return Rows(self.address(weights("experts.up_proj"), rank), sizes.hidden, *ends)

    def down(self, weights: Any, rank: Any) -> Rows:
        sizes = self.crew.sizes
        return self.crew.rows(self.address(weights("experts.down_proj"), rank), sizes.hidden, sizes.expert_width)

    @T.macro
    def feed(self, weights: Any, number: Any) -> None:
        for rows in self.fixed_matrices(weights):
            self.crew.ring.feed(rows)
        T.barrier_wait(self.routed, number % 2)
        for matrix in (self.up, self.down):
            for rank in T.serial(self.crew.sizes.chosen):
                self.crew.ring.feed(matrix(weights, rank))

    @T.macro
    def run(self, weights: Any, number: Any) -> None:
        crew, sizes = self.crew, self.crew.sizes
        router, shared_up, shared_down = self.fixed_matrices(weights)

        def keep_score(expert: Any, logit: Any) -> None:
            self.Scores[expert] = T.sigmoid(logit)

        crew.multiply(router, keep_score)
        widen(crew, shared_up, self.SharedWide)
        crew.arrive()

        gains = self.route(weights, number)
        crew.read(self.SharedWide, sizes.shared_width, start=sizes.hidden)
        crew.add_up(shared_down, start=sizes.hidden)
        for rank in T.serial(sizes.chosen):
            widen(crew, self.up(weights, rank), self.Wide, rank * sizes.expert_width)
        crew.arrive()

        crew.wait()
        crew.read(self.Wide, sizes.chosen * sizes.expert_width)
        total = sum(gains[rank] for rank in range(sizes.chosen)) + 1e-20 if sizes.renormalises else 1.0
        for rank in T.serial(sizes.chosen):
            crew.add_up(self.down(weights, rank), gains[rank] / total * sizes.routed_gain, rank * sizes.expert_width)

    @T.macro
    def route(self, weights: Any, number: Any) -> Any:
        """Every block ranks all the experts for itself. Gives the scores of the chosen."""
        crew, experts = self.crew, self.crew.sizes.experts
        merits = T.alloc_shared((experts,), "float32")
        gains = T.alloc_shared(self.chosen.shape, "float32")
        bias, score = (T.alloc_fragment((experts,), "float32") for _ in range(2))
        T.copy(vector(weights("gate.e_score_correction_bias"), experts, dtype="float32"), bias)
        crew.wait()
        for e in T.Parallel(experts):
            score[e] = self.Scores[e]
            merits[e] = score[e] + bias[e]
        T.sync_threads()
        for e in T.Parallel(experts):
            rank = T.alloc_var("int32", 0)
            for other in T.unroll(experts, unroll_factor=16):
                rank += T.int32(merits[other] >= merits[e] if other < e else merits[other] > merits[e])
            if rank < crew.sizes.chosen:
                self.chosen[rank], gains[rank] = e, score[e]
                if crew.block == 0:
                    self.Routes[number, rank] = e
        T.sync_threads()
        if T.get_thread_binding() == 0:
            T.barrier_arrive(self.routed)
        return gains
