import numpy as np
import pytest
import torch
from transformers import BertForPreTraining

import bertjax as bj
from bertjax.objectives.job import Pretraining
from bertjax.training.loop import Trainer
from bertjax.training.reporting.metrics import read_records
from bertjax.training.sharding import Layout
from bertjax.weights import weights_of
from tests.helpers import SMALL_RUN, numbered_split, sequences
from tests.training.gradients import packed_rows, small_network


def diagnosed(network, weights=None, microbatches=1):
    trainer = Trainer(network, Pretraining(packed_rows(), 6), Layout.of_all_hosts(), microbatches)
    return list(trainer.diagnose(weights or weights_of(network), range(1)).values())


@pytest.mark.parametrize(("activation", "passed"), [("relu", 0), ("leaky_relu", 0.01)])
def test_units_that_were_killed_are_found_with_the_gradient_that_they_pass(activation, passed):
    network = small_network(layers=3, activation=activation, options={"remat": True, "scan": True})
    bias = "encoder.layers.{}.up.bias".format
    killed = {
        bias(0): np.repeat([-100, 100], [16, 48]),
        bias(1): np.full(64, 100),
        bias(2): np.full(64, -100),
    }
    weights = weights_of(network) | {name: weight.astype(np.float32) for name, weight in killed.items()}
    some, none, all_units = diagnosed(network, weights, microbatches=2)
    assert [layer["never_active"] for layer in (some, none, all_units)] == [0.25, 0, 1]
    assert some["rates"] == [16, *[0] * 18, 48] and some["mean_rate"] == 0.75
    assert [none["gradient_passed"], all_units["gradient_passed"]] == pytest.approx([1, passed])


def test_rates_and_gradients_are_those_that_pytorch_finds_without_padding_or_dropout(tmp_path):
    network, batch = small_network(), packed_rows().batch(range(6))
    bj.Bert(network, numbered_split([[135]])[1]).export_hf(tmp_path)
    model, (inputs, targets) = BertForPreTraining.from_pretrained(tmp_path).eval(), batch
    found = []
    model.bert.encoder.layer[0].intermediate.dense.register_forward_hook(
        lambda *arguments: found.append(arguments[2])
    )
    ids, loss = torch.tensor(inputs.sequence_ids), 0
    outputs = model(
        torch.tensor(inputs.token_ids),
        attention_mask=(ids[:, :, None] == ids[:, None])[:, None],
        token_type_ids=torch.tensor(inputs.type_ids),
        position_ids=torch.tensor(inputs.positions),
        output_hidden_states=True,
    )
    pooled = torch.tanh(model.bert.pooler.dense(outputs.hidden_states[-1]))
    for name, logits in ("mlm", outputs.prediction_logits), ("nsp", model.cls.seq_relationship(pooled)):
        rows, slots = np.nonzero(targets[name].weights)
        labels = torch.tensor(targets[name].labels[rows, slots]).long()
        loss += torch.nn.functional.cross_entropy(logits[rows, targets[name].positions[rows, slots]], labels)
    (gradient,) = torch.autograd.grad(loss, found)
    first = diagnosed(network)[0]
    assert (ids == 0).any() and len(list(sequences(batch))) > 6
    assert first["mean_rate"] == pytest.approx((found[0][ids > 0] > 0).float().mean().item(), abs=1e-3)
    assert first["gradient"] == pytest.approx(gradient.norm().item(), rel=1e-3)


def test_a_run_records_them_with_its_scores_and_ends_as_it_would_without(corpus, run, tmp_path):
    bert = bj.pretrain(corpus, out=tmp_path, **SMALL_RUN, diagnostics=True, eval_every=10)
    records = [record for record in read_records(tmp_path) if "activations" in record]
    assert [(record["step"], list(record["activations"])) for record in records] == [
        (10, ["encoder.layers.0"]),
        (20, ["encoder.layers.0"]),
    ]
    assert bert.summary["mlm_loss"] == read_records(run)[-1]["mlm_loss"]
