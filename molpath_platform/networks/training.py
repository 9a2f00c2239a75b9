"""The training loop of every tile classifier."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from molpath_platform.devices import configure_malloc, count_usable_cores
from molpath_platform.errors import StudyError
from molpath_platform.networks.augment import Augmentation
from molpath_platform.networks.checkpoints import (
    LearningCurve,
    TrainingState,
    copy_to_cpu,
    restore_checkpoint,
    save_checkpoint,
)
from molpath_platform.networks.classifier import TileClassifier, convert_tensor_to_images
from molpath_platform.networks.tile_dataset import TileDataset
from molpath_platform.streaming.feeder import get_feeder

_CPU_VALIDATION_BATCH_SIZE = 256
# The feeder joins these into its own batches, and pins the memory of those that wait.
_GPU_VALIDATION_BATCH_SIZE = 64
_MAX_READER_THREADS = 8


@dataclass(frozen=True)
class TrainingConfig:
    """Configure the training of a tile classifier.

    Attributes:
        build_optimizer: Builds the optimizer of a network.
        augmentation: Applied to every training batch.
        epochs: Maximum number of epochs.
        early_stopping_epochs: Training stops after this many epochs without improvement.
        batch_size: Maximum number of tiles per step.
        monitor: The validation metric that selects the best epoch.
        decay_per_step: The learning rate is divided by `1 + decay_per_step * step`.
        use_class_weights: Whether to weight the loss by inverse class frequency.
        max_ratio: If set, an epoch samples from each class at most this multiple of the tile
            count of the rarest class.
    """

    build_optimizer: Callable[[TileClassifier], torch.optim.Optimizer]
    augmentation: Augmentation
    epochs: int
    early_stopping_epochs: int
    batch_size: int
    monitor: Literal["loss", "accuracy"] = "loss"
    decay_per_step: float = 0
    use_class_weights: bool = False
    max_ratio: float | None = None


def train_classifier(
    network: TileClassifier,
    training_set: TileDataset,
    validation_set: TileDataset,
    config: TrainingConfig,
    *,
    seed: int,
    checkpoint_path: Path | None = None,
) -> tuple[LearningCurve, np.ndarray]:
    """Train `network` in place on the default device, and restore its best epoch.

    Args:
        network: The classifier to train.
        training_set: The tiles to fit.
        validation_set: The tiles that select the best epoch.
        config: Hyperparameters.
        seed: Seeds the sampling and augmentation of every epoch.
        checkpoint_path: A file that is written after each epoch. If it exists, training resumes
            from it, with the same result as an uninterrupted run.

    Returns:
        The learning curve, and the best epoch's (n, n_outputs) logits on `validation_set`.

    Raises:
        StudyError: The validation logits are not finite.
    """
    configure_malloc()
    torch.backends.cudnn.deterministic = True
    trainer = _Trainer(network.move_to_device(), training_set, config)
    state = trainer.state
    if checkpoint_path is not None and checkpoint_path.exists():
        restore_checkpoint(checkpoint_path, state)
    while not _should_stop(state.curve, config):
        train_loss = trainer.train_epoch(np.random.default_rng([seed, len(state.curve)]))
        trainer.validate_epoch(validation_set, train_loss)
        if checkpoint_path is not None:
            save_checkpoint(checkpoint_path, state)
    logits = state.best_tensors.pop("logits")
    network.load_state_dict(state.best_tensors)
    # This process outlives its GPU lock, and the next holder needs the activations' memory.
    torch.cuda.empty_cache()
    return state.curve, logits.numpy()


def find_best_epoch(curve: LearningCurve, config: TrainingConfig) -> int:
    """Return the index in `curve` of the best epoch by `config.monitor`. Loss breaks ties."""

    def get_sort_key(index: int) -> tuple[float, float]:
        accuracy = curve[index]["validation_accuracy"] if config.monitor == "accuracy" else 0
        return -accuracy, curve[index]["validation_loss"]

    return min(range(len(curve)), key=get_sort_key, default=0)


def select_training_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype in which networks are trained on `device`.

    bfloat16 is preferred on CUDA, because it needs no loss scaling, which makes most optimizers
    wait for the device at every step.
    """
    if device.type != "cuda":
        return torch.float32
    is_supported = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_supported else torch.float16


def autocast_for_training(dtype: torch.dtype) -> AbstractContextManager[object]:
    """Return the autocast context of `dtype`, a result of `select_training_dtype`."""
    return nullcontext() if dtype == torch.float32 else torch.autocast("cuda", dtype)


