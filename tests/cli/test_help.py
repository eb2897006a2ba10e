import re

import pytest
import typer

from kerascov._src.cli.help import USUAL
from kerascov.cli import app

COMMANDS = typer.main.get_command(app).commands


@pytest.fixture(autouse=True)
def terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")


def listed(text):
    """The flags that head an entry, and not those that another's help mentions."""
    heads = re.findall(r"^  (-\S+(?:,? (?:/ )?-\S+)*)", text, re.MULTILINE)
    return set(re.findall(r"-[\w-]+", " ".join(heads)))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_a_screen(name, run):
    code, out, _ = run(name, "--help")
    lines = out.splitlines()
    assert code == 0 and len(lines) <= 40 and max(map(len, lines)) <= 100
    assert listed(out) >= set(USUAL[name][1].split())
    assert lines[-1] == f"kerascov {name} --help-all lists every option."


@pytest.mark.parametrize("name", COMMANDS)
def test_help_all_lists_every_option(name, run):
    options = [one for one in COMMANDS[name].params if one.param_type_name == "option"]
    code, out, _ = run(name, "--help-all")
    assert code == 0 and all(one.help for one in options)
    assert listed(out) == {"-h", "--help", *(flag for one in options for flag in [*one.opts, *one.secondary_opts])}


@pytest.mark.parametrize("name", COMMANDS)
def test_the_example_is_a_valid_command(name):
    with COMMANDS[name].make_context(name, USUAL[name][0].split()) as context:
        assert not context.args
