"""A TileLang program that starts another process."""

import multiprocessing
import sys

import tilelang


def child():
    print("child", tilelang.__version__)


if __name__ == "__main__":
    print("parent", tilelang.__version__, sys.argv[1:], flush=True)
    process = multiprocessing.get_context("spawn").Process(target=child)
    process.start()
    process.join()
    sys.exit(3)
