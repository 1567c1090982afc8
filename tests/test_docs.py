"""The manual's commands and snippets, each block in a fresh folder, on toy files and shrunken models."""

import bz2
import random
import re
import shlex
import shutil
import zipfile
from pathlib import Path

import pytest

import bertjax as bj
from bertjax import cli
from bertjax.cli.commands import EXAMPLES
from bertjax.config import defaults
from bertjax.config.defaults import make_recipe
from bertjax.config.settings import FinetuneSettings, PrepareSettings, PretrainSettings, TrainSettings
from bertjax.config.validation import Settings
from bertjax.lab.arms import STUDIES
from bertjax.objectives.catalog import needs_of
from bertjax.system import files
from tests.helpers import toy_sentence, toy_text

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ELSEWHERE = re.compile(r"gs://|tfds:|--coordinator|SLURM|\bDATA/|\bMRPC/")
"""Commands that need a cloud, a cluster or public data. Their flags are parsed, and no more."""


def blocks(page, languages):
    return re.findall(rf"```(?:{languages})\n(.*?)```", page.read_text(), re.DOTALL)


def commands(block):
    lines = (line.removeprefix("$ ") for line in block.replace("\\\n", " ").splitlines())
    return [
        shlex.split(line.split(" > ")[0], comments=True)[1:] for line in lines if line.startswith("bertjax ")
    ]


SHELL = {
    f"{page.stem}-{number}": block
    for page in PAGES
    for number, block in enumerate(filter(commands, blocks(page, "sh|console")))
} | {"help": "\n".join(f"bertjax {example}" for example in EXAMPLES.values())}
PYTHON = {f"{page.stem}-{n}": block for page in PAGES for n, block in enumerate(blocks(page, "python"))}
FILES = {named[1]: block for block in PYTHON.values() if (named := re.match(r"# (\w+\.py)\n", block))}
"""Snippets that the manual has its reader save."""


@pytest.fixture(scope="module")
def shrunken():
    """Each command's own values are checked as they are, and only then replaced."""
    check, toy = Settings.__post_init__, {"steps": 2, "batch_size": 8, "epochs": 1, "workers": 1}

    def check_then_shrink(settings):
        check(settings)
        if type(settings) is PretrainSettings and not (settings.objective or settings.new_vocabulary):
            make_recipe(settings, needs_of("mlm"), None)
        if type(settings) in (PrepareSettings, PretrainSettings, FinetuneSettings, TrainSettings):
            vars(settings).update({name: value for name, value in toy.items() if hasattr(settings, name)})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Settings, "__post_init__", check_then_shrink)
        patch.setattr(defaults, "SIZES", dict.fromkeys(defaults.SIZES, (1, 16)))
        for name, arms in list(STUDIES.items()):
            patch.setitem(STUDIES, name, lambda model, arms=arms: dict(list(arms(model).items())[:1]))
        yield


