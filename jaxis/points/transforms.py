"""From random words to uniforms and normals.

A uniform u is carried as its *signed tail*: u itself below one half, u - 1 above. Floats are dense near
zero, so both ends of a distribution keep full relative precision.
"""

import jax.numpy as jnp
from jax import lax
from jax.scipy import special
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt32

# Numerator and denominator, lowest power first, of |z| / (1 - 2p) as a function of w = -log(4p(1 - p)).
# They are least-squares fits for w in [0, 44], which is p >= 2^-65, with relative errors of 5e-8 and 3e-15.
# fmt: off
_QUANTILE_SINGLE = (
    (1.253314090191231, 0.46100339493329273, 0.09720447501486484, 0.013938107255938853,
     0.0013495554684308986, 8.410541432094162e-05, 6.042200283386798e-07),
    (1.0, 0.10602702664232154, 0.036772910989444366, 0.0027390640947155365, 0.00031071473516009547,
     6.865157674400369e-06, 1.123799639847246e-08),
)
_QUANTILE_DOUBLE = (
    (1.253314137315497, 0.47512849147897823, 0.13123396008792873, 0.0257855504117575, 0.0038825638500198933,
     0.0004627961418874113, 4.3899128489404176e-05, 3.3219397069721352e-06, 2.0238111479601513e-07,
     1.0006008795591533e-08, 3.5183141153768403e-10, 1.0259842893300994e-11, 6.790627096907084e-14,
     4.3077858156056954e-17),
    (1.0, 0.11729829994924318, 0.06096889054461601, 0.005718518590385972, 0.0012597326556158797,
     8.993434155636679e-05, 1.0492771732733169e-05, 5.453340960579743e-07, 3.7384048441702186e-08,
     1.2841912970606268e-09, 4.958618607864422e-11, 7.40089051088632e-13, 1.8168336068754447e-15),
)
# fmt: on


def tail_from_bits(
    high: UInt32[Array, "..."], low: UInt32[Array, "..."] | None = None, dtype: DTypeLike = float
) -> Float[Array, "..."]:
    """The signed tail at the middle of the cell that one or two words select. It is never zero."""
    cell = lax.bitcast_convert_type(high, jnp.int32)
    # Counting both tails from their own end keeps the sum below free of cancellation.
    within = 0.5 if low is None else ((low >> 1).astype(jnp.int32).astype(dtype) + 0.5) * 2.0**-31
    magnitude = ((cell ^ (cell >> 31)).astype(dtype) + within) * 2.0**-32
    return jnp.where(cell < 0, -magnitude, magnitude)


def uniform_from_tail(tail: Float[Array, "..."]) -> Float[Array, "..."]:
    """The uniform itself, strictly inside (0, 1)."""
    return jnp.where(tail > 0, tail, jnp.minimum(1 + tail, 1 - jnp.finfo(tail.dtype).epsneg))


def normal_from_tail(tail: Float[Array, "..."]) -> Float[Array, "..."]:
    """The standard normal quantile, out to 9.1 standard deviations, with one logarithm and no branch."""
    p = jnp.abs(tail)
    w = -jnp.log(4 * p * (1 - p))
    numerator, denominator = _QUANTILE_DOUBLE if tail.dtype == jnp.float64 else _QUANTILE_SINGLE
    return (2 * tail - jnp.where(tail > 0, 1, -1)) * _polynomial(numerator, w) / _polynomial(denominator, w)


def tail_from_normal(normal: Float[Array, "..."]) -> Float[Array, "..."]:
    """The inverse of `normal_from_tail`."""
    side = jnp.where(normal > 0, -1, 1)
    return side * jnp.maximum(special.ndtr(side * normal), jnp.finfo(normal.dtype).tiny)


def normal_from_bits(bits: UInt32[Array, "..."]) -> Float[Array, "..."]:
    """Standard normals that increase with the words.

    >>> [round(float(z), 2) for z in normal_from_bits(jnp.array([0, 2**31, 2**32 - 1], jnp.uint32))]
    [-6.34, 0.0, 6.34]
    """
    return normal_from_tail(tail_from_bits(bits))


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total
