"""A small network over a trace's steps."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils import check_random_state
from torch import Tensor, nn

from stepdiv.core.ops import whole_number
from stepdiv.core.trace import Floats, Trace, as_traces
from stepdiv.toolkit.predict import fitting, labels
from stepdiv.toolkit.predict.confidence import can_be_judged
from stepdiv.toolkit.predict.grouping import problem_numbers
from stepdiv.toolkit.predict.step_features import StepwiseClassifier

CELLS = {"mlp": nn.Linear, "gru": nn.GRU, "lstm": nn.LSTM}
_BATCH, _PATIENCE = 64, 10


class _Network(nn.Module):
    """Each step goes through the cell; the score is from the outputs' mean, maximum and last."""

    def __init__(self, cell: str, inputs: int, hidden: int) -> None:
        super().__init__()
        self.cell = CELLS[cell](inputs, hidden)
        self.head = nn.Linear(3 * hidden, 1)

    def forward(self, sequences: list[Tensor]) -> Tensor:
        lengths = torch.tensor([len(sequence) for sequence in sequences])
        out = self.cell(nn.utils.rnn.pad_sequence(sequences))
        out = out.tanh() if isinstance(out, Tensor) else out[0]
        real = (torch.arange(len(out))[:, None] < lengths)[..., None]
        mean, most = (out * real).sum(0) / lengths[:, None], out.where(real, -1).amax(0)
        return self.head(torch.cat([mean, most, out[lengths - 1, range(len(lengths))]], 1))[:, 0]

    @torch.no_grad()
    def scores(self, sequences: list[Tensor]) -> Floats:
        parts = [self(sequences[i : i + _BATCH]) for i in range(0, len(sequences), _BATCH)]
        return torch.cat([torch.zeros(0), *parts]).double().numpy()


class SequenceClassifier(StepwiseClassifier):
    """
    Reads a trace's steps in order, however many there are. It runs on the CPU.

    Three networks are averaged. Each stops early on its own third of the problems, and those
    thirds calibrate the probabilities.

    Args:
        cell: "mlp", "gru" or "lstm".
        features: Columns of `Trace.to_dict`, such as ["entropy", "csd/js"]. By default, a set of
            statistics of all tokens and of digits, with the answer probe, the confidences and the
            extra statistics that the traces have.
        hidden_size: The cell's width.
        max_epochs: The most passes over the data.
        learning_rate: AdamW's.
        random_state: Seeds the folds, the weights and the batches.
        check_settings: Whether to refuse traces from another model, adapter or step rule than the
            others of the fit.
    """

    def __init__(
        self,
        cell: str = "gru",
        features: Sequence[str] | None = None,
        hidden_size: int = 16,
        max_epochs: int = 100,
        learning_rate: float = 0.01,
        random_state: int | None = 0,
        *,
        check_settings: bool = True,
    ) -> None:
        self.cell = cell
        self.features = features
        self.hidden_size = hidden_size
        self.max_epochs = max_epochs
        self.learning_rate = learning_rate
        self.random_state = random_state
        self.check_settings = check_settings

    def fit(self, X: Iterable[Trace], y: Any = None, *, sample_weight: Any = None) -> Self:
        """The arguments are those of `CorrectnessClassifier.fit`."""
        if self.cell not in CELLS:
            raise ValueError(f"cell must be one of {list(CELLS)}, got {self.cell!r}")
        traces = as_traces(X, "X")
        right, whole = labels.labels_of(traces, y), [*map(can_be_judged, traces)]
        weights, right, traces = labels.weighted(sample_weight, right, whole, traces)
        matrices, size = (
            self._fit_matrices(traces),
            whole_number(self.hidden_size, "hidden_size", 1),
        )
        of_steps = weights.repeat([*map(len, matrices)])
        self.scaling_ = fitting.fit_scaling(np.concatenate(matrices), of_steps)
        self.shape_ = [self.cell, len(self.features_), size]
        self.weights_: list[dict[str, Any]] = []
        sequences, random = self._sequences(matrices), check_random_state(self.random_state)

        def predict(train: labels.Indices, test: labels.Indices) -> Floats:
            self.weights_.append(self._train(sequences, right, weights, train, test, random))
            return self._network(self.weights_[-1]).scores([sequences[i] for i in test])

        splits = labels.folds(right, problem_numbers(traces), 3, self.random_state)
        every = np.arange(len(traces))
        held_out = labels.out_of_fold(predict, splits or [(every, every)], len(traces))
        self.calibration_ = fitting.fit_calibration(held_out, right, weights)
        return self

    def _log_odds(self, traces: list[Trace]) -> Floats:
        sequences = self._sequences(self._matrices(traces))
        scores = [self._network(weights).scores(sequences) for weights in self.weights_]
        return fitting.calibrated(self.calibration_, np.mean(scores, 0))

    def _sequences(self, matrices: list[Floats]) -> list[Tensor]:
        return [torch.from_numpy(fitting.scaled(self.scaling_, x)).float() for x in matrices]

    def _network(self, weights: dict[str, Any] | None, seed: int = 0) -> _Network:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            network = _Network(*self.shape_)  # type: ignore[arg-type]
        if weights:
            network.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
        return network

    @torch.enable_grad()
    def _train(
        self, sequences: list[Tensor], right: Any, weights: Any, train: Any, test: Any, random: Any
    ) -> dict[str, Any]:
        network, targets = self._network(None, random.randint(2**31)), torch.tensor(right).float()
        optimiser = torch.optim.AdamW(network.parameters(), self.learning_rate, weight_decay=0.1)
        shares = torch.tensor(weights / weights.mean()).float()
        lowest, best_epoch, best = math.inf, 0, {}
        for epoch in range(whole_number(self.max_epochs, "max_epochs", 1)):
            for batch in np.array_split(random.permutation(train), -(-len(train) // _BATCH)):
                scores = network([sequences[i] for i in batch])
                optimiser.zero_grad()
                nn.BCEWithLogitsLoss(shares[batch])(scores, targets[batch]).backward()
                optimiser.step()
            held_out = network.scores([sequences[i] for i in test])
            loss = fitting.log_loss(held_out, right[test], weights[test])
            if loss < lowest:
                lowest, best_epoch = loss, epoch
                best = {name: x.numpy().copy() for name, x in network.state_dict().items()}
            elif epoch - best_epoch >= _PATIENCE:
                break
        return best
