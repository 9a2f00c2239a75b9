"""Score a patient, their slides and their tiles with a stored MIL ensemble."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from molpath_platform.devices import get_default_device
from molpath_platform.methods.base import Arrays, EncodedTiles, Prediction
from molpath_platform.methods.mil.batch import TileBatch
from molpath_platform.methods.mil.network import (
    SHARED_ARRAY_NAMES,
    HeadFactory,
    MilNetwork,
    NetworkOutput,
)
from molpath_platform.methods.mil.tiles import TileBag, TileSet

_CHUNK_TILES = 8192


@torch.inference_mode()
def predict_patient(
    build_head: HeadFactory, arrays: Arrays, tiles: Sequence[EncodedTiles], window_tiles: int | None
) -> Prediction:
    """Average the outputs of the ensemble's members for one patient.

    Args:
        build_head: The head's factory.
        arrays: The arrays that `train_ensemble` returned.
        tiles: All tiles of each of the patient's slides.
        window_tiles: The result of `MilMethod.get_window_tiles`.
    """
    ensemble = _Ensemble(build_head, arrays, window_tiles)
    slides = [TileSet.from_slide(slide, window_tiles) for slide in tiles]
    slide_outputs = [ensemble.score_slide(slide) for slide in slides]
    if len(slides) == 1:
        output = slide_outputs[0]
    elif window_tiles is None:
        output = ensemble.score_bag(slides)
    else:
        output = _merge_outputs(slide_outputs)

    def average_members(values: Tensor) -> np.ndarray:
        return values.mean(dim=0).numpy() * arrays["unit"] + arrays["offset"]

    attention = None
    if output.attention is not None:
        attention = output.attention.softmax(dim=1).mean(dim=0).numpy()
    return Prediction(
        patient=average_members(output.bags.double()),
        slides=np.array([average_members(slide.bags.double()) for slide in slide_outputs]),
        tiles=None if output.tiles is None else average_members(output.tiles),
        attention=attention,
    )


class _Ensemble:
    """Score one bag at a time. Outputs are on the host, with a leading axis of members."""

    def __init__(self, build_head: HeadFactory, arrays: Arrays, window_tiles: int | None) -> None:
        device = get_default_device()
        tensors = {name: torch.tensor(values, device=device) for name, values in arrays.items()}
        self._window_tiles = window_tiles
        self._feature_mean = tensors["centre"]
        self._feature_std = tensors["spread"]
        self._states = [
            {name: tensors[name][index] for name in tensors if name not in SHARED_ARRAY_NAMES}
            for index in range(len(tensors["linear"]))
        ]
        self._network = MilNetwork(
            build_head,
            tensors["linear"][0],
            tensors["linear_bias"][0],
            is_windowed=window_tiles is not None,
        )
        self._network.to(device).eval()

    def score_bag(self, bag: TileBag) -> NetworkOutput:
        """Score all tiles of `bag` in one forward pass for each member."""
        batch = TileBatch([bag], self._feature_mean, self._feature_std)
        outputs = []
        for state in self._states:
            self._network.load_state(state)
            outputs.append(self._network(batch))
        bags, tiles, attention = zip(*outputs, strict=True)
        return NetworkOutput(
            torch.cat(bags).cpu(),
            None if tiles[0] is None else torch.stack(tiles).cpu(),
            None if attention[0] is None else torch.stack(attention).cpu(),
        )

    def score_slide(self, slide: TileSet) -> NetworkOutput:
        """Score `slide` as a bag, in chunks of whole windows if the head uses windows."""
        if self._window_tiles is None or len(slide) <= _CHUNK_TILES:
            return self.score_bag([slide])
        chunk_index = slide.window_index // max(1, _CHUNK_TILES // self._window_tiles)
        order = np.argsort(chunk_index, kind="stable")
        chunks = np.split(order, np.bincount(chunk_index).cumsum()[:-1])
        outputs = [self.score_bag([slide[indices]]) for indices in chunks]
        return _merge_outputs(outputs, torch.from_numpy(np.argsort(order)))


def _merge_outputs(
    outputs: Sequence[NetworkOutput], tile_order: Tensor | slice = slice(None)
) -> NetworkOutput:
    """Concatenate the tiles of a windowed head's `outputs`, reorder them, and pool them."""
    tiles = torch.cat([output.tiles for output in outputs if output.tiles is not None], dim=1)
    tiles = tiles[:, tile_order]
    logits = [output.attention for output in outputs if output.attention is not None]
    if not logits:
        return NetworkOutput(tiles.mean(dim=1), tiles, None)
    attention = torch.cat(logits, dim=1)[:, tile_order]
    bags = (attention.softmax(dim=1)[..., None] * tiles).sum(dim=1)
    return NetworkOutput(bags, tiles, attention)
