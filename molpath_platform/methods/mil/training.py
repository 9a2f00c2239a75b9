"""Train a MIL head on each inner split, starting from the ridge model of the mean embedding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from molpath_platform.devices import get_default_device
from molpath_platform.methods.base import FitResult, IndexArray, Target, TrainingData
from molpath_platform.methods.common.linear import tune_ridge
from molpath_platform.methods.common.spill import SpillFile, concatenate_rows
from molpath_platform.methods.mil.batch import TileBatch
from molpath_platform.methods.mil.losses import compute_loss
from molpath_platform.methods.mil.network import SHARED_ARRAY_NAMES, HeadFactory, MilNetwork
from molpath_platform.methods.mil.options import MilOptions
from molpath_platform.methods.mil.tiles import TileBag, sample_tiles

_MIN_STEPS_PER_EPOCH = 8
_MIN_RELATIVE_STD = 1e-6


def train_ensemble(
    build_head: HeadFactory, training: TrainingData, options: MilOptions, window_tiles: int | None
) -> FitResult:
    """Train one network for each of `training.splits`.

    Args:
        build_head: The head's factory.
        training: The patients, their target values and the inner splits.
        options: The trainer's options.
        window_tiles: The result of `MilMethod.get_window_tiles`.

    Returns:
        The networks' states stacked along a leading axis, with the `SHARED_ARRAY_NAMES` arrays.
    """
    spill_file = SpillFile.for_training(training)
    bags = [
        sample_tiles(patient, options.max_tiles, window_tiles, training.seed, spill_file)
        for patient in training.patients
    ]
    feature_mean, feature_std = _compute_feature_statistics(bags)
    target, target_mean, target_std = _standardize_target(training.target)
    patient_means = np.array([patient.mean for patient in training.patients])
    ridge = tune_ridge((patient_means - feature_mean) / feature_std, target, training.splits, None)

    device = get_default_device()
    trainer = Trainer(
        bags,
        target,
        torch.tensor(feature_mean, device=device),
        torch.tensor(feature_std, device=device),
        options,
    )
    held_out = np.full((len(bags), target.n_outputs), np.nan)
    states = []
    for split_index, (training_indices, validation_indices) in enumerate(training.splits):
        torch.manual_seed(training.seed + split_index)
        linear_model = ridge.inner_models[split_index]
        network = MilNetwork(
            build_head,
            torch.from_numpy(linear_model.weights),
            torch.from_numpy(linear_model.bias[None]),
            is_windowed=window_tiles is not None,
        ).to(device)
        state, outputs = trainer.train_network(network, training_indices, validation_indices)
        held_out[validation_indices] = outputs.cpu().double().numpy() * target_std + target_mean
        states.append(state)

    arrays = {
        name: torch.stack([state[name] for state in states]).cpu().numpy() for name in states[0]
    }
    statistics = (feature_mean, feature_std, [target_mean], [target_std])
    for name, values in zip(SHARED_ARRAY_NAMES, statistics, strict=True):
        arrays[name] = np.array(values, np.float32)
    return FitResult(arrays, held_out)


@dataclass(frozen=True)
class Trainer:
    """Train networks on subsets of `bags`, on the device of `feature_mean`."""

    bags: Sequence[TileBag]
    target: Target
    feature_mean: Tensor
    feature_std: Tensor
    options: MilOptions

    def train_network(
        self, network: MilNetwork, training_indices: IndexArray, validation_indices: IndexArray
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Train `network` with early stopping. The untrained network is also a candidate.

        Args:
            network: The network, which is modified in place.
            training_indices: The bags to train on.
            validation_indices: The bags whose loss selects the epoch.

        Returns:
            The state at the best epoch, and its validation outputs, shape (bags, outputs).
        """
        options = self.options
        optimizer = torch.optim.AdamW(
            network.parameters(),
            options.learning_rate,
            weight_decay=options.weight_decay,
            fused=True,
        )
        validation_target = self.target[validation_indices]
        best_epoch = 0
        best_state = network.copy_state()
        best_outputs = self._predict_bags(network, validation_indices)
        best_loss = compute_loss(best_outputs, validation_target).item()
        if not math.isfinite(best_loss):
            raise ValueError(
                f"The validation loss of the untrained {type(network.head).__name__} is "
                f"{best_loss}. Check that its outputs are finite and exclude the padding."
            )
        for epoch in range(1, options.epochs + 1):
            self.train_epoch(network, optimizer, training_indices)
            outputs = self._predict_bags(network, validation_indices)
            loss = compute_loss(outputs, validation_target).item()
            if loss < best_loss:
                best_epoch = epoch
                best_state = network.copy_state()
                best_outputs = outputs
                best_loss = loss
            elif epoch == best_epoch + options.patience:
                break
        return best_state, best_outputs

    def train_epoch(
        self, network: MilNetwork, optimizer: torch.optim.Optimizer, indices: IndexArray
    ) -> None:
        """Train on the bags at `indices`, without reading any value back from the device.

        A small cohort is repeated, so that an epoch has at least `_MIN_STEPS_PER_EPOCH` steps.
        """
        network.train()
        batch_count = math.ceil(len(indices) / self.options.batch_patients)
        for _ in range(math.ceil(_MIN_STEPS_PER_EPOCH / batch_count)):
            shuffled_indices = indices[torch.randperm(len(indices)).numpy()]
            for batch_indices in np.array_split(shuffled_indices, batch_count):
                outputs = network(self._build_batch(batch_indices)).bags
                loss = compute_loss(outputs, self.target[batch_indices]) / len(batch_indices)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

    @torch.no_grad()
    def _predict_bags(self, network: MilNetwork, indices: IndexArray) -> Tensor:
        network.eval()
        batches = np.array_split(indices, math.ceil(len(indices) / self.options.batch_patients))
        return torch.cat([network(self._build_batch(batch)).bags for batch in batches])

    def _build_batch(self, indices: IndexArray) -> TileBatch:
        bags = [self.bags[index] for index in indices]
        return TileBatch(bags, self.feature_mean, self.feature_std)


def _compute_feature_statistics(bags: Sequence[TileBag]) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's mean and standard deviation over tiles, weighting bags equally."""
    bag_means = []
    bag_variances = []
    for bag in bags:
        features = concatenate_rows([slide.features for slide in bag]).astype(np.float64)
        bag_means.append(features.mean(axis=0))
        bag_variances.append(features.var(axis=0))
    std = np.sqrt(np.mean(bag_variances, axis=0) + np.var(bag_means, axis=0))
    std = np.where(std > _MIN_RELATIVE_STD * std.max(), std, 1)
    return np.mean(bag_means, axis=0).astype(np.float32), std.astype(np.float32)


def _standardize_target(target: Target) -> tuple[Target, float, float]:
    """Return the target, its mean and its standard deviation. Only a number is standardised."""
    if target.kind != "number":
        return target, 0.0, 1.0
    mean = target.values.mean()
    std = target.values.std() or 1.0
    return replace(target, values=(target.values - mean) / std), mean, std
