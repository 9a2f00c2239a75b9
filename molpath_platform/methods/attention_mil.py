"""The `attention_mil` method."""

from typing import TYPE_CHECKING

from pydantic import Field

from molpath_platform.methods.explanations import TileLayers
from molpath_platform.methods.mil.method import ATTENTION_POOLING, MilMethod

if TYPE_CHECKING:
    from torch import nn


class AttentionMil(MilMethod):
    """Gated attention over a patient's tiles."""

    version = 3

    class Options(MilMethod.Options):
        hidden: int = Field(default=64, ge=4, le=1024)
        dropout: float = Field(default=0.25, ge=0, lt=1)

    def describe(self, options: Options) -> str:
        return (
            f"A gated-attention network ({options.hidden} hidden units) was trained on up to "
            f"{options.max_tiles} tiles a patient for each inner fold, starting from a ridge model "
            "of the mean embedding and stopping on that fold's held-out loss. The networks were "
            "averaged, and scored every tile."
        )

    def describe_tile_layers(self, options: Options) -> TileLayers:
        return ATTENTION_POOLING

    def build_head(self, feature_count: int, output_count: int, options: Options) -> nn.Module:
        from molpath_platform.methods.mil.heads.gated_attention import GatedAttentionHead

        return GatedAttentionHead(feature_count, output_count, options.hidden, options.dropout)

    def get_window_tiles(self, options: Options) -> int:
        return 1
