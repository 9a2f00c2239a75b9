"""The compiled kernel that applies a stain normalisation which is linear in optical density."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray

from molpath_platform.slides.levels import PixelArray

_BLOCK_LENGTH = 3 * 256
_LANE_COUNT = 4
_TABLE_LENGTH = 256 * _LANE_COUNT


@intrinsic
def _multiply_rows(
    typing_context: Any, tables: Any, offsets: Any, products: Any, product_offset: Any
) -> Any:
    """Store the product of the four floats at each of three `offsets` of `tables` in `products`.

    Numba does not combine the three channels into one vector, which is three times as fast.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def get_pointer(argument_index: int, offset: Any) -> Any:
            array_type = context.make_array(signature.args[argument_index])
            data = array_type(context, builder, arguments[argument_index]).data
            vector_type = ir.VectorType(ir.FloatType(), _LANE_COUNT)
            return builder.bitcast(builder.gep(data, [offset]), vector_type.as_pointer())

        red, green, blue = (
            builder.load(get_pointer(0, builder.extract_value(arguments[1], channel)), align=4)
            for channel in range(3)
        )
        product = builder.fmul(builder.fmul(red, green), blue)
        builder.store(product, get_pointer(2, arguments[3]), align=4)

    return numba.void(tables, offsets, products, product_offset), generate_code


@numba.njit(cache=True, nogil=True, fastmath=True)
def apply_factor_tables(pixels: PixelArray, tables: NDArray[np.float32]) -> None:
    """Replace each channel of each pixel by a product of three table entries.

    Args:
        pixels: A flat RGB array.
        tables: `StainFit.factor_tables`, padded to four output channels and flattened.
    """
    products = np.empty(_BLOCK_LENGTH + 1, np.float32)
    for start in range(0, len(pixels), _BLOCK_LENGTH):
        block = pixels[start : start + _BLOCK_LENGTH]
        for pixel_index in range(len(block) // 3):
            # Unsigned indices let Numba omit its check for negative indices.
            offset = np.uint64(3 * pixel_index)
            red = _LANE_COUNT * np.intp(block[offset])
            green = _LANE_COUNT * np.intp(block[offset + np.uint64(1)]) + _TABLE_LENGTH
            blue = _LANE_COUNT * np.intp(block[offset + np.uint64(2)]) + 2 * _TABLE_LENGTH
            _multiply_rows(tables, (red, green, blue), products, 3 * pixel_index)
        for index in range(len(block)):
            value = min(products[index] + np.float32(0.5), np.float32(255))
            block[index] = np.uint8(np.int32(value))
