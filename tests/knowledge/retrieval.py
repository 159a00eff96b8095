"""Measures retrieval: `python -m tests.knowledge.retrieval HOME`.

queries.jsonl is model-labelled. Its errors are what JAX 0.11.2 and libtpu printed for faulty
kernels. Misses among the held-out half are counted but not shown, so nothing is tuned on them.
"""

import json
import sys
from pathlib import Path

from max_evol.knowledge.library import Library

QUERIES = [
    json.loads(line) for line in Path(__file__).with_name("queries.jsonl").read_text().splitlines()
]
GROUPS = {
    "all": lambda row: True,
    "errors": lambda row: row["kind"] == "error",
    "questions": lambda row: row["kind"] == "question",
    "held out": lambda row: row["held_out"],
}


def misses(library):
    def found(row):
        hits = library.search(row["query"], k=5, target=row["target"])
        return any(hit.title in row["right"] for hit in hits)

    return [row for row in QUERIES if not found(row)]


if __name__ == "__main__":
    library = Library(Path(sys.argv[1]), print)
    missed = misses(library)
    print(len(library.passages()), "passages;", library.keywords_only or "keywords and vectors")
    for name, belongs in GROUPS.items():
        total = sum(map(belongs, QUERIES))
        print(f"{name}: {total - sum(map(belongs, missed))} of {total} in the top five")
    for row in missed:
        if not row["held_out"]:
            print("missed:", row["query"][:100], row["right"])
