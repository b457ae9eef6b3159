import json

import pytest
from click.testing import CliRunner

from torchrec_io.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, cache):
    """`run(*arguments, code=0)` runs the command in an empty folder. Its `lines` are the output as strict JSON."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def run(*arguments, code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        if result.stdout.startswith("{"):
            result.lines = [json.loads(line, parse_constant=pytest.fail) for line in result.stdout.splitlines()]
        return result

    return run
