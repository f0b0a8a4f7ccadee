"""The Gaussian covariance of power-spectrum multipoles, and a survey's effective volume."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxmf._backend.arrays import AnyArray, ArrayLike, FloatScalar, as_floats, is_traced
from jaxmf.cosmology import Cosmology, abacus
from jaxmf.statistics.legendre import as_ells, evaluate_legendre
from jaxmf.statistics.shells import as_edges, compute_shell_volumes

FKP_POWER = 1e4  # (Mpc/h)^3; the P at which DESI and BOSS quote effective volumes
_FULL_SKY_SQUARE_DEGREES = 41_253


def power_covariance(
    k_edges: ArrayLike,
    poles: ArrayLike,
    *,
    ells: ArrayLike,
    number_density: ArrayLike,
    volume: ArrayLike | None = None,
    effective_volume: ArrayLike | None = None,
    fkp_power: ArrayLike = FKP_POWER,
) -> Float[Array, "entries entries"]:
    """Compute the Gaussian covariance of power-spectrum multipoles in a box.

    It is ``C = (2 / N_k) (2 l + 1) (2 l' + 1) <(P(k, mu) + 1 / n)^2 L_l L_l'>``, where N_k is the
    number of modes in a bin, ``V (k_hi^3 - k_lo^3) / (6 pi^2)``. Different bins are independent.
    The entries are in the order of ``poles.ravel()``.

    Parameters
    ----------
    k_edges
        Increasing bin edges in h/Mpc.
    poles
        The multipoles in (Mpc/h)^3, without shot noise, of shape ``(ells, bins)``. P(k, mu) is
        their Legendre series.
    ells
        The order of each row of `poles`.
    number_density
        The density n in (h/Mpc)^3. For weighted galaxies, use the inverse of the shot noise.
    volume
        The geometric volume V in (Mpc/h)^3, such as that of a box. Pass either this or
        `effective_volume`.
    effective_volume
        A survey's effective volume in (Mpc/h)^3. It includes the shot noise, so V is
        ``V_eff (1 + 1 / (n P))^2``.
    fkp_power
        The power P at which `effective_volume` is defined, in (Mpc/h)^3. The default is the value
        of BOSS and DESI.
    """
    k_edges, poles = as_edges(k_edges, "k_edges"), as_floats(poles, "poles")
    ells = as_ells(ells)
    if poles.shape != (expected_shape := (len(ells), len(k_edges) - 1)):
        raise ValueError(
            f"poles must have shape (ells, bins) = {expected_shape}, got {poles.shape}"
        )
    if not is_traced(poles) and not np.isfinite(poles).all():
        raise ValueError(
            f"poles must be finite, got {np.sum(~np.isfinite(poles))} non-finite values; exclude "
            "bins with no modes or above the Nyquist frequency"
        )
    if (volume is None) == (effective_volume is None):
        raise ValueError(
            "pass exactly one of volume (the geometric volume) and effective_volume, got "
            f"volume={volume} and effective_volume={effective_volume}"
        )
    density = _as_positive(number_density, "number_density")
    if volume is None:
        assert effective_volume is not None
        volume = compute_geometric_volume(effective_volume, density, fkp_power)
    volume = _as_positive(volume, "volume")

    # This quadrature is exact for a product of four of the polynomials.
    mu, weights = np.polynomial.legendre.leggauss(2 * max(ells) + 1)
    polynomials = np.stack([evaluate_legendre(ell, mu**2) for ell in ells])
    total_power = (
        jnp.sum(jnp.asarray(poles)[:, :, None] * polynomials[:, None], axis=0) + 1 / density
    )
    projectors = (2 * np.array(ells)[:, None] + 1) * polynomials
    kernel = projectors[:, None] * projectors[None] * weights / 2
    mode_counts = volume * compute_shell_volumes(k_edges) / (2 * np.pi) ** 3
    blocks = jnp.sum(
        kernel[:, :, None] * (2 * total_power**2 / mode_counts[:, None])[None, None], axis=-1
    )
    diagonal = blocks.transpose(0, 2, 1)[..., None] * np.eye(len(mode_counts))[None, :, None]
    return diagonal.reshape(poles.size, poles.size)


def compute_geometric_volume(
    effective_volume: ArrayLike, number_density: float | AnyArray, fkp_power: ArrayLike
) -> FloatScalar:
    """Return the volume of the box of `number_density` that has this effective volume.

    Where P(k, mu) equals `fkp_power`, that box has the variance of the FKP-weighted survey.
    """
    signal_to_noise = number_density * _as_positive(fkp_power, "fkp_power")
    return _as_positive(effective_volume, "effective_volume") * (1 + 1 / signal_to_noise) ** 2


def effective_volume(
    z_edges: ArrayLike,
    number_density: ArrayLike,
    area: ArrayLike,
    *,
    z_range: Sequence[float | AnyArray] | AnyArray | None = None,
    power: ArrayLike = FKP_POWER,
    cosmology: Cosmology | None = None,
) -> Float[Array, ""]:
    """Compute a survey's effective volume, the sum of ``(n P / (1 + n P))^2 dV``, in (Mpc/h)^3.

    Pass the result to `power_covariance` as ``effective_volume``, with `power` as ``fkp_power``.

    Parameters
    ----------
    z_edges
        The increasing redshift edges of the shells of the n(z) table.
    number_density
        The density n of each shell, in (h/Mpc)^3. For several sky regions, pass one row per region.
    area
        The sky area in square degrees, or one area per region.
    z_range
        The lowest and highest redshift to include; by default the full table. A shell that contains
        a limit is included up to that limit.
    power
        The power P in (Mpc/h)^3. The default is the value of BOSS and DESI.
    cosmology
        The cosmology that converts redshifts to distances; by default the fiducial c000.
    """
    z_edges, density = as_edges(z_edges, "z_edges"), as_floats(number_density, "number_density")
    area, power = _as_positive(area, "area", allow_array=True), _as_positive(power, "power")
    if not is_traced(area) and area.sum() > _FULL_SKY_SQUARE_DEGREES:
        raise ValueError(f"area is {area.sum():,.0f} square degrees, more than the whole sky")
    if density.shape != (expected_shape := (*area.shape, len(z_edges) - 1)):
        raise ValueError(
            f"number_density must have shape {expected_shape}, with one value for each area and "
            f"for each shell of z_edges, got {density.shape}"
        )
    if not is_traced(density) and not ((density >= 0) & (density < np.inf)).all():
        raise ValueError(
            f"number_density must be finite and non-negative, got values from {density.min():g} to "
            f"{density.max():g}"
        )
    if z_range is not None:
        low, high = z_range
        if not is_traced(z_edges, z_range) and not (
            z_edges[0] - 1e-6 <= low < high <= z_edges[-1] + 1e-6
        ):
            raise ValueError(
                f"z_range must be increasing and lie within the table's {z_edges[0]:g} to "
                f"{z_edges[-1]:g}, got ({low}, {high})"
            )
        z_edges = jnp.clip(z_edges, low, high)
    distances = (cosmology or abacus("c000")).comoving_distance(z_edges)
    volumes_per_square_degree = jnp.diff(distances**3) / 3 * np.deg2rad(1) ** 2
    fkp_factor = (density * power / (1 + density * power)) ** 2
    weighted_volumes = fkp_factor * jnp.broadcast_to(volumes_per_square_degree, density.shape)
    return jnp.sum(area * jnp.sum(weighted_volumes, axis=-1))


def _as_positive(values: ArrayLike, name: str, allow_array: bool = False) -> AnyArray:
    values = as_floats(values, name)
    if values.shape and not allow_array:
        raise ValueError(f"{name} must be a scalar, got shape {values.shape}")
    if not is_traced(values) and not (values > 0).all():
        raise ValueError(f"{name} must be positive, got {values.tolist()}")
    return values
