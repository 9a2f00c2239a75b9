"""The Numba decorator and array types that the measurement kernels share."""

import numba
import numpy as np
from numpy.typing import NDArray

type Int32Array = NDArray[np.int32]
type Float64Array = NDArray[np.float64]

# With error_model="numpy", division by zero returns NaN or infinity instead of raising.
jit_kernel = numba.njit(cache=True, nogil=True, error_model="numpy")