class _Trainer:
    """Run training and validation epochs of a network that is already on its device."""

    def __init__(
        self, network: TileClassifier, training_set: TileDataset, config: TrainingConfig
    ) -> None:
        self._network = network
        self._training_set = training_set
        self._config = config
        self._device = network.mean.device
        self._feeder = get_feeder(str(self._device))
        self._reader_thread_count = (
            1 if self._device.type == "cpu" else min(_MAX_READER_THREADS, count_usable_cores())
        )
        self._dtype = select_training_dtype(self._device)
        scaler = torch.GradScaler("cuda", enabled=self._dtype == torch.float16)
        self.state = TrainingState(network, config.build_optimizer(network), scaler)
        self._initial_learning_rate = self.state.optimizer.param_groups[0]["lr"]
        class_counts = np.bincount(training_set.labels, minlength=network.spec.n_outputs)
        class_weights = class_counts.sum() / len(class_counts) / np.maximum(class_counts, 1)
        self._class_weights = torch.tensor(class_weights, dtype=torch.float32)

    def train_epoch(self, rng: np.random.Generator) -> float:
        """Train for one epoch, and return the mean loss."""
        config = self._config
        torch.manual_seed(int(rng.integers(2**31)))
        indices = _sample_epoch_indices(self._training_set.labels, config.max_ratio, rng)
        batches = _split_batches(indices, config.batch_size)
        first_step = len(self.state.curve) * len(batches)
        class_weights = self._class_weights.to(self._device) if config.use_class_weights else None
        total_loss = torch.zeros((), device=self._device)
        self._network.train()
        with self._training_set.open_reader() as read_batch:
            uploads = self._feeder.upload_batches(read_batch, batches, self._reader_thread_count)
            for step, (tiles, labels) in enumerate(uploads, first_step):
                for group in self.state.optimizer.param_groups:
                    group["lr"] = self._initial_learning_rate / (1 + config.decay_per_step * step)
                total_loss += self._train_batch(tiles, labels, class_weights) * len(labels)
        return float(total_loss) / len(indices)

    def validate_epoch(self, validation_set: TileDataset, train_loss: float) -> None:
        """Append the epoch's metrics to the curve, and copy the weights if they are the best."""
        config = self._config
        curve = self.state.curve
        logits = self._compute_logits(validation_set)
        if not logits.isfinite().all():
            raise StudyError(
                f"Training diverged in epoch {len(curve) + 1}: the validation logits are not "
                "finite. Lower `learning_rate` in the options."
            )
        labels = torch.from_numpy(validation_set.labels)
        class_weights = (
            self._class_weights if config.use_class_weights or config.max_ratio else None
        )
        curve.append(
            {
                "epoch": len(curve) + 1,
                "train_loss": train_loss,
                "validation_loss": float(cross_entropy(logits, labels, class_weights)),
                "validation_accuracy": float((logits.argmax(dim=1) == labels).float().mean()),
            }
        )
        if find_best_epoch(curve, config) == len(curve) - 1:
            self.state.best_tensors = copy_to_cpu(self._network.state_dict()) | {"logits": logits}

    def _compute_logits(self, dataset: TileDataset) -> Tensor:
        is_cpu = self._device.type == "cpu"
        batch_size = _CPU_VALIDATION_BATCH_SIZE if is_cpu else _GPU_VALIDATION_BATCH_SIZE
        batches = _split_batches(np.arange(len(dataset.labels)), batch_size)
        thread_count = self._reader_thread_count
        with dataset.open_reader() as read_batch, ThreadPoolExecutor(thread_count) as executor:
            tiles_and_labels = executor.map(read_batch, batches, buffersize=thread_count)
            chunks = ((None, tiles) for tiles, _ in tiles_and_labels)
            outputs = self._feeder.map_chunks(self._network.build_network(), chunks)
            return torch.from_numpy(np.vstack([logits for _, logits in outputs]))

    def _train_batch(self, tiles: Tensor, labels: Tensor, class_weights: Tensor | None) -> Tensor:
        """Take one optimizer step, and return the detached loss."""
        images = self._config.augmentation(convert_tensor_to_images(tiles))
        with autocast_for_training(self._dtype):
            loss = cross_entropy(self._network(images), labels, class_weights)
        self.state.optimizer.zero_grad()
        self.state.scaler.scale(loss).backward()
        self.state.scaler.step(self.state.optimizer)
        self.state.scaler.update()
        return loss.detach()


def _split_batches(indices: np.ndarray, max_batch_size: int) -> list[np.ndarray]:
    """Split `indices` nearly equally, because batch normalization fails on a single tile."""
    return np.array_split(indices, math.ceil(len(indices) / max_batch_size))


def _should_stop(curve: LearningCurve, config: TrainingConfig) -> bool:
    epochs_since_best = len(curve) - 1 - find_best_epoch(curve, config)
    return len(curve) >= config.epochs or epochs_since_best >= config.early_stopping_epochs


def _sample_epoch_indices(
    labels: np.ndarray, max_ratio: float | None, rng: np.random.Generator
) -> np.ndarray:
    """Return one epoch's shuffled indices into `labels`, undersampling classes to `max_ratio`."""
    indices_by_class = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    max_count = None if max_ratio is None else int(max_ratio * min(map(len, indices_by_class)))
    samples = [rng.permutation(indices)[:max_count] for indices in indices_by_class]
    return rng.permutation(np.concatenate(samples))
