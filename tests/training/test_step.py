import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers

import bertjax as bj
from bertjax.batch import Batch, Targets
from bertjax.model.ops.matmul import matmul
from bertjax.objectives.job import Pretraining
from bertjax.system import runtime
from bertjax.training.loop import Trainer
from bertjax.training.reporting.metrics import read_records
from bertjax.training.sharding import Layout
from bertjax.weights import weights_of, with_weights
from tests.helpers import TINY_HUB_MODEL, assert_trees_close, command, finish, sequences, their_toy, toy_text
from tests.training.gradients import FROZEN, contrast_gradients, gradients_of, packed_rows, small_network

NO_DROPOUT = {"dropout": 0, "attention_dropout": 0}


def unpacked(batch):
    """The same sequences and targets, one sequence a row."""
    found = list(sequences(batch))
    inputs = np.zeros((4, len(found), batch.inputs.token_ids.shape[1]), np.int32)
    targets = {
        head: Targets(*(np.zeros((len(found), array.shape[1]), array.dtype) for array in arrays))
        for head, arrays in batch.targets.items()
    }
    for new, (row, columns) in enumerate(found):
        inputs[:, new, : len(columns)] = [
            *(array[row, columns] for array in batch.inputs[:3]),
            columns * 0 + 1,
        ]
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


@pytest.fixture(scope="module")
def plain():
    """With dropout, on one device, in one pass."""
    return gradients_of(small_network(layers=3), packed_rows().batch(range(13)))


@pytest.mark.parametrize(("microbatches", "options"), [(3, {}), (1, {"remat": True}), (1, {"scan": True})])
def test_microbatches_remat_and_scan_leave_the_loss_and_gradients_as_they_are(plain, microbatches, options):
    network = small_network(layers=3, options=options)
    assert_trees_close(gradients_of(network, packed_rows().batch(range(13)), microbatches), plain, 2e-5)


@pytest.fixture(scope="module")
def contrast():
    """Taken directly, with no step around the network."""
    network = small_network(heads=["mlm", "contrast"], pooler=False)
    rows = packed_rows("mlm+contrast")
    inputs, targets = rows.batch(range(13))

    def loss(weights):
        positions = {head: wanted.positions for head, wanted in targets.items()}
        logits = with_weights(network, weights)(inputs, positions, bj.Noise.for_step(3, 7, np.arange(13)))
        means = {
            f"{head}_loss": jnp.average(
                rows.objectives[head].loss(logits[head], wanted), weights=wanted.weights
            )
            for head, wanted in targets.items()
        }
        return means["mlm_loss"] + 2 * means["contrast_loss"], means

    (total, means), gradients = jax.jit(jax.value_and_grad(loss, has_aux=True))(weights_of(network))
    return {"loss": total} | means | gradients


def without_frozen(gradients):
    return {name: gradient for name, gradient in gradients.items() if not name.startswith(FROZEN)}


@pytest.mark.parametrize("microbatches", [1, 4])
def test_a_loss_over_the_whole_batch_is_exact_in_any_number_of_microbatches(contrast, microbatches):
    assert_trees_close(contrast_gradients(microbatches=microbatches), contrast, 5e-5)


def test_frozen_weights_get_no_gradient_and_change_no_other(plain):
    found = gradients_of(small_network(layers=3), packed_rows().batch(range(13)), 2, frozen=FROZEN)
    assert_trees_close(found, without_frozen(plain), 2e-5)


def test_eight_devices_give_the_loss_and_gradients_of_one_also_with_fsdp(plain, contrast, tmp_path):
    finish(command(tmp_path, module="tests.training.gradients", devices=8))
    for name in "copies", "fsdp":
        assert_trees_close(dict(np.load(tmp_path / f"{name}.npz")), plain, 2e-5)
    assert_trees_close(dict(np.load(tmp_path / "contrast.npz")), without_frozen(contrast), 5e-5)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_bfloat16_gives_nearly_the_gradients_of_float32(monkeypatch, backend):
    if backend == "gpu":  # Accelerators' form of the product runs anywhere.
        monkeypatch.setattr(jax, "default_backend", lambda: backend)
    batch = packed_rows().batch(range(13))
    rough, exact = gradients_of(small_network("bfloat16"), batch), gradients_of(small_network(), batch)
    errors = {name: np.linalg.norm(rough[name] - exact[name]) / np.linalg.norm(exact[name]) for name in exact}
    # A key's bias shifts all of a query's scores alike, so its gradient is zero but for rounding.
    assert 0 < max(error for name, error in errors.items() if not name.endswith("key.bias")) < 0.05


