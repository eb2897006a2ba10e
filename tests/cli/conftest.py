import pytest

from kerascov import cli


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a command line, and returns (exit code, stdout, stderr)."""

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["kerascov", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run
