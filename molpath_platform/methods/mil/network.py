"""One member of a MIL ensemble: a head added to a fixed ridge model."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from molpath_platform.methods.mil.batch import HeadOutput, TileBatch

type HeadFactory = Callable[[int, int], nn.Module]
"""Builds an untrained head from the feature count and the output count."""

SHARED_ARRAY_NAMES = ("centre", "spread", "offset", "unit")
"""The stored mean and standard deviation of the features, then those of a numeric target."""
_RIDGE_ARRAY_NAMES = ("linear", "linear_bias")


class NetworkOutput(NamedTuple):
    """A `HeadOutput` with the ridge model's outputs added, in which `bags` is always set."""

    bags: Tensor
    tiles: Tensor | None
    attention: Tensor | None


class MilNetwork(nn.Module):
    """The sum of a head and a linear model of the tiles, which the head's attention pools.

    Args:
        build_head: The head's factory.
        weights: The linear model's weights, shape (features, outputs). They are not trained.
        bias: The linear model's bias, shape (1, outputs).
        is_windowed: Whether prediction passes the head only part of a bag at a time.
    """

    linear: Tensor
    linear_bias: Tensor

    def __init__(
        self, build_head: HeadFactory, weights: Tensor, bias: Tensor, is_windowed: bool
    ) -> None:
        super().__init__()
        self.head = build_head(weights.shape[0], weights.shape[1])
        self.is_windowed = is_windowed
        self.register_buffer("linear", weights.to(torch.float32, copy=True))
        self.register_buffer("linear_bias", bias.to(torch.float32, copy=True))
        reserved_names = self.head.state_dict().keys() & {*SHARED_ARRAY_NAMES, *_RIDGE_ARRAY_NAMES}
        if reserved_names:
            raise ValueError(
                f"{type(self.head).__name__} has parameters or buffers with reserved names: "
                f"{', '.join(sorted(reserved_names))}. Rename them."
            )

    def forward(self, batch: TileBatch) -> NetworkOutput:
        """Score the bags of `batch`, and its tiles if the head does."""
        output = self.head(batch)
        self._validate_output(output, batch)
        ridge_outputs = torch.addmm(self.linear_bias, batch.features, self.linear)
        if output.bags is None:
            tiles = ridge_outputs + output.tiles
            bags = batch.bags.average(tiles, output.attention)
        else:
            tiles = None if output.tiles is None else ridge_outputs + output.tiles
            bags = batch.bags.average(ridge_outputs, output.attention) + output.bags
        return NetworkOutput(bags, tiles, output.attention)

    def copy_state(self) -> dict[str, Tensor]:
        """Return a copy of the parameters and buffers, keyed by their stored names."""
        return {
            name.removeprefix("head."): values.clone() for name, values in self.state_dict().items()
        }

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        """Load a `state` that `copy_state` returned."""
        self.load_state_dict(
            {
                name if name in _RIDGE_ARRAY_NAMES else f"head.{name}": values
                for name, values in state.items()
            }
        )

    def _validate_output(self, output: object, batch: TileBatch) -> None:
        """Reject an output that would otherwise be broadcast or ignored without an error."""
        head_name = type(self.head).__name__
        if not isinstance(output, HeadOutput) or (output.bags is None and output.tiles is None):
            raise ValueError(f"{head_name} must return a HeadOutput with `bags` or `tiles`.")
        if self.is_windowed and output.bags is not None:
            raise ValueError(
                f"{head_name} returned `bags`, but its method's get_window_tiles is not None. "
                "Return only `tiles` and `attention`, or remove get_window_tiles."
            )
        output_count = self.linear.shape[1]
        expected_shapes = {
            "bags": (len(batch.bags.mask), output_count),
            "tiles": (len(batch.features), output_count),
            "attention": (len(batch.features),),
        }
        for name, expected_shape in expected_shapes.items():
            values = getattr(output, name)
            if values is not None and values.shape != expected_shape:
                raise ValueError(
                    f"{head_name} returned `{name}` of shape {tuple(values.shape)}, but the "
                    f"expected shape is {expected_shape}."
                )
