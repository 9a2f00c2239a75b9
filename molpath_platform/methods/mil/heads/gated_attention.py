"""The head of `attention_mil`."""

import torch
from torch import nn

from molpath_platform.methods.mil.batch import HeadOutput, TileBatch


class GatedAttentionHead(nn.Module):
    """Gated attention over independent tiles. Stored models depend on the parameters' names.

    Args:
        feature_count: The length of a tile's embedding.
        output_count: The number of outputs.
        hidden_size: The number of hidden units.
        dropout: The dropout probability of the hidden units.
    """

    def __init__(
        self, feature_count: int, output_count: int, hidden_size: int, dropout: float
    ) -> None:
        super().__init__()
        self.project = nn.Parameter(torch.randn(feature_count, hidden_size) / feature_count**0.5)
        self.project_bias = nn.Parameter(torch.zeros(1, hidden_size))
        self.gates = nn.Parameter(torch.randn(hidden_size, 2 * hidden_size) / hidden_size**0.5)
        self.gates_bias = nn.Parameter(torch.zeros(1, 2 * hidden_size))
        self.attend = nn.Parameter(torch.zeros(hidden_size, 1))
        self.head = nn.Parameter(torch.zeros(hidden_size, output_count))
        self.dropout = nn.Dropout(dropout)

    def forward(self, batch: TileBatch) -> HeadOutput:
        """Return each tile's output and attention logit."""
        hidden = self.dropout(torch.addmm(self.project_bias, batch.features, self.project).relu())
        content, gate = torch.addmm(self.gates_bias, hidden, self.gates).chunk(2, dim=1)
        attention = (content.tanh() * gate.sigmoid()) @ self.attend
        return HeadOutput(tiles=hidden @ self.head, attention=attention.squeeze(1))
