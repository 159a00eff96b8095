"""The persistent Chroma index.

A Chroma client does not see what another process writes. So every use takes a file lock, opens a
client, brings the index up to date, asks, and closes it. Passages are keyed by their content and
stored in small batches: a new version embeds only what changed, and a build that is cut off
keeps what it had.
"""

import contextlib
import itertools
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from max_evol.knowledge.embedder import Embedder, NoEmbedderError
from max_evol.knowledge.passages import Passage

FORMAT_VERSION = 1
_BATCH = 32
_PATIENCE = 900  # seconds to wait for another process's build

type Meter = Callable[[int, int], None]  # passages embedded, and how many there are to embed


class Vectors:
    def __init__(
        self, folder: Path, embedder: Embedder, tell: Callable[[str], None], meter: Meter
    ) -> None:
        self._path = folder / f"chroma-v{FORMAT_VERSION}-{embedder.identity}"
        self._embedder = embedder
        self._tell = tell
        self._meter = meter

    def nearest(self, passages: Mapping[str, Passage], query: str, count: int) -> list[str]:
        """The ids of the nearest passages, the nearest first."""
        try:
            with self._locked():
                try:
                    return self._ask(passages, query, count)
                except _faults() as error:
                    self._tell(f"the index cannot be used ({_line(error)}), so it is built again")
                    shutil.rmtree(self._path, ignore_errors=True)
                    return self._ask(passages, query, count)
        except _faults() as error:
            raise NoEmbedderError(f"{self._path} cannot be used ({_line(error)})") from error

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._path.with_name(f"{self._path.name}.lock"))
        try:
            lock.acquire(timeout=2)
        except filelock.Timeout:
            self._tell("waiting for another process, which is building the index")
            lock.acquire(timeout=_PATIENCE)
        try:
            yield
        finally:
            lock.release()

    def _ask(self, passages: Mapping[str, Passage], query: str, count: int) -> list[str]:
        with self._collection() as collection:
            self._update(collection, passages)
            found = collection.query(
                query_embeddings=[self._embedder.embed(query)],
                n_results=min(count, len(passages)),
                include=[],
            )
        return found["ids"][0]

    @contextlib.contextmanager
    def _collection(self) -> Iterator[Any]:
        import chromadb
        from chromadb.api.shared_system_client import SharedSystemClient

        # Chroma reads CHROMA_* variables and a .env file, which could name a server or a collector.
        settings: dict[str, Any] = {
            name: field.get_default(call_default_factory=True)
            for name, field in chromadb.Settings.model_fields.items()
        }
        settings |= {"anonymized_telemetry": False, "_env_file": None}
        try:
            client: Any = chromadb.PersistentClient(self._path, chromadb.Settings(**settings))
        except BaseException:
            SharedSystemClient.clear_system_cache()  # or the half-started one is handed out again
            raise
        with contextlib.closing(client):
            yield client.get_or_create_collection(
                "passages",
                embedding_function=None,  # the default one would download a model of its own
                configuration={"hnsw": {"space": "cosine", "ef_search": 400}},
            )

    def _update(self, collection: Any, passages: Mapping[str, Passage]) -> None:
        stored = set(collection.get(include=[])["ids"])
        for stale in itertools.batched(stored - passages.keys(), 1000):
            collection.delete(list(stale))
        missing, done = [key for key in passages if key not in stored], 0
        for batch in itertools.batched(missing, _BATCH):
            self._meter(done, len(missing))
            vectors = [self._embedder.embed(passages[key].embedded) for key in batch]
            collection.upsert(list(batch), vectors)
            done += len(batch)
        if missing:
            self._meter(done, done)


def _faults() -> tuple[type[Exception], ...]:
    from chromadb.errors import ChromaError

    return ChromaError, OSError, ValueError, RuntimeError


def _line(error: Exception) -> str:
    return str(error).partition("\n")[0][:200]
