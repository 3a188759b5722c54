"""The cores and the memory that hmmfix allows itself."""

import os
from types import SimpleNamespace

import proclimits
import pytest

from hmmfix import memory
from hmmfix.threads import thread_count


@pytest.fixture(autouse=True)
def eight_cores(monkeypatch):
    monkeypatch.delenv("HMMFIX_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)


@pytest.mark.parametrize(("quota", "threads"), [(None, 8), (0.5, 1), (2.5, 3), (16, 8)])
def test_threads_keep_within_a_cpu_quota(monkeypatch, quota, threads):
    monkeypatch.setattr(proclimits, "get_cpu_limit", lambda: quota)
    assert thread_count() == threads


def test_the_environment_overrides_the_thread_count(monkeypatch):
    monkeypatch.setenv("HMMFIX_THREADS", "11")
    assert thread_count() == 11
    for wrong in ("0", "many"):
        monkeypatch.setenv("HMMFIX_THREADS", wrong)
        with pytest.raises(ValueError, match=f"HMMFIX_THREADS is '{wrong}'"):
            thread_count()


def test_a_containers_memory_limit_counts(monkeypatch):
    monkeypatch.setattr(proclimits, "get_memory_budget", lambda: SimpleNamespace(available=10**8))
    with pytest.raises(MemoryError, match=r"needs 0\.3 GB of memory, and 0\.1 GB are free: ask for less"):
        memory.require(3 * 10**8, "this", "ask for less")
