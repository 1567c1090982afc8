import numpy as np
import torch
from flax import nnx

from bertjax.model.bilstm import BiLSTM
from bertjax.weights import weights_of, with_weights


def test_a_packed_row_gives_what_pytorch_gives_for_each_sequence_alone():
    torch.manual_seed(0)
    theirs = torch.nn.LSTM(5, 4, 2, bidirectional=True).requires_grad_(False)
    ours, weights = nnx.eval_shape(lambda: BiLSTM(5, 8, np.float32, nnx.Rngs(0))), {}
    for direction, suffix in ("forward", ""), ("backward", "_reverse"):
        for layer in range(2):
            part = {
                k: getattr(theirs, f"{k}_l{layer}{suffix}").numpy()
                for k in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            }
            weights |= {
                f"{direction}.{layer}.gates.kernel": part["weight_ih"].T,
                f"{direction}.{layer}.gates.bias": part["bias_ih"]
                + part["bias_hh"]
                - np.repeat([0, 1, 0, 0], 4),
                f"{direction}.{layer}.recurrent": part["weight_hh"].T,
            }
    assert weights.keys() == weights_of(ours).keys()
    x, sequence_ids = torch.randn(10, 5), np.array([[1, 1, 1, 2, 2, 2, 2, 2, 0, 0]])
    found = nnx.jit(BiLSTM.__call__)(with_weights(ours, weights), x.numpy()[None], sequence_ids)[0]
    np.testing.assert_allclose(found[:8], torch.cat([theirs(x[:3])[0], theirs(x[3:8])[0]]), atol=1e-5)
