"""Every public name has an entry in docs/api, a docstring that fits its signature, and an example that runs."""

import ast
import dataclasses
import inspect
import pkgutil
import re
import warnings
from pathlib import Path

import griffe
import pytest

import kerascov as kc
from kerascov._src.problem.wrappers import Wrapper

pytestmark = pytest.mark.long

DOCS = Path(__file__).parents[1] / "docs"
INDEX = (DOCS / "reference.md").read_text(encoding="utf-8")
PAGES = {page.stem: page.read_text(encoding="utf-8") for page in sorted(DOCS.glob("api/*.md"))}
#: Each `:::` block's name, with the members that it shows.
ENTRIES = {
    name: re.findall(r"\w+", members)
    for name, members in re.findall(
        r"^::: kerascov\.(\S+)(?:\n .*?\bmembers: \[(.*?)\])?", "".join(PAGES.values()), re.M
    )
}
STUDIES = ["studies.yan", "studies.dong", "studies.robot", "studies.cagfuzz"]
#: Examples that are only compared with the signatures that they call, with what running them would need.
NOT_RUN = {
    **dict.fromkeys(["serving.check", "serving.ServingError"], "a TF Serving server"),
    **dict.fromkeys(["zoo.mnist", "zoo.fashion_mnist", "zoo.cifar10", "zoo.svhn"], "a download"),
    **dict.fromkeys(["generative.AEG", "generative.SampleGrid", "fuzzing.CAGFuzz"], "training a CycleGAN"),
    **dict.fromkeys(STUDIES, "minutes of training"),
}
#: What kerascov hands to a user's own attack or fuzzer. Only the documented fields are public.
CONTEXTS = {"attacks.StepContext", "fuzzing.FuzzContext"}


def resolved(name):
    return pkgutil.resolve_name(f"kerascov.{name}")


def is_result(name):
    value = resolved(name)
    record = dataclasses.is_dataclass(value) or hasattr(value, "_fields")
    return name in CONTEXTS or (record and not issubclass(value, Wrapper))


def first_column(table):
    return set(re.findall(r"^\| `\**(\w+)` \|", table, re.M))


def listed_under(heading):
    return first_column(INDEX.split(f"## {heading}\n")[1].split("\n## ")[0])


def sections(value):
    return {one.kind.value: one.value for one in griffe.Docstring(value.__doc__).parse("google", warnings=False)}


def documented(value, section):
    return {one.name.lstrip("*") for one in sections(value).get(section, ())}


def arguments(value):
    if inspect.isclass(value) and not inspect.isfunction(value.__init__):
        return set()
    return set(inspect.signature(value.__init__ if inspect.isclass(value) else value).parameters) - {"self"}


def python_block(text):
    found = re.search(r"```python\n(.*?)```", text, re.DOTALL)
    assert found, "there is no fenced Python block"
    return found[1]


def example(name):
    return python_block(inspect.cleandoc(resolved(name).__doc__.partition("Example:")[2]))


DESCRIBED = [name for name in ENTRIES if callable(resolved(name))]
RESULTS = [name for name in DESCRIBED if is_result(name)]
CALLED = [name for name in DESCRIBED if name not in RESULTS]


def test_every_public_name_has_an_entry_and_every_page_a_link():
    public = [
        name
        for top in kc.__all__
        for name in ([f"{top}.{inner}" for inner in getattr(getattr(kc, top), "__all__", ())] or [top])
    ]
    shown = [resolved(name) for name in ENTRIES]

    def value_of(name):
        return pkgutil.resolve_name(f"kerascov:{name}")

    assert [name for name in public if value_of(name) not in shown] == []
    assert [page for page in PAGES if f"](api/{page}.md)" not in INDEX] == []
    assert set(NOT_RUN) <= set(ENTRIES)


