import multiprocessing
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from verifier_rl import Verifier, VerifierError
from verifier_rl.rewards.backends.cache import CachedBackend
from verifier_rl.rewards.scoring.evidence import digest, digests

from support import tiny
from support.fakes import NumberBackend
from support.mock_server import MockServer


def test_entries_are_keyed_by_model_settings_and_content(tmp_path):
    server = MockServer()

    def requests(task="t", candidate="0.3", **settings):
        verifier = Verifier("judge", base_url=server.url, cache=tmp_path / "cache", **settings)
        verifier.score(task, candidate)
        return verifier.usage.requests, verifier.usage.cache_hits

    assert [requests(), requests()] == [(1, 0), (0, 1)]
    assert [requests(task="u"), requests(candidate="0.4"), requests(granularity=19), requests(rubric="robot")] == [
        (1, 0)
    ] * 4
    assert [requests(analysis=True), requests(analysis=True), requests(analysis=True, seed=1)] == [
        (2, 0),
        (0, 2),
        (1, 1),
    ]
    server.root = "other weights"
    assert requests() == (1, 0)
    server.top = {"So": 1}
    with pytest.raises(VerifierError, match="unreadable"):
        requests(task="v")
    server.top = None
    assert requests(task="v") == (1, 0)
    server.stop()


def test_a_folder_that_gets_other_weights_misses(tmp_path):
    def score(**changes):
        verifier = Verifier(tiny.save("qwen3", tmp_path / "model", **changes), cache=tmp_path / "cache")
        return verifier.score("t", "c"), verifier.usage.cache_hits

    first, again, other = score(), score(), score(initializer_range=0.1)
    assert (again, other[1]) == ((first[0], 1), 0)


def cached(path):
    return Verifier(CachedBackend(NumberBackend(), path, 1e-3))


def write_for_ever(path, name, started):
    verifier = cached(path)
    for batch in range(100_000):
        verifier.score_many([(f"{name} {batch}", str(n / 50)) for n in range(50)])
        if batch == 3:
            started.release()


def test_processes_share_it_and_a_kill_leaves_it_whole(tmp_path):
    context = multiprocessing.get_context("spawn")
    started = context.Semaphore(0)
    writers = [context.Process(target=write_for_ever, args=(tmp_path / "cache", name, started)) for name in "ab"]
    for writer in writers:
        writer.start()
    ready = [started.acquire(timeout=60) for _ in writers]
    for writer in writers:
        writer.kill()
        writer.join()
    verifier = cached(tmp_path / "cache")
    assert verifier.score_many([("a 3", "0.5"), ("b 3", "0.2")]) == pytest.approx([0.5, 0.2])
    assert (ready, verifier.usage.cache_hits) == ([True, True], 2)


def test_a_corrupt_foreign_or_newer_file_is_refused_and_left_alone(tmp_path):
    (tmp_path / "corrupt").write_bytes(b"not a database" * 100)
    cached(tmp_path / "newer")
    for name, statement in [("foreign", "CREATE TABLE notes (text)"), ("newer", "PRAGMA user_version = 2")]:
        with closing(sqlite3.connect(tmp_path / name)) as database:
            database.execute(statement)
    for name in ("corrupt", "foreign", "newer"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(VerifierError, match=name):
            cached(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


@given(st.lists(st.lists(st.sampled_from("ab"), max_size=4).map(tuple), max_size=6))
def test_hashing_shared_starts_once_gives_the_same_keys(contents):
    assert list(digests(contents)) == list(map(digest, contents))
