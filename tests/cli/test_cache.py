import os
import subprocess
import sys

import pytest

from hmmfix.cli import cache

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs XDG_CACHE_HOME")


@pytest.fixture
def sample(tmp_path):
    (tmp_path / "m.json").write_text('{"initial": [1], "transition": [[1]], "emission": [[0.5, 0.5]]}')
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    command = [sys.executable, "-m", "hmmfix", "sample", tmp_path / "m.json"]
    return lambda: subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


@pytest.mark.slow
def test_a_damaged_cache_is_mended_in_silence(sample, tmp_path):
    first = sample()
    entries = list(tmp_path.glob("hmmfix/compiled/*-cache"))
    assert entries
    for entry in entries:
        entry.write_bytes(b"cut")
    again = sample()
    assert (again.stdout, again.stderr) == (first.stdout, first.stderr)
    assert not any(entry.exists() and entry.read_bytes() == b"cut" for entry in entries)


@pytest.mark.slow
def test_a_cache_that_others_can_write_in_is_left_alone(sample, tmp_path):
    folder = tmp_path / "hmmfix/compiled"
    folder.mkdir(parents=True)
    folder.chmod(0o777)
    assert sample().stdout and not list(folder.iterdir())


def test_a_moved_cache_keeps_its_cap_and_its_check(tmp_path, monkeypatch):
    def settings():
        monkeypatch.setattr(os, "environ", {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)})
        cache.use_compilation_cache()
        return [os.environ.get(f"JAX_COMPILATION_CACHE_{name}") for name in ("DIR", "MAX_SIZE")]

    assert settings() == [str(tmp_path / "hmmfix"), "100000000"]
    tmp_path.chmod(0o777)
    assert settings() == [None, None]
