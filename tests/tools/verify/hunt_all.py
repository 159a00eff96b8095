"""Runs the mutation test in several processes, and keeps a record from which it can go on."""

import argparse
import json
import math
import multiprocessing
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.tools.verify.hunt import SAMPLES, SOURCES, Ending, hunt
from tests.tools.verify.rig import Rig
from tests.tools.verify.screen import UNTRACEABLE

ENDINGS = (UNTRACEABLE, "forward", "backward", "harmless", "undecided", "missed")
FINISHED = "finished"  # the origin of a line that stands for all of a source's sample


def recorded(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return [Ending(*json.loads(line)) for line in lines]


def hunt_source(source, samples, path, deadline):
    """Adds a source's mutants to the record, for each target. Returns whether all have ended."""
    earlier = recorded(path)
    with tempfile.TemporaryDirectory() as folder, path.open("a", buffering=1) as record:
        rig = Rig(Path(folder))
        try:
            for target, sample in samples.items():
                last = Ending(target, source, FINISHED, str(sample), "")
                if last in earlier:
                    continue
                if time.monotonic() > deadline:
                    return False
                done = {each.mutant for each in earlier if each[:2] == (target, source)}
                for ending in hunt(rig, source, target, sample, done, deadline):
                    record.write(json.dumps(ending) + "\n")
                record.write(json.dumps(last) + "\n")
        except TimeoutError:
            return False
        except Exception:
            print(f"{source} on {target}:", traceback.format_exc(), flush=True)
            return False
        finally:
            rig.close()
    return True


def summary(endings):
    """Yields a line for each mutant that passed, and then a table."""
    ended = [each for each in endings if each.origin != FINISHED]
    yield from (": ".join(each) for each in ended if each.ending in ENDINGS[-3:])
    counts = Counter((each.target, each.origin, each.ending) for each in ended)
    yield " | ".join(("target", "sources", "mutants", *ENDINGS))
    for group in sorted({key[:2] for key in counts}):
        sources = {each.source for each in ended if (each.target, each.origin) == group}
        row = [counts[*group, ending] for ending in ENDINGS]
        yield " | ".join(map(str, (group[0], len(sources), f"{sum(row)} {group[1]}", *row)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", type=Path, help="mutants that are in it are not run again")
    parser.add_argument("sources", nargs="*", default=SOURCES)
    parser.add_argument("--targets", nargs="+", default=[*SAMPLES], choices=SAMPLES)
    parser.add_argument("--sample", type=int, help="faults for each source")
    parser.add_argument("--jobs", type=int, default=1, help="sources at a time")
    parser.add_argument("--seconds", type=float, default=math.inf, help="then no mutant is begun")
    given = parser.parse_args()
    samples = {target: given.sample or SAMPLES[target] for target in given.targets}
    shared = samples, given.record, time.monotonic() + given.seconds
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn")) as pool:
        futures = {source: pool.submit(hunt_source, source, *shared) for source in given.sources}
    endings = recorded(given.record)
    print(*summary(endings), sep="\n")
    unfinished = [source for source, future in futures.items() if not future.result()]
    if unfinished:
        print("Not finished:", *unfinished)
    return int(bool(unfinished) or any(each.ending in ENDINGS[-2:] for each in endings))


if __name__ == "__main__":
    raise SystemExit(main())
