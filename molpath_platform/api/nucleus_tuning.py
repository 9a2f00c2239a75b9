"""Fine-tune the nucleus network on a user's annotated images."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from molpath_platform.engine.progress import track_progress
from molpath_platform.errors import ConfigError
from molpath_platform.nuclei.annotated_images import read_examples
from molpath_platform.nuclei.columns import BUNDLED_WEIGHTS_PATH
from molpath_platform.nuclei.network import load_network, save_network
from molpath_platform.nuclei.scores import score_labels
from molpath_platform.nuclei.segment import segment_nuclei
from molpath_platform.nuclei.training import run_training_steps

_LEARNING_RATE = 5e-4
_IMAGES_PER_TEST_IMAGE = 5


class MeanScores(NamedTuple):
    """Hold segmentation scores, averaged over the held-out images."""

    dice: float
    aji: float
    pq: float


@dataclass(frozen=True)
class TuningResult:
    """Compare the bundled and the tuned weights. The scores are None if no image was held out."""

    test_image_count: int
    bundled_scores: MeanScores | None
    tuned_scores: MeanScores | None


def tune_nuclei(
    image_directory: Path, mask_directory: Path, output_path: Path, mpp: float, step_count: int
) -> TuningResult:
    """Fine-tune the bundled weights on four fifths of the images, and score them on the rest.

    Args:
        image_directory: The RGB images.
        mask_directory: The label image of each.
        output_path: The `.safetensors` file to write.
        mpp: The images' µm/px.
        step_count: The number of optimiser steps.
    """
    if output_path.suffix != ".safetensors":
        raise ConfigError(f"{output_path}: the name of the new weights must end with .safetensors.")
    examples = list(read_examples(image_directory, mask_directory, mpp).values())
    # The files of one slide tend to sort together, so the last ones make the most independent test.
    training_count = len(examples) - len(examples) // _IMAGES_PER_TEST_IMAGE
    test_examples = examples[training_count:]
    network = load_network(BUNDLED_WEIGHTS_PATH)
    steps = run_training_steps(
        network, examples[:training_count], step_count=step_count, learning_rate=_LEARNING_RATE
    )
    for _ in track_progress(steps, "training", step_count):
        pass
    save_network(network, output_path)

    def score_weights(path: Path) -> MeanScores | None:
        scores = [
            score_labels(example.labels, segment_nuclei(example.rgb, mpp, weights=path))
            for example in test_examples
        ]
        return MeanScores(*np.mean(scores, axis=0)) if scores else None

    return TuningResult(
        len(test_examples), score_weights(BUNDLED_WEIGHTS_PATH), score_weights(output_path)
    )
