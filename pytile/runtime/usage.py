"""What ptxas and clang report of each kernel that they build."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Usage:
    """What one thread of a kernel uses."""

    registers: int
    stack_bytes: int
    spill_store_bytes: int
    spill_load_bytes: int
    notices: tuple[str, ...]  # losses of performance, such as serialised WGMMA

    @property
    def serialises_wgmma(self) -> bool:
        return any("wgmma" in notice and "serialized" in notice for notice in self.notices)


_KERNEL = re.compile(
    r"Compiling entry function '(?P<symbol>[^']+)'.*?Function properties for (?P=symbol)\s.*?"
    r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads.*?Used (\d+) registers",
    re.DOTALL,
)
_NOTICE = re.compile(r"Potential Performance Loss: (.*)")
_REMARK = re.compile(r" {4}(\w[^:\n]*): (\d+) \[-Rpass")


def parse_ptxas_report(log: str) -> dict[str, Usage]:
    """By symbol. A notice that names no kernel counts for all of them."""
    kernels = _KERNEL.findall(log)
    notices = _NOTICE.findall(log)

    def concerns(notice: str, symbol: str) -> bool:
        return f"'{symbol}'" in notice or not any(f"'{other}'" in notice for other, *_ in kernels)

    return {
        symbol: Usage(
            int(registers), int(stack), int(stores), int(loads), tuple(n for n in notices if concerns(n, symbol))
        )
        for symbol, stack, stores, loads, registers in kernels
    }


def parse_clang_remarks(log: str) -> dict[str, Usage]:
    """By symbol. clang counts the registers that it spills, so each stands for one store and one load."""
    report = {}
    for remarks in log.split("Function Name: ")[1:]:
        counts = {name: int(count) for name, count in _REMARK.findall(remarks)}
        stack = counts["ScratchSize [bytes/lane]"]
        spilled = min(4 * counts["VGPRs Spill"], stack)  # a spill to an accumulation register touches no memory
        report[remarks.split()[0]] = Usage(counts["VGPRs"] + counts.get("AGPRs", 0), stack, spilled, spilled, ())
    return report
