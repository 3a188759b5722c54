import json
import shlex
from types import SimpleNamespace

import pytest

from hmmfix import cli


@pytest.fixture
def hmmfix(tmp_path, monkeypatch, capsys):
    """Run a command line in this process, in an empty folder. With `fails`, expect that one-line error."""
    monkeypatch.chdir(tmp_path)

    def run(line, fails=None, status=0):
        ended = cli.run(shlex.split(line))
        out, err = capsys.readouterr()
        if fails is None:
            assert ended == status, err
        else:
            errors = [line for line in err.splitlines() if not line.startswith(("read ", "note: "))]
            assert ended != 0 and not out and len(errors) == 1, (out, err)
            assert errors[0].startswith("hmmfix: ") and fails in errors[0]
        is_json = "--json" in line and fails is None
        return json.loads(out, parse_constant=pytest.fail) if is_json else SimpleNamespace(out=out, err=err)

    return run
