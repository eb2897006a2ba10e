"""A program that follows a release's docs keeps working: the signatures and flags that those show are compared."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import griffe
import pytest

RELEASES = ["0290a7d", "20673a7"]
ROOT = Path(__file__).parent.parent
# Results that users get, but whose classes no package exports.
RESULTS = ["Evaluation", "RobustnessCurve", "Hardened", "Round", "Cost", "Check", "Stage"]
# Defaults that now follow the data. The old values still work when they are given.
BETTER_DEFAULTS = (
    "harden: Parameter default was changed [keyword-only] seeds: int = 1000",
    "max_class_drop: float = _Default(0.1)",
    "max_class_drop: float = 0.1",
    "max_clean_drop: float = 0.15",
    "threshold: ArrayLike = 0.5",
    "audit: Parameter default was changed [keyword-only] time_limit: float | None = 120",
    "least_loss: float = changes.LEAST_LOSS",
    "per_class: bool = False",
    "first_share: float = FIRST_SHARE",  # the same number
)
FLAGS = """
import json, typer
from kerascov.cli import app
def flags(command, path):
    own = [f"{path} {name}" for one in command.params for name in (*one.opts, *one.secondary_opts) if name[0] == "-"]
    inner = getattr(command, "commands", {})
    return [path, *own, *(flag for name in inner for flag in flags(inner[name], f"{path} {name}"))]
print(json.dumps(flags(typer.main.get_command(app), "kerascov")))
"""


@pytest.fixture(scope="module", params=RELEASES)
def released(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    command = ["git", "archive", "--output", folder / "all.tar", request.param, "kerascov", "docs"]
    if not shutil.which("git") or subprocess.run(command, cwd=ROOT, capture_output=True).returncode:
        pytest.skip("needs the git history")
    shutil.unpack_archive(folder / "all.tar", folder)
    return folder


def public(folder):
    """A module of all the public objects, wherever they are defined."""
    package = griffe.load("kerascov", search_paths=[folder], try_relative_path=False, allow_inspection=False)
    flat = griffe.Module("public")
    found = {}
    for name in map(str, package.exports):
        member = package[name]
        found |= (
            {f"{name}_{inner}": member[str(inner)] for inner in member.exports} if member.is_module else {name: member}
        )
    modules = [package]
    for module in modules:
        modules += [one for one in module.members.values() if not one.is_alias and one.is_module]
        found |= {name: one for name, one in module.members.items() if name in RESULTS and not one.is_alias}
    flat.members, flat.exports = found, list(found)
    return flat


def is_shown(member, docs):
    """Whether a release's reference has it: it lists the members of some classes, and hides some constructors."""
    if member.parent is None or not member.parent.is_class:
        return True
    options = re.search(rf"\.{member.parent.name}\n +options: (.*)", docs)
    if not options:
        return True
    if member.name == "__init__":
        return "merge_init_into_class: false" not in options[1]
    described = f"{member.name}:" in (member.parent.docstring.value if member.parent.docstring else "")
    return "members" not in options[1] or described or bool(re.search(rf"[\[ ]{member.name}[,\]]", options[1]))


def breaks(old, new):
    # griffe reads `self.x = y` as a constant, so these kinds tell only that code was rewritten.
    rewritten = griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE, griffe.BreakageKind.CLASS_REMOVED_BASE
    docs = "".join(page.read_text(encoding="utf-8") for page in old.glob("docs/api/*.md"))
    found = griffe.find_breaking_changes(public(old), public(new))
    found = [one for one in found if one.kind not in rewritten and one.old_value is not griffe.Kind.MODULE]
    told = [f"{one.obj.path}: {one.kind.value} {one.old_value}" for one in found if is_shown(one.obj, docs)]
    return [one for one in told if not one.endswith(BETTER_DEFAULTS)]


def test_no_public_signature_breaks(released):
    assert breaks(released, ROOT) == []


def test_a_renamed_argument_would_be_seen(released, tmp_path):
    shutil.copytree(released / "kerascov", tmp_path / "kerascov")
    file = tmp_path / "kerascov" / "attacks" / "pgd.py"
    file.write_text(file.read_text(encoding="utf-8").replace("random_start", "noisy"), encoding="utf-8")
    assert any("random_start" in line for line in breaks(released, tmp_path))


def test_no_command_or_flag_is_gone(released):
    then, now = (
        set(json.loads(subprocess.check_output([sys.executable, "-c", FLAGS], cwd=at))) for at in (released, ROOT)
    )
    assert "kerascov audit --eps" in then and then - now == set()
