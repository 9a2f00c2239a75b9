"""Train the bundled nucleus weights on the TNBC set and simulated tiles.

The TNBC set was annotated by Naylor et al. (IEEE TMI 2019), and is under CC BY 4.0.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch

from molpath_platform.demo.tissue import Morphology, Stain, draw_tissue
from molpath_platform.nuclei.annotated_images import read_examples
from molpath_platform.nuclei.augmentation import TrainingExample
from molpath_platform.nuclei.network import NucleusNet, save_network
from molpath_platform.nuclei.training import run_training_steps

CREDIT = "Trained on the TNBC set, annotated by Naylor et al., IEEE TMI 2019 (CC BY 4.0)."
_MPP = 0.25
_SIMULATED_TILE_COUNT = 24
_SIMULATED_WEIGHT_RATIO = 0.08
"""The total sampling weight of the simulated tiles, relative to that of the real images."""


def simulate_example(weight: float, rng: np.random.Generator) -> TrainingExample:
    """Simulate a 768 px tile with random morphology and the sampling weight `weight`."""
    labels = np.zeros((768, 768), np.int32)
    morphology = Morphology(rng.random(), rng.random(), 3, has_vacuoles=rng.random() < 0.3)
    stain = Stain(strength=0.7)
    rgb = draw_tissue((768, 768), _MPP, morphology, stain, rng, has_edge=False, labels=labels)
    return TrainingExample(rgb, labels, _MPP, weight)


def load_training_set(tnbc_directory: Path, held_out_patients: list[str]) -> list[TrainingExample]:
    """Return the TNBC images, except those of `held_out_patients`, and the simulated tiles."""
    tnbc_examples = read_examples(tnbc_directory / "images", tnbc_directory / "masks", _MPP)
    real_examples = [
        example for stem, example in tnbc_examples.items() if stem[:2] not in held_out_patients
    ]
    real_weight = sum(example.weight for example in real_examples)
    tile_weight = _SIMULATED_WEIGHT_RATIO * real_weight / _SIMULATED_TILE_COUNT
    rng = np.random.default_rng(0)
    simulated_examples = [simulate_example(tile_weight, rng) for _ in range(_SIMULATED_TILE_COUNT)]
    return real_examples + simulated_examples


def main() -> None:
    """Train a network from random weights and save it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tnbc", type=Path, help="directory that contains images/ and masks/")
    parser.add_argument("output", type=Path, help="safetensors file to write")
    parser.add_argument("--steps", type=int, default=28_000, help="number of optimiser steps")
    parser.add_argument("--hold-out", nargs="*", default=[], help="patient IDs, such as 05")
    arguments = parser.parse_args()

    examples = load_training_set(arguments.tnbc, arguments.hold_out)
    torch.manual_seed(0)
    network = NucleusNet()
    losses = []
    start_time = time.monotonic()
    for loss in run_training_steps(
        network, examples, step_count=arguments.steps, learning_rate=4e-3
    ):
        losses.append(loss)
        if len(losses) % 500 == 100:
            elapsed_s = time.monotonic() - start_time
            print(f"{len(losses)}: {np.mean(losses[-100:]):.4f}, {elapsed_s:.0f} s")
    save_network(network, arguments.output, CREDIT)


if __name__ == "__main__":
    main()
