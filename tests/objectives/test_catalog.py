import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import bertjax as bj
from bertjax.cli import main
from bertjax.model.heads import HEADS
from bertjax.objectives import catalog
from tests.helpers import SMALL_RUN, assert_trees_close, cut_back, weights


class Parity(bj.Objective):
    """At some tokens, a vector: whether its id is even, and whether it is odd."""

    outputs = 2

    def draw(self, rows):
        return rows.targets(rows.ordinary & (rows.uniform("parity") < 0.5), np.eye(2)[rows.token_ids % 2])

    def loss(self, logits, targets):
        return optax.softmax_cross_entropy(logits, targets.labels)

    def scores(self, logits, targets):
        return {"accuracy": logits.argmax(-1) == targets.labels.argmax(-1)}


bj.register_objective("parity", Parity)
SETTINGS = SMALL_RUN | {"objective": "mlm+parity", "lr": 0.01}


@pytest.fixture(scope="module")
def own_run(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parity")
    return folder, bj.pretrain(corpus, out=folder, **SETTINGS).summary


def test_an_own_objective_is_learnt_and_resumes_exactly(own_run, corpus, tmp_path):
    folder, summary = own_run
    assert summary["parity_accuracy"] > 0.85 and summary["mlm_loss"] > 0
    resumed = cut_back(folder, tmp_path / "run", 15)
    bj.pretrain(corpus, out=resumed)
    assert_trees_close(weights(resumed), weights(folder), 0)


def test_evaluate_gives_a_whole_batch_loss_as_many_rows_as_its_run_did(own_run, corpus, monkeypatch):
    monkeypatch.setattr(Parity, "loss", lambda self, logits, targets: 0 * logits[..., 0] + len(logits))
    assert bj.evaluate(own_run[0], corpus)["parity_loss"] == pytest.approx(SETTINGS["batch_size"])


def test_an_export_leaves_its_head_out(own_run, tmp_path):
    bj.load(own_run[0]).export_hf(tmp_path)
    prefixes = {name.split(".")[0] for name in load_file(tmp_path / "model.safetensors")}
    assert prefixes == {"bert", "cls"}
    assert bj.load(tmp_path).fill_mask("bada [MASK]") == bj.load(own_run[0]).fill_mask("bada [MASK]")


def test_its_run_needs_the_same_objective_under_that_name(own_run, corpus, tmp_path, monkeypatch):
    unfinished = cut_back(own_run[0], tmp_path / "run", 15)
    monkeypatch.setattr(Parity, "weight", 2.0)
    with pytest.raises(bj.UsageError, match="another"):
        bj.pretrain(corpus, out=unfinished)
    monkeypatch.delitem(catalog._registered, "parity")
    monkeypatch.delitem(HEADS, "parity")
    with pytest.raises(bj.UsageError, match="register_objective"):
        bj.load(own_run[0])


def test_the_command_line_imports_a_file_that_registers_one(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)  # Which also puts the path back.
    code = f"import bertjax\nfrom {__name__} import Parity\nbertjax.register_objective('imported', Parity)"
    (tmp_path / "my_objective.py").write_text(code)
    words = ["plan", "--size", "tiny", "--objective", "mlm+imported"]
    with pytest.raises(SystemExit):
        main(words)
    assert "--import" in capsys.readouterr().err
    main([*words, "--import", str(tmp_path / "my_objective.py")])
    assert "Steps" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["mlm", "sequence", "a+b"])
def test_a_name_that_would_be_mistaken_is_refused(name):
    with pytest.raises(bj.UsageError, match="name"):
        bj.register_objective(name, Parity)