@pytest.fixture(scope="module")
def home(shrunken, tmp_path_factory):
    """What the manual takes a user to have."""
    folder, rng = tmp_path_factory.mktemp("home"), random.Random(0)
    names = "my_documents/a held_out/a wiki/AA/wiki_00 wikipedia/a aozora/a train/a valid/a sample_text.txt"
    for seed, name in enumerate(names.split()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(toy_text(seed=seed))
    (folder / "wiki/AA/wiki_00.bz2").write_bytes(bz2.compress(toy_text().encode()))
    with zipfile.ZipFile(folder / "letters.zip", "w") as archive:
        archive.writestr("a", toy_text())
    for name in "train.csv", "dev.csv", "test.csv":
        (folder / name).write_text(
            "text,label\n" + "".join(f"{toy_sentence(rng, 4, 4)},{n % 2}\n" for n in range(20))
        )
    for name in "new.txt", "texts.txt":
        (folder / name).write_text("bada kile\n")
    (folder / "sentences.txt").write_text(toy_text(5))
    pairs = "".join(f"{toy_sentence(rng, 4, 4)},{toy_sentence(rng, 4, 4)}\n" for _ in range(30))
    (folder / "pairs.csv").write_text("query,passage\n" + pairs)
    for name, code in FILES.items():
        (folder / name).write_text(code)
    places = "".join(f"{toy_sentence(rng, 4, 4)},{n} {-n}\n" for n in range(20))
    (folder / "places.csv").write_text("text,label\n" + places)
    (folder / "study.toml").write_text(blocks(ROOT / "docs/studies.md", "toml")[0])
    corpus = bj.prepare(folder / "my_documents", out=folder / "corpus")
    shutil.copy(corpus.path / "vocab.txt", folder)
    bert = bj.pretrain(corpus, out=folder / "runs/mini")
    shutil.copytree(folder / "runs/mini", folder / "runs/leaky")
    bj.finetune(bert, task="classify", train=folder / "train.csv", out=folder / "runs/reviews")
    for name in re.findall(
        r"(?:cross-encoder|distilbert|google-bert|google|sentence-transformers)/[\w-]+", str([SHELL, PYTHON])
    ):
        if not (folder / name).exists():
            bert.export_hf(folder / name)
    return folder


@pytest.fixture
def enter(home, tmp_path, monkeypatch):
    def without_the_outputs_of(block):
        shutil.copytree(home, tmp_path / "home")
        monkeypatch.chdir(tmp_path / "home")
        for name in re.findall(r'(?:--out |out=")([\w/-]+)', block):
            shutil.rmtree(name, ignore_errors=True)

    return without_the_outputs_of


@pytest.mark.slow
@pytest.mark.parametrize("name", SHELL)
def test_commands(name, enter, monkeypatch):
    enter(SHELL[name])
    for words in commands(SHELL[name]):
        if ELSEWHERE.search(SHELL[name] if "SLURM" in SHELL[name] else " ".join(words)):
            with monkeypatch.context() as patch, pytest.raises(NotImplementedError):
                patch.setattr(files, "as_path", str)
                patch.setattr(bj, words[0], _reached, raising=False)
                cli.main([re.sub(r"\$SLURM\w+", "0", word) for word in words])
        else:
            cli.main(words)


@pytest.mark.slow
def test_a_wrong_value_in_the_manual_would_not_be_hidden_by_shrinking(enter, capsys):
    enter("")
    with pytest.raises(SystemExit):
        cli.main(["pretrain", "corpus", "--steps", "0", "--out", "runs/wrong"])
    assert "steps must be at least 1" in capsys.readouterr().err


def _reached(*_, **__):
    raise NotImplementedError


@pytest.mark.slow
@pytest.mark.parametrize("name", PYTHON)
def test_snippets(name, enter):
    enter(PYTHON[name])
    exec(PYTHON[name], {"bj": bj, "__name__": "snippet"})


def test_an_objective_and_a_task_each_fit_on_a_screen():
    assert FILES.keys() == {"swaps.py", "places.py"}
    assert all(code.count("\n") < 60 for code in FILES.values())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_architecture_names_modules_that_exist():
    names = re.findall(r"`([a-z_]+/[\w/.]*)`", (ROOT / "docs/architecture.md").read_text())
    places = [ROOT / "bertjax", ROOT]
    missing = [
        name for name in names if not any(list(place.glob(f"{name.rstrip('/')}*")) for place in places)
    ]
    assert names and not missing


def test_each_flag_that_the_manual_names_for_those_who_migrate_exists(capsys):
    for example in EXAMPLES.values():
        with pytest.raises(SystemExit):
            cli.main([example.split()[0], "--help"])
    shown = capsys.readouterr().out
    ours = "".join(re.findall(r"^\|[^|]*\|(.*)", (ROOT / "docs/migrating.md").read_text(), re.MULTILINE))
    assert set(re.findall(r"--[\w-]+", ours)) - {"---"} <= set(re.findall(r"--[\w-]+", shown))
    assert shown.count("Example: bertjax") == len(EXAMPLES) and "None" not in shown