def test_a_batch_without_targets_gives_zeros_not_nan():
    empty = jax.tree.map(np.zeros_like, packed_rows().batch(range(13)))
    assert all((gradient == 0).all() for gradient in gradients_of(small_network(), empty).values())


@pytest.mark.parametrize(
    "family", ["bert", *(pytest.param(name, marks=pytest.mark.slow) for name in ("roberta", "modernbert"))]
)
def test_twenty_steps_give_pytorchs_loss_curve(hub, tmp_path, family):
    pairs = family == "bert"
    folder = hub(TINY_HUB_MODEL) if pairs else their_toy(family, "MaskedLM", tmp_path / "start")
    bert = bj.load(folder)
    text = "demo:" if pairs else toy_text().split("\n\n")
    corpus = bj.prepare(text, out=tmp_path / "corpus", tokenizer=folder)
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
    ours = [record["train_loss"] for record in read_records(tmp_path / "run")]

    model = transformers.AutoModelForPreTraining if pairs else transformers.AutoModelForMaskedLM
    model = model.from_pretrained(folder).eval()
    exempt = {name: "bias" in name or "norm" in name.lower() for name, _ in model.named_parameters()}
    groups = [
        {"params": [p for name, p in model.named_parameters() if exempt[name] == flag], "weight_decay": decay}
        for flag, decay in [(True, 0), (False, 0.5)]
    ]
    optimizer = torch.optim.AdamW(groups, 1e-3, eps=1e-6)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 4, 20)
    config = bj.RowConfig("mlm+nsp" if pairs else "mlm", seq_len=32)
    rows, theirs = bj.Rows(corpus.train, corpus.tokenizer, config), []
    for step in range(20):
        inputs, targets = unpacked(rows.batch(range(4 * step, 4 * step + 4)))
        words = np.full(inputs.token_ids.shape, -100)
        row, slot = np.nonzero(targets["mlm"].weights)
        words[row, targets["mlm"].positions[row, slot]] = targets["mlm"].labels[row, slot]
        arrays = inputs.token_ids, inputs.sequence_ids, inputs.type_ids, words
        ids, mask, types, words = (torch.tensor(array).long() for array in arrays)
        if pairs:
            follows = torch.tensor(targets["nsp"].labels.sum(1))
            loss = model(ids, mask, types, labels=words, next_sentence_label=follows).loss
        else:
            loss = model(ids, mask, labels=words).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        theirs.append(loss.item())
    np.testing.assert_allclose(ours, theirs, atol=5e-4)
    trained = weights_of(bj.load(tmp_path / "run").network)["encoder.embeddings.tokens"]
    np.testing.assert_allclose(trained, model.get_input_embeddings().weight.detach(), atol=1e-4)


def first_step(rows=4):
    network, optimizer = small_network(layers=1), optax.sgd(0.1)
    trainer = Trainer(network, Pretraining(packed_rows(), rows), Layout.of_all_hosts())
    state = trainer.start(weights_of(network), optimizer)
    (step,) = trainer.steps(state, optimizer, 0, range(1))
    return trainer, state, step


def test_a_step_reuses_the_memory_of_the_state_before_it():
    _, state, step = first_step()
    assert all(weight.is_deleted() for weight in state.weights.values())
    assert step.scalars["tokens"] == np.count_nonzero(packed_rows().batch(range(4)).inputs.sequence_ids)


def test_a_step_that_turns_out_not_to_fit_is_divided_further(monkeypatch):
    needs, (_, _, whole) = iter([2**60, 0, 2**60]), first_step()
    monkeypatch.setattr(runtime, "bytes_needed", lambda _: next(needs))
    trainer, _, step = first_step()
    assert trainer.program.microbatches == 2
    assert_trees_close(step.state.weights, whole.state.weights, 1e-5)
    with pytest.raises(bj.UsageError, match="not even one row"):
        first_step(rows=1)


def test_an_accelerator_sums_a_biases_gradient_in_float32(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    x, kernel = jnp.ones((4099, 2), jnp.bfloat16), jnp.ones((2, 2))
    output, pull_back = jax.vjp(lambda bias: matmul(x, kernel, jnp.bfloat16, bias), jnp.zeros(2))
    assert output.dtype == jnp.bfloat16
    assert pull_back(jnp.ones_like(output))[0].tolist() == [4099, 4099]  # bfloat16 has no such number.
