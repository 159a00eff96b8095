"""Runs generated kernels in compiled Triton, and reports where the evaluator differs.

    python -m tests.capture.compiled.fuzz FOLDER --seconds 40

On a GPU this saves the card's answers in FOLDER. With `--replay` it compares the saved ones again,
on any machine.
"""

import argparse
import functools
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from max_evol.capture.launch import Launches, intercepted
from max_evol.capture.ttir.state import Mode
from tests.capture.compiled import compare, generated
from tests.capture.compiled.kernel import to_bytes


def evaluated(kernel, function, mode):
    """Return what the evaluator leaves in each of a kernel's tensors."""
    with intercepted(Launches(mode)):
        return kernel.run(function, _contents(kernel), "cpu")


def differences(kernel, function, answers):
    """Describe each result whose value is not the card's, where the evaluator calls it defined."""
    runs = [evaluated(kernel, function, mode) for mode in (Mode(), Mode(contrary=True))]
    rows = (compare.outputs(kernel, run)[: len(kernel.rows)] for run in (runs[0] | answers, *runs))
    found = []
    for (result, card), (_, usual), (_, contrary) in zip(*rows, strict=True):
        theirs, ours, other = map(compare.numbers, (card, usual, contrary))
        wrong = compare.strays(kernel, result, usual, card) & ~_equal(ours, theirs)
        if len(at := np.flatnonzero(wrong & _equal(ours, other))):
            given = {n: compare.numbers(t).flat[at[:3]].tolist() for n, t in kernel.tiles.items()}
            found.append(
                f"{kernel.name}: {result.expression}, {len(at)} times: the evaluator has"
                f" {ours[at[:3]]}, the card {theirs[at[:3]]}, for {given | kernel.arguments}"
            )
    return found


def _equal(a, b):
    return (a == b) | ((a != a) & (b != b))


def _contents(kernel):
    return {name: to_bytes(tensor) for name, tensor in kernel.tensors().items()}


def _check(folder, deadline, device, seed):
    """Return a seed's differences, or None if it was not run. With no device, replay it."""
    if time.time() > deadline:
        return None
    kernel, saved = generated.kernel(seed), folder / f"{seed}.npz"
    try:
        with tempfile.TemporaryDirectory() as sources:
            function = kernel.load(Path(sources))
            if device:
                after = kernel.run(function, _contents(kernel), device)
                answers = {name: after[name] for name in ("results", "layouts")}
                np.savez_compressed(saved, digest=kernel.digest(), **answers)
            answers = dict(np.load(saved))
            assert answers.pop("digest") == kernel.digest(), "it was saved for another kernel"
            return differences(kernel, function, answers)
    except Exception as error:
        return [f"{kernel.name} failed: {type(error).__name__}: {str(error)[-300:]!r}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="for the card's answers and differences.txt")
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 2000), metavar=("FROM", "TO"))
    parser.add_argument("--seconds", type=float, default=np.inf, help="then no kernel is begun")
    parser.add_argument("--replay", action="store_true", help="compare the saved answers")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    seeds = range(*given.seeds)
    if given.replay:
        seeds = [seed for seed in seeds if (given.folder / f"{seed}.npz").exists()]
    device = None if given.replay else "cuda"
    check = functools.partial(_check, given.folder, time.time() + given.seconds, device)
    torch.set_num_threads(1)
    with multiprocessing.get_context("fork").Pool(given.jobs) as pool:
        checked = [found for found in pool.imap_unordered(check, seeds) if found is not None]
    lines = sorted((line for found in checked for line in found), key=len)
    (given.folder / "differences.txt").write_text("".join(f"{line}\n" for line in lines))
    print(f"{len(checked)} kernels of {generated.ROWS} expressions: {len(lines)} differ or fail")
    return bool(lines) or not checked


if __name__ == "__main__":
    sys.exit(main())
