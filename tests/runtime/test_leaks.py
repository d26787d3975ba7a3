"""A million calls keep nothing. They run in a process of their own, whose memory and driver no other test touches."""

import gc
import json
import os
import resource
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from handmade import compiled, kernel_source, launch, program, tensor
from stand_in import StandIn, build_library

from pytile import ArgumentError
from pytile.ir.expressions import Var
from pytile.ir.statements import TensorMap

CALLS_IN_A_ROUND = 1000


def growth(folder):
    """Calls that allocate an output and a workspace, encode a new tensor map, or are refused."""
    driver = StandIn(build_library("stand_in_driver.cpp", folder / "libcuda.so.1"), pytest.MonkeyPatch(), {0: (9, 0)})
    rows, scale, source = Var("rows"), Var("scale"), kernel_source("", "")
    a, out, work = tensor("A", [rows, 64], "bfloat16"), tensor("Out", [rows]), tensor("Work", [rows])
    plain = compiled(program([a, scale], source, [launch(a, scale)]))
    mapped = compiled(program([a], source, [launch(TensorMap(a, (8, 32), 64))], alignments={a: 16}))
    allocating = compiled(program([a, out], source, [launch(a, out, work)], workspaces=[work]), out_idx=1)
    inputs = [driver.place(torch.zeros(count, 64, dtype=torch.bfloat16)) for count in range(1, 101)]

    def call(rounds):
        for _ in range(rounds):
            for given in inputs:
                for number in range(1000, 1007):
                    plain(given, number)
                mapped(given)
                allocating(given)
                with suppress(ArgumentError):
                    plain(given, 2**40)
            log = driver.library.take_log()
        assert log.count(b'"launch"') == 0.9 * CALLS_IN_A_ROUND
        gc.collect()
        return {
            "bytes": int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize(),
            "objects": sys.getallocatedblocks(),
            "references": sum(map(sys.getrefcount, (*inputs, plain, mapped, allocating))),
            "files": len(os.listdir("/proc/self/fd")),
        }

    before, after = call(10), call(10**6 // CALLS_IN_A_ROUND)
    return {name: after[name] - before[name] for name in before}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded")
def test_a_million_calls_leak_nothing(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    grown = json.loads(subprocess.check_output([sys.executable, __file__, tmp_path], env=environment))
    # Each kind of call is made 100,000 times or more, so the least that malloc gives would come to 3 MB.
    assert grown["bytes"] < 10**6 and grown["objects"] < 1000 and grown["references"] == grown["files"] == 0, grown


if __name__ == "__main__":
    print(json.dumps(growth(Path(sys.argv[1]))))
