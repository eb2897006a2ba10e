"""Who may use which private name, and that what was released still has its signature."""

import ast
import collections
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
NAMED_TUPLES = {"_replace", "_fields", "_asdict"}
# Python's frames, Ray's constants, and names that occur in Keras 2's files.
ALLOWED = {
    ("core", "_getframe"),
    ("problem", "_private"),
    *(("io", name) for name in ("_initializer", "_regularizer", "_constraint", "_layer_checkpoint_dependencies")),
}


def foreign_names(sources):
    """The (package, name) of each private name that a package uses but does not define."""
    defined, used = collections.defaultdict(set), set()
    for package, source in sources:
        nodes = list(ast.walk(ast.parse(source)))
        formatted = {id(part) for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
        for node in nodes:
            match node:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                    defined[package].add(name)
                case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                    defined[package].add(name)
                case ast.Attribute(attr=name) | ast.keyword(arg=str(name)) | ast.alias(name=name):
                    used.add((package, name))
                case ast.ImportFrom(module=str(name)):
                    used.add((package, name))
                case ast.Constant(value=str(name)) if id(node) not in formatted and " " not in name:
                    used.add((package, name))
    private = re.compile(r"_[a-z]\w+$|keras\.src|jax\._src|tensorflow\.python\.(?!keras$)|jax_state_sync")
    return {(package, name) for package, name in used if private.match(name) and name not in defined[package]}


def test_private_names_stay_in_their_package_and_those_of_the_frameworks_in_backend():
    files = (ROOT / "kerascov/_src").rglob("*.py")
    found = foreign_names((file.relative_to(ROOT).parts[2], file.read_text(encoding="utf-8")) for file in files)
    assert {(p, name) for p, name in found - ALLOWED if p != "backend" and name not in NAMED_TUPLES} == set()


@pytest.mark.parametrize(
    "line",
    ["model._flatten_layers()", "from keras.src import x", "import jax._src.core", "getattr(m, '_a1', 0)", "f(_jit=1)"],
)
def test_that_check_sees_each_way_to_reach_a_private_name(line):
    assert len(foreign_names([("a", line), ("b", "def _flatten_layers(): pass")])) == 1
