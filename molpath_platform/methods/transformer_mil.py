"""The `transformer_mil` method."""

from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from molpath_platform.methods.explanations import TileLayers
from molpath_platform.methods.mil.method import ATTENTION_POOLING, MilMethod

if TYPE_CHECKING:
    from torch import nn


class TransformerMil(MilMethod):
    """A transformer over windows of neighbouring tiles, pooled by attention."""

    class Options(MilMethod.Options):
        hidden: int = Field(default=32, ge=4, le=1024)
        layers: int = Field(default=2, ge=1, le=12)
        heads: int = Field(default=4, ge=1, le=16)
        window_tiles: int = Field(default=64, ge=2, le=1024)
        dropout: float = Field(default=0.25, ge=0, lt=1)

        @model_validator(mode="after")
        def _validate_sizes(self) -> Self:
            if self.hidden % self.heads:
                raise ValueError(
                    f"hidden ({self.hidden}) must be a multiple of heads ({self.heads})."
                )
            if self.window_tiles > self.max_tiles:
                raise ValueError(
                    f"window_tiles ({self.window_tiles}) must not exceed max_tiles "
                    f"({self.max_tiles})."
                )
            return self

    def describe(self, options: Options) -> str:
        return (
            f"A {options.layers}-layer transformer ({options.hidden} hidden units) related the "
            f"tiles within windows of up to {options.window_tiles} tiles of one slide. Where tiles "
            "had coordinates, the windows were spatially compact and self-attention had a learned "
            f"distance bias. A network was trained on up to {options.max_tiles} tiles a patient "
            "for each inner fold, starting from a ridge model of the mean embedding and stopping "
            "on that fold's held-out loss. The networks were averaged, and scored every tile."
        )

    def describe_tile_layers(self, options: Options) -> TileLayers:
        return ATTENTION_POOLING

    def build_head(self, feature_count: int, output_count: int, options: Options) -> nn.Module:
        from molpath_platform.methods.mil.heads.transformer import TransformerHead

        return TransformerHead(
            feature_count,
            output_count,
            hidden_size=options.hidden,
            layer_count=options.layers,
            head_count=options.heads,
            dropout=options.dropout,
        )

    def get_window_tiles(self, options: Options) -> int:
        return options.window_tiles
