import numpy as np
import pytest
import torch
import transformers

import bertjax as bj
from bertjax.objectives.batches import held_out_rows
from bertjax.training.reporting.metrics import read_records
from tests.helpers import TINY_HUB_MODEL, lively_network, sequences


def test_scores_are_those_of_transformers_on_each_held_out_sequence_at_any_batch_size(corpus, tmp_path):
    bert = bj.Bert(
        lively_network(bj.model_config(vocab_size=len(corpus.tokenizer), width=16)), corpus.tokenizer
    )
    bert.export_hf(tmp_path)
    theirs = transformers.BertForPreTraining.from_pretrained(tmp_path).eval().requires_grad_(False)
    rows = held_out_rows(corpus, "mlm+nsp", 24)
    batch, found = rows.batch(range(rows.per_epoch)), {}
    for row, columns in sequences(batch):
        ids, types = (torch.tensor(array[row, columns][None]).long() for array in batch.inputs[:2])
        words, pair = theirs(ids, token_type_ids=types).to_tuple()
        for head, logits in ("mlm", words[0]), ("nsp", pair):
            for column, label, weight in zip(*(array[row] for array in batch.targets[head]), strict=True):
                if weight and column in columns:
                    scores = logits[column - columns[0]].log_softmax(0).numpy()
                    found.setdefault(f"{head}_loss", []).append(-scores[label])
                    found.setdefault(f"{head}_accuracy", []).append(scores.argmax() == label)
    assert rows.per_epoch % 4
    for batch_size in 4, 64:
        scores = bj.evaluate(bert, corpus, seq_len=24, batch_size=batch_size, precision="float32")
        assert scores == pytest.approx({name: np.mean(values) for name, values in found.items()}, abs=1e-5)


def test_a_run_scores_as_it_did_when_it_ended(run, corpus):
    assert bj.evaluate(run, corpus)["mlm_loss"] == pytest.approx(read_records(run)[-1]["mlm_loss"], abs=1e-3)


def test_raw_text_scores_as_it_does_when_prepared(run, toy_file, tmp_path):
    (tmp_path / "other.txt").write_text("bada bale.")
    corpus = bj.prepare(tmp_path / "other.txt", valid=toy_file, tokenizer=run, out=tmp_path / "corpus")
    assert bj.evaluate(run, toy_file) == bj.evaluate(run, corpus)


def test_a_hub_model_scores_well_on_real_raw_text(hub, real_data):
    scores = bj.evaluate(hub(TINY_HUB_MODEL), real_data / "pretrain/en-wikipedia/valid", eval_rows=256)
    # Word frequency alone gives a loss above 7. A flipped label would put NSP far below a half.
    assert scores["mlm_loss"] < 4.5 and scores["nsp_accuracy"] > 0.8
