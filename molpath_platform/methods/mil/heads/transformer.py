"""The head of `transformer_mil`."""

import torch
from torch import Tensor, nn

from molpath_platform.methods.mil.batch import HeadOutput, TileBatch, TileGroups


class TransformerHead(nn.Module):
    """A pre-norm transformer within each window, with a learned bias on the distance of tiles.

    Args:
        feature_count: The length of a tile's embedding.
        output_count: The number of outputs.
        hidden_size: The length of a token, a multiple of `head_count`.
        layer_count: The number of transformer blocks.
        head_count: The number of self-attention heads.
        dropout: The dropout probability of the projected embeddings.
    """

    def __init__(
        self,
        feature_count: int,
        output_count: int,
        hidden_size: int,
        layer_count: int,
        head_count: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.projection = nn.Sequential(
            nn.Linear(feature_count, hidden_size), nn.ReLU(), nn.Dropout(dropout)
        )
        self.blocks = nn.ModuleList(_Block(hidden_size, head_count) for _ in range(layer_count))
        self.norm = nn.LayerNorm(hidden_size)
        # The last column gives the attention logit.
        self.readout = nn.Parameter(torch.zeros(hidden_size, output_count + 1))

    def forward(self, batch: TileBatch) -> HeadOutput:
        """Return each tile's output and attention logit, given the other tiles of its window."""
        # Without coordinates every distance is zero, so the bias has no effect.
        x, y = batch.windows.pad(batch.positions).unbind(dim=2)
        distances = torch.hypot(x[:, :, None] - x[:, None], y[:, :, None] - y[:, None])
        tokens = self.projection(batch.features)
        for block in self.blocks:
            tokens = block(tokens, batch.windows, distances)
        outputs = self.norm(tokens) @ self.readout
        return HeadOutput(tiles=outputs[:, :-1], attention=outputs[:, -1])


class _Block(nn.Module):
    """Self-attention and an MLP. Tokens stay packed, and are padded only for the attention."""

    def __init__(self, hidden_size: int, head_count: int) -> None:
        super().__init__()
        self.attention_input = nn.Sequential(
            nn.LayerNorm(hidden_size),
            nn.Linear(hidden_size, 3 * hidden_size),
            nn.Unflatten(1, (3, head_count, hidden_size // head_count)),
        )
        self.attention_output = nn.Linear(hidden_size, hidden_size)
        # The heads start with ranges from adjacent tiles to the whole window.
        self.log_slopes = nn.Parameter(torch.linspace(0.5, -3, head_count))
        self.mlp = nn.Sequential(
            nn.LayerNorm(hidden_size),
            nn.Linear(hidden_size, 2 * hidden_size),
            nn.GELU(),
            nn.Linear(2 * hidden_size, hidden_size),
        )

    def forward(self, tokens: Tensor, windows: TileGroups, distances: Tensor) -> Tensor:
        """Update `tokens`, (tiles, hidden), using `distances`, (windows, max tiles, max tiles)."""
        # Each has shape (windows, heads, max tiles, hidden / heads).
        queries, keys, values = windows.pad(self.attention_input(tokens)).permute(2, 0, 3, 1, 4)
        logits = (queries * queries.shape[-1] ** -0.5) @ keys.mT
        logits.addcmul_(-self.log_slopes.exp()[:, None, None], distances[:, None])
        logits += torch.where(windows.mask, 0.0, -torch.inf)[:, None, None]
        context = (logits.softmax(dim=-1) @ values).transpose(1, 2).flatten(2)
        tokens = tokens + self.attention_output(windows.pack(context))
        return tokens + self.mlp(tokens)
