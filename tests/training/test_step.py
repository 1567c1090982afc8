import os
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import optax
import pytest
import torch
import transformers

import bertjax as bj
from bertjax.batch import Batch, Targets
from bertjax.tasks.pretraining import Pretraining
from bertjax.training.loop import Trainer
from bertjax.training.metrics import read_records
from bertjax.training.sharding import Layout, all_devices, passes_needed
from bertjax.training.step import State, train_step
from bertjax.weights import weights_of
from tests.helpers import TINY_HUB_MODEL, assert_trees_close, sequences
from tests.training.gradients import gradients_of, packed_rows, small_network

NO_DROPOUT = {"dropout": 0, "attention_dropout": 0}


def unpacked(batch):
    """The same sequences and targets, one sequence a row."""
    found = list(sequences(batch))
    inputs = np.zeros((4, len(found), batch.inputs.token_ids.shape[1]), np.int32)
    targets = {
        head: Targets(*(np.zeros((len(found), each.shape[1]), each.dtype) for each in arrays))
        for head, arrays in batch.targets.items()
    }
    for new, (row, columns) in enumerate(found):
        inputs[:, new, : len(columns)] = [*(each[row, columns] for each in batch.inputs[:3]), columns * 0 + 1]
        for head, (positions, labels, weights) in batch.targets.items():
            own = np.isin(positions[row], columns) & (weights[row] > 0)
            for array, values in zip(
                targets[head], (positions[row] - columns[0], labels[row], 1), strict=True
            ):
                array[new] = own * values
    return Batch(bj.Inputs(*inputs), targets)


@pytest.mark.parametrize("objective", ["mlm+nsp", "ltr"])
def test_packed_rows_give_the_loss_and_gradients_of_their_sequences_unpacked(objective):
    batch = packed_rows(objective).batch(range(6))
    network = small_network(causal=objective == "ltr", **NO_DROPOUT)
    assert len(unpacked(batch).inputs.token_ids) > 12
    assert_trees_close(gradients_of(network, batch), gradients_of(network, unpacked(batch)), 2e-5)


def test_passes_give_the_loss_and_gradients_of_one_even_with_dropout():
    batch = packed_rows().batch(range(13))
    assert_trees_close(
        gradients_of(small_network(), batch, passes=3), gradients_of(small_network(), batch), 2e-5
    )


def test_eight_devices_give_the_loss_and_gradients_of_one_even_with_dropout(tmp_path):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    subprocess.run(
        [sys.executable, "-m", "tests.training.gradients", tmp_path / "8.npz"], env=environment, check=True
    )
    on_eight = dict(np.load(tmp_path / "8.npz"))
    assert on_eight.pop("devices") == 8
    assert_trees_close(on_eight, gradients_of(small_network(), packed_rows().batch(range(13))), 2e-5)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_bfloat16_gives_nearly_the_gradients_of_float32(monkeypatch, backend):
    if backend == "gpu":  # Accelerators' form of the product runs anywhere.
        monkeypatch.setattr(jax, "default_backend", lambda: backend)
    batch = packed_rows().batch(range(13))
    rough, exact = gradients_of(small_network("bfloat16"), batch), gradients_of(small_network(), batch)
    errors = {name: np.linalg.norm(rough[name] - exact[name]) / np.linalg.norm(exact[name]) for name in exact}
    # A key's bias shifts all of a query's scores alike, so its gradient is zero but for rounding.
    assert 0 < max(error for name, error in errors.items() if not name.endswith("key.bias")) < 0.05


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_whole_step_lowers_for_accelerators(monkeypatch, platform):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    network, optimizer = small_network("bfloat16"), bj.make_optimizer(bj.OptimizerConfig())
    state = State(weights_of(network), jax.eval_shape(optimizer.init, weights_of(network)))
    batch = Layout(all_devices(), 2).shard(packed_rows().batch(range(8)))
    step = jax.jit(partial(train_step, network, Pretraining.measure, optimizer))
    program = step.trace(state, batch, 0, 0).lower(lowering_platforms=(platform,)).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert sum("xbf16>" in each for each in products) > 0.9 * len(products)


def test_a_batch_without_targets_gives_zeros_not_nan():
    empty = jax.tree.map(np.zeros_like, packed_rows().batch(range(13)))
    assert all((each == 0).all() for each in gradients_of(small_network(), empty).values())


@pytest.mark.parametrize(("rows", "fit", "passes"), [(32, 40, 1), (256, 12, 32), (7, 3, 3), (4, 0, 4)])
def test_passes_fit_memory_and_avoid_padding(rows, fit, passes):
    assert passes_needed(rows, fit) == passes


def test_twenty_steps_give_pytorchs_loss_curve(hub, tmp_path):
    folder = hub(TINY_HUB_MODEL)
    bert = bj.load(folder)
    corpus = bj.prepare("demo:", out=tmp_path / "corpus", tokenizer=folder)
    settings = {
        "steps": 20,
        "warmup_steps": 4,
        "lr": 1e-3,
        "seq_len": 32,
        "batch_size": 4,
        "weight_decay": 0.5,
    }
    bj.pretrain(
        corpus,
        out=tmp_path / "run",
        init=bert,
        dropout=0,
        precision="float32",
        log_every=1,
        eval_rows=4,
        **settings,
    )
    ours = [each["train_loss"] for each in read_records(tmp_path / "run")]

    model = transformers.BertForPreTraining.from_pretrained(folder).eval()
    exempt = {name: "bias" in name or "LayerNorm" in name for name, _ in model.named_parameters()}
    groups = [
        {"params": [p for name, p in model.named_parameters() if exempt[name] == flag], "weight_decay": decay}
        for flag, decay in [(True, 0), (False, 0.5)]
    ]
    optimizer = torch.optim.AdamW(groups, 1e-3, eps=1e-6)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 4, 20)
    rows, theirs = bj.Rows(corpus.train, corpus.tokenizer, bj.RowConfig(seq_len=32)), []
    for step in range(20):
        inputs, targets = unpacked(rows.batch(range(4 * step, 4 * step + 4)))
        words = np.full(inputs.token_ids.shape, -100)
        row, slot = np.nonzero(targets["mlm"].weights)
        words[row, targets["mlm"].positions[row, slot]] = targets["mlm"].labels[row, slot]
        arrays = inputs.token_ids, inputs.sequence_ids, inputs.type_ids, words, targets["nsp"].labels.sum(1)
        ids, mask, types, words, pairs = (torch.tensor(each).long() for each in arrays)
        loss = model(ids, mask, types, labels=words, next_sentence_label=pairs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        theirs.append(loss.item())
    np.testing.assert_allclose(ours, theirs, atol=5e-4)
    trained = weights_of(bj.load(tmp_path / "run").network)["encoder.embeddings.tokens"]
    np.testing.assert_allclose(trained, model.bert.embeddings.word_embeddings.weight.detach(), atol=1e-4)


def test_a_step_reuses_the_memory_of_the_state_before_it():
    rows, network = packed_rows(), small_network(layers=1)
    trainer, optimizer = Trainer(network, Pretraining(rows, rows, 4), Layout(all_devices())), optax.sgd(0.1)
    state = trainer.start(weights_of(network), optimizer)
    (step,) = trainer.steps(state, optimizer, 0, range(1))
    assert all(each.is_deleted() for each in state.weights.values())
    assert step.tokens == np.count_nonzero(rows.batch(range(4)).inputs.sequence_ids)
