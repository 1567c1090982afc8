"""What an editor, `help()` and mypy see of `import bertjax`."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import bertjax as bj

PACKAGE = Path(bj.__file__).parent
PUBLIC = {name: getattr(bj, name) for name in bj.__all__} | {
    f"Bert.{name}": method
    for name, method in inspect.getmembers(bj.Bert, inspect.isfunction)
    if name[0] != "_"
}
CALLS = """\
import bertjax as bj
bert = bj.pretrain("demo:", out="a", size="tiny", steps=10, lr=1e-3, activation="leaky_relu")
tuned: bj.Bert = bj.finetune(bert, task="classify", train="train.csv", out="b", epochs=2)
corpus: bj.Corpus = bj.prepare("texts", out="corpus", vocab_size=4096)
inputs: bj.Inputs = bj.load("a").inputs(["a text", ("a", "pair")], max_len=16)
tuned.predict(["a text"], all_scores=True)
bj.plan(size="base", accelerator="v5e-8")
bj.no_such_thing()  # attr-defined
bj.pretrain("demo:", out="a", stepz=10)  # call-arg
bj.pretrain("demo:", out="a", steps="ten")  # arg-type
bj.pretrain("demo:", out="a", precision="float8")  # arg-type
bj.pretrain("demo:")  # call-arg
bj.finetune(bert, task="classify", train="train.csv", out="b", seq_len=2)  # call-arg
tuned.predict(["a text"], all_score=True)  # call-arg
tuned.embed(["a text"], pooling="median")  # arg-type
number: int = bj.load("a")  # assignment
"""
"""A wrong one ends with mypy's name for what is wrong."""


@pytest.mark.slow
def test_mypy_accepts_right_calls_and_refuses_wrong_ones(tmp_path, monkeypatch):
    from mypy import api

    (tmp_path / "calls.py").write_text(CALLS)
    monkeypatch.chdir(PACKAGE.parent)
    report = api.run([str(tmp_path / "calls.py"), "--follow-imports=silent"])[0]
    found = {(int(line), code) for line, code in re.findall(r"calls.py:(\d+): error: .*\[([\w-]+)\]", report)}
    lines = enumerate(CALLS.splitlines(), 1)
    assert found == {(number, line.split("# ")[1]) for number, line in lines if "# " in line}, report


def test_an_editor_sees_the_names_that_python_does():
    imports = [
        node for node in ast.walk(ast.parse(inspect.getsource(bj))) if isinstance(node, ast.ImportFrom)
    ]
    seen = {name.asname: node.module for node in imports for name in node.names if name.asname}
    assert seen == {name: getattr(bj, name).__module__ for name in bj.__all__}
    assert (PACKAGE / "py.typed").exists()


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() - {"UsageError"}))
def test_help_describes_each_name_and_its_keywords(name):
    public = PUBLIC[name]
    signature = inspect.signature(public.__init__ if inspect.isclass(public) else public)
    if inspect.isclass(public) and issubclass(public, tuple):
        signature = inspect.signature(public)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
    assert public.__doc__ and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    assert not re.findall(r"(?m)^ +\w+: *$", public.__doc__.replace("Args:", ""))
    assert not [parameter.name for parameter in parameters if parameter.name not in public.__doc__]


def test_the_loop_and_the_cost_model_name_none_of_berts_weights_or_heads():
    names = re.compile(r"mlm|(?<![a-z])nsp|pooler|encoder\.|embeddings\.|heads\.|\.layers\.|\bbert\b")
    for path in [*PACKAGE.glob("training/**/*.py"), PACKAGE / "system/cost.py"]:
        assert not names.findall(path.read_text()), path