@pytest.mark.parametrize("name", CALLED)
def test_arguments_and_result_are_documented(name):
    value = resolved(name)
    assert arguments(value) - listed_under("Common arguments") <= documented(value, "parameters") <= arguments(value)
    if inspect.isfunction(value):
        assert ("returns" in sections(value)) == (inspect.signature(value).return_annotation not in (None, "None"))


@pytest.mark.parametrize("name", RESULTS)
def test_fields_are_documented(name):
    value = resolved(name)
    fields = {*getattr(value, "__dataclass_fields__", ()), *getattr(value, "_fields", ())}
    assigned = re.findall(r"self\.(\w+)", inspect.getsource(value))
    properties = {name for name, part in vars(value).items() if isinstance(part, property) and part.__doc__}
    assert set() < documented(value, "attributes") | properties <= {*fields, *assigned, *dir(value)}
    if name not in CONTEXTS:
        inherited = getattr(value.__base__, "__dataclass_fields__", ())
        public = {field for field in fields if field[0] != "_" and field not in inherited}
        assert public - listed_under("Common fields of results") <= documented(value, "attributes")


def test_the_methods_shown_exist_and_document_no_argument_that_they_lack():
    for name in DESCRIBED:
        for member in (getattr(resolved(name), member) for member in ENTRIES[name]):
            if callable(member) and member.__doc__:
                assert documented(member, "parameters") <= arguments(member), member


def test_the_table_of_the_studies_arguments_is_that_of_their_docstring():
    """The four are made by one function, so their docstring is not in the source for the site to read."""
    assert {frozenset(documented(resolved(name), "parameters")) for name in STUDIES} == {
        frozenset(first_column(PAGES["studies"]))
    }


@pytest.mark.parametrize("name", CALLED)
def test_the_example_uses_the_name(name):
    assert re.search(rf"\bkc\.{re.escape(name)}\b", example(name))


@pytest.fixture(scope="module")
def assumed():
    names = {}
    exec(python_block(INDEX.split("## What the examples assume")[1]), names)
    return names, names["model"].get_weights()


@pytest.mark.filterwarnings("ignore::kerascov.KerascovWarning")
@pytest.mark.parametrize("name", [name for name in CALLED if name not in NOT_RUN])
def test_the_example_runs(name, assumed, tmp_path, monkeypatch):
    if name == "attacks.from_cleverhans":
        pytest.importorskip("cleverhans")
    names, weights = assumed
    names["model"].set_weights(weights)
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        exec(example(name), dict(names))


def bind_calls(code):
    """Holds each call of a name in `kc`, or of an object that such a call made, to its signature."""
    nodes = list(ast.walk(ast.parse(code)))
    assignments = [node for node in nodes if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call)]
    made = {ast.unparse(node.targets[0]): node.value for node in assignments}

    def callee(node):
        """The function, and a stand-in for its `self` if it is a method."""
        if re.fullmatch(r"kc(\.\w+)+", ast.unparse(node)):
            return eval(ast.unparse(node)), []
        owner, method = (node.value, node.attr) if isinstance(node, ast.Attribute) else (node, "__call__")
        owner = made.get(ast.unparse(owner), owner)
        kind = callee(owner.func)[0] if isinstance(owner, ast.Call) else None
        return (getattr(kind, method), [None]) if inspect.isclass(kind) else (None, [])

    for call in (node for node in nodes if isinstance(node, ast.Call)):
        function, own = callee(call.func)
        if function:
            inspect.signature(function).bind(*own, *call.args, **{one.arg: one for one in call.keywords})


@pytest.mark.parametrize("name", NOT_RUN)
def test_an_example_that_cannot_run_fits_the_signatures(name):
    bind_calls(example(name))


@pytest.mark.parametrize(
    "code", ["kc.zoo.mnist(folder=1)", "kc.attacks.PGD(threat)(model)", "t = kc.coverage.Tracker(model)\nt.update()"]
)
def test_a_wrong_call_would_be_seen(code):
    with pytest.raises(TypeError):
        bind_calls(code)
