"""`molpath tune-nuclei`: fine-tune the nucleus network."""

from pathlib import Path

import click

from molpath_platform.cli.common import DIRECTORY, FILE, print_message


@click.command("tune-nuclei")
@click.argument("images", type=DIRECTORY)
@click.argument("masks", type=DIRECTORY)
@click.argument("output", type=FILE)
@click.option("--project", type=DIRECTORY, hidden=True, expose_value=False)
@click.option("--mpp", type=click.FloatRange(0.1, 1), required=True, help="The images' µm/px.")
@click.option("--steps", "step_count", type=click.IntRange(1), default=1000, show_default=True)
def tune_nuclei_command(
    images: Path, masks: Path, output: Path, mpp: float, step_count: int
) -> None:
    """Fine-tune the nucleus network on your own images and masks."""
    from molpath_platform.api.nucleus_tuning import tune_nuclei

    result = tune_nuclei(images, masks, output, mpp, step_count)
    for title, scores in (("Shipped", result.bundled_scores), ("Tuned", result.tuned_scores)):
        if scores:
            print(f"{title:8} Dice {scores.dice:.3f}, AJI {scores.aji:.3f}, PQ {scores.pq:.3f}")
    if result.test_image_count:
        print_message(
            f"Scored on the last {result.test_image_count} image(s), which were held out."
        )
    print_message(f"To use it, set `nuclei: {{weights: {output}}}`.")
