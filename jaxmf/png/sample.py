"""The multipoles of one redshift bin, with their covariance, scale cuts and model."""

from collections.abc import Mapping
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxmf._backend.arrays import ArrayLike, as_floats, as_parameter, as_table, as_triple
from jaxmf._backend.random import as_key, make_numpy_generator
from jaxmf._backend.whitening import as_covariance, compute_whitening_matrix
from jaxmf.cosmology import Cosmology
from jaxmf.fields.line_of_sight import resolve_los
from jaxmf.inference import Covariance, Term
from jaxmf.mocks.halos.mass_function import COLLAPSE_THRESHOLD
from jaxmf.png.bias import BPhiPrior
from jaxmf.png.model import MultipoleModel, Template, compute_universal_b_phi
from jaxmf.statistics import PowerMultipoles, power_covariance
from jaxmf.statistics.legendre import as_ells
from jaxmf.statistics.power.covariance import FKP_POWER
from jaxmf.statistics.power.window import Window, box_window
from jaxmf.statistics.shells import as_edges

_PARAMETER_COUNT = 4  # that one sample constrains, for the Percival factor
_INITIAL_VALUES = (2.0, 0.0, 3.0, 0.0)  # b1, b_phi f_NL, sigma_s and sn0
_MAX_K = 2.0  # h/Mpc


class Sample:
    """The measured multipoles of one tracer in one redshift bin.

    Parameters
    ----------
    k
        The mean wavenumber of each bin in h/Mpc, increasing and at most 2.
    poles
        The multipoles in (Mpc/h)^3 with the shot noise subtracted, of shape ``(ells, bins)``.
    covariance
        The covariance of ``poles.ravel()``: a matrix, or a `Covariance` from mocks, to which the
        Percival factor is applied.
    cosmology, z
        The cosmology and the redshift of the linear theory. Both are required without `template`.
    template
        The tabulated linear theory. By default it is computed from `cosmology` and `z`.
    b_phi_prior
        A `BPhiPrior`, a NumPyro distribution or a fixed number. The default is uniform from -10
        to 10.
    p
        The p of ``b_phi = 2 delta_c (b1 - p)``, which the mode ``"b-p"`` requires: 1 for halos
        selected by mass and for LRGs, and about 1.6 for quasars.
    ells
        The order of each row of `poles`; by default 0, 2, and so on.
    k_min, k_max
        The scale cuts in h/Mpc, each a number or one number per multipole. By default all bins are
        fitted.
    window
        The `Window` that is applied to the model. By default the model is evaluated at `k`.
    q_par, q_perp
        The Alcock-Paczynski ratios of true to fiducial distances, parallel and perpendicular to the
        line of sight. The default of 1 applies no distortion.
    name
        The suffix of this sample's parameters, as in ``b1_LRG3``. By default the samples of a joint
        fit are numbered from 1, and a single sample has no suffix.
    approximate
        Whether the multipoles were measured on approximate halos. Chains and figures report that.
    """

    def __init__(
        self,
        *,
        k: ArrayLike,
        poles: ArrayLike,
        covariance: Covariance | ArrayLike,
        cosmology: Cosmology | None = None,
        z: float | None = None,
        template: Template | None = None,
        b_phi_prior: Any = None,
        p: float | None = None,
        ells: ArrayLike | None = None,
        k_min: ArrayLike = 0.0,
        k_max: ArrayLike = np.inf,
        window: Window | None = None,
        q_par: float = 1.0,
        q_perp: float = 1.0,
        name: str | None = None,
        approximate: bool = False,
    ):
        self.k = as_table([k], "k")[0]
        self.poles = np.array(as_floats(poles, "poles"), float, ndmin=2)
        if not (np.diff(self.k) > 0).all() or self.k[-1] > _MAX_K:
            raise ValueError(f"k must be increasing and at most {_MAX_K:g} h/Mpc, got {self.k}")
        self.ells = as_ells(2 * np.arange(min(len(self.poles), 5)) if ells is None else ells)
        if self.poles.shape != (expected := (len(self.ells), len(self.k))):
            raise ValueError(
                f"poles has shape {self.poles.shape}, but {len(self.k)} k bins need {expected}"
            )
        self.fitted = is_within_cuts(self.k, len(self.ells), k_min, k_max)
        if len(invalid := np.argwhere(self.fitted & ~np.isfinite(self.poles))):
            row, column = invalid[0]
            raise ValueError(
                f"P{self.ells[row]} is {self.poles[row, column]} at k = {self.k[column]:.4g}"
            )
        self.covariance = _cut_covariance(covariance, self.fitted)

        template = _resolve_template(template, cosmology, z)
        options: dict[str, Any] = {"ells": self.ells, "q_par": q_par, "q_perp": q_perp}
        self.model = MultipoleModel(self.k, template, window=window, **options)
        self.name, self.approximate, self.b_phi_prior = name, approximate, b_phi_prior
        self.p = p
        if isinstance(b_phi_prior, BPhiPrior):
            require_same_redshift(b_phi_prior.z, z)
            self.b_phi_prior = b_phi_prior.gaussian()
        self.prior_is_approximate = getattr(b_phi_prior, "approximate", False)

    @classmethod
    def from_power(
        cls,
        power: PowerMultipoles,
        *,
        cosmology: Cosmology,
        z: float,
        box_size: ArrayLike | None = None,
        los: str | None = None,
        window: Window | Literal["none"] | None = None,
        effective_volume: float | None = None,
        fkp_power: float = FKP_POWER,
        covariance_recipe: str = "default",
        **options: Any,
    ) -> "Sample":
        """Build a sample from measured multipoles, with a Gaussian covariance.

        Parameters
        ----------
        power
            The result of `power_multipoles`.
        cosmology, z
            The cosmology and the redshift of the linear theory.
        box_size
            The side or the three sides of a periodic box, in Mpc/h. The model is then averaged over
            the box's modes by `box_window`. Exactly one of `box_size` and `window` is required.
        los
            The line of sight in a box; by default the axis along which `power` was measured, or z.
        window
            A survey's `Window`, or ``"none"`` if the window has been deconvolved from `power`.
        effective_volume
            A survey's effective volume in (Mpc/h)^3. By default a box has the errors of its own
            volume; a survey requires it.
        fkp_power
            The power at which `effective_volume` is defined, in (Mpc/h)^3; by default 10^4.
        covariance_recipe
            ``"default"`` evaluates the covariance at the best-fitting model. ``"paper"`` reproduces
            arXiv:2607.01314: it uses the noisy multipoles, which overweights their low points, and
            takes `effective_volume` as a geometric volume, which counts the shot noise twice.
        **options
            Further arguments of `Sample`, such as `k_max`, `p` or `b_phi_prior`.
        """
        if covariance_recipe not in ("default", "paper"):
            raise ValueError(
                f"covariance_recipe must be 'default' or 'paper', not {covariance_recipe!r}"
            )
        if "volume" in options or (effective_volume is None and box_size is None):
            raise ValueError(
                "the covariance needs a survey's effective_volume or a box's box_size; "
                "from_power takes no volume"
            )
        k, poles, edges = (np.asarray(v, float) for v in (power.k, power.poles, power.k_edges))
        if not (is_finite := np.isfinite(poles).all(axis=0)).all():
            raise ValueError(
                f"the bin from k = {edges[is_finite.argmin()]:.4g} is NaN, as it is empty or past "
                "the Nyquist frequency; choose other k_edges"
            )
        los = resolve_los(los, power.los)
        options["window"] = _resolve_window(window, box_size, edges, power.ells, los)
        template = options.setdefault("template", Template.from_cosmology(cosmology, z))
        shot_noise = float(as_parameter(power.shot_noise, "the shot noise", 1e-6, 1e9))
        options |= {"k": k, "poles": poles, "ells": power.ells, "z": z}

        survey: dict[str, Any] = {"number_density": 1 / shot_noise, "fkp_power": fkp_power}
        if effective_volume is None:
            assert box_size is not None
            survey["volume"] = np.prod(as_triple(box_size, "box_size"))
        else:
            volume_key = "volume" if covariance_recipe == "paper" else "effective_volume"
            survey[volume_key] = effective_volume
        if covariance_recipe == "paper":
            covariance = power_covariance(edges, poles, ells=power.ells, **survey)
            return cls(covariance=np.asarray(covariance, float), **options)

        def build_sample(values: np.ndarray) -> "Sample":
            covariance = _compute_gaussian_covariance(
                k, edges, power.ells, template, values, survey
            )
            return cls(covariance=covariance, **options)

        values = np.array(_INITIAL_VALUES)
        for _ in range(2):
            values = build_sample(values).best_fit()
        return build_sample(values)

    @classmethod
    def simulated(
        cls,
        k_edges: ArrayLike,
        *,
        cosmology: Cosmology,
        z: float,
        number_density: float,
        b1: float,
        volume: float | None = None,
        effective_volume: float | None = None,
        fkp_power: float = FKP_POWER,
        f_nl: float = 0.0,
        b_phi: float | None = None,
        p: float | None = None,
        sigma_s: float = 3.0,
        sn0: float = 0.0,
        ells: ArrayLike = (0, 2),
        key: PRNGKeyArray | None = None,
        **options: Any,
    ) -> "Sample":
        """Build a sample for forecasts, whose data are the model, with a Gaussian covariance.

        Parameters
        ----------
        k_edges
            The bin edges in h/Mpc.
        cosmology, z
            The cosmology and the redshift of the linear theory.
        number_density
            The number density of galaxies in (h/Mpc)^3.
        b1
            The true linear bias.
        volume, effective_volume
            The survey's geometric or effective volume in (Mpc/h)^3. Exactly one is required.
        fkp_power
            The power at which `effective_volume` is defined, in (Mpc/h)^3; by default 10^4.
        f_nl
            The true f_NL; by default the initial conditions are Gaussian.
        b_phi
            The true b_phi; by default ``2 delta_c (b1 - p)``.
        p
            The p of the mode ``"b-p"``; by default the value that `b_phi` implies, or else 1.
        sigma_s
            The true damping length in Mpc/h.
        sn0
            The true residual shot noise, in units of 10^4 (Mpc/h)^3.
        ells
            The even orders of the multipoles; by default the monopole and the quadrupole.
        key
            A JAX random key for noise that is drawn from the covariance. By default there is none.
        **options
            Further arguments of `Sample`, such as `k_max`, `name` or `b_phi_prior`.
        """
        edges, ells = np.asarray(as_edges(k_edges, "k_edges"), float), as_ells(ells)
        k = 0.75 * np.diff(edges**4) / np.diff(edges**3)
        template = Template.from_cosmology(cosmology, z)
        if p is None:
            p = 1.0 if b_phi is None else b1 - b_phi / (2 * COLLAPSE_THRESHOLD)
        true_b_phi = compute_universal_b_phi(b1, p) if b_phi is None else b_phi
        values = np.array([b1, f_nl * true_b_phi, sigma_s, sn0])
        survey = {
            "number_density": number_density,
            "volume": volume,
            "effective_volume": effective_volume,
            "fkp_power": fkp_power,
        }
        covariance = _compute_gaussian_covariance(k, edges, ells, template, values, survey)
        options |= {"k": k, "covariance": covariance, "ells": ells, "template": template, "z": z}
        model = cls(poles=np.zeros((len(ells), len(k))), **options).model
        poles = np.asarray(model(*values), float)
        if key is not None:
            noise = make_numpy_generator(as_key(key)).normal(size=poles.size)
            poles += (np.linalg.cholesky(covariance) @ noise).reshape(poles.shape)
        return cls(poles=poles, p=p, **options)

    def best_fit(self) -> Float[np.ndarray, "4"]:
        """Return the least-squares values of b1, b_phi f_NL, sigma_s (in Mpc/h) and sn0."""
        from scipy.optimize import least_squares

        whitening = compute_whitening_matrix(self.covariance)

        def compute_residual(values: np.ndarray) -> np.ndarray:
            return whitening @ (np.asarray(self.model(*values)) - self.poles)[self.fitted]

        def compute_jacobian(values: np.ndarray) -> np.ndarray:
            return whitening @ np.asarray(_differentiate_model(self.model, values))[self.fitted]

        bounds = [0.1, -3000, 0.1, -np.inf], [10, 3000, 10, np.inf]
        options: dict[str, Any] = {"bounds": bounds, "x_scale": "jac", "ftol": 1e-5}
        return least_squares(compute_residual, _INITIAL_VALUES, compute_jacobian, **options).x


def is_within_cuts(
    k: np.ndarray, ell_count: int, k_min: ArrayLike, k_max: ArrayLike
) -> Bool[np.ndarray, "ells bins"]:
    """Return the mask of the entries between the scale cuts `k_min` and `k_max`."""
    cuts = np.asarray(k_min), np.asarray(k_max)
    if {cut.shape for cut in cuts} - {(), (ell_count,)}:
        raise ValueError(
            f"k_min={k_min} and k_max={k_max} must each be a number, or one number for each of the "
            f"{ell_count} multipoles"
        )
    low, high = (np.broadcast_to(cut, ell_count)[:, None] for cut in cuts)
    if (is_fitted := (k >= low) & (k <= high)).sum() <= _PARAMETER_COUNT:
        raise ValueError(
            f"only {is_fitted.sum()} entries are between k_min={k_min} and k_max={k_max}, but a "
            f"fit needs more than {_PARAMETER_COUNT}"
        )
    return is_fitted


def require_same_redshift(prior_z: float | None, sample_z: float | None) -> None:
    """Raise `ValueError` if both redshifts are known and differ by more than 0.2."""
    if prior_z is not None and sample_z is not None and abs(prior_z - sample_z) > 0.2:
        raise ValueError(
            f"the b_phi prior is for z = {prior_z:g}, but the sample has z = {sample_z:g}"
        )


@jax.jit
def _differentiate_model(model: MultipoleModel, values: Array) -> Array:
    return jax.jacfwd(lambda values: model(*values))(values)


def _resolve_template(
    template: Template | None, cosmology: Cosmology | None, z: float | None
) -> Template:
    if template is not None:
        return template
    if cosmology is None or z is None:
        missing = "cosmology" if cosmology is None else "z"
        raise ValueError(f"a sample needs cosmology and z, or a template, but {missing} is None")
    return Template.from_cosmology(cosmology, z)


def _resolve_window(
    window: Window | str | None,
    box_size: ArrayLike | None,
    k_edges: np.ndarray,
    ells: tuple[int, ...],
    los: str,
) -> Window | None:
    """Return the window of measured multipoles, or None if they are declared to have none."""
    if box_size is not None:
        if window is not None:
            raise ValueError("a box has its own window; give box_size or window, not both")
        return box_window(box_size, k_edges, ells=ells, los=los)
    if isinstance(window, Window):
        return window
    if isinstance(window, str) and window == "none":
        return None
    raise ValueError(
        "measured multipoles are convolved with a window, without which f_NL is biased; give a "
        "survey's Window as window, a box's box_size, or window='none' if it has been deconvolved"
    )


def _compute_gaussian_covariance(
    k: np.ndarray,
    edges: np.ndarray,
    ells: tuple[int, ...],
    template: Template,
    values: np.ndarray,
    survey: dict[str, Any],
) -> Float[np.ndarray, "entries entries"]:
    """Return the model's covariance. P4 contributes to it even if `ells` does not include 4."""
    all_ells = tuple(sorted({0, 2, 4, *ells}))
    poles = MultipoleModel(k, template, ells=all_ells)(*values)
    matrix = power_covariance(edges, poles, ells=all_ells, **survey)
    rows = (len(k) * np.searchsorted(all_ells, ells)[:, None] + np.arange(len(k))).ravel()
    return np.asarray(matrix, float)[np.ix_(rows, rows)]


def _cut_covariance(
    covariance: Covariance | ArrayLike, is_fitted: np.ndarray
) -> Float[np.ndarray, "fitted fitted"]:
    """Return the covariance of the fitted entries, including any Percival factors."""
    terms: Mapping[str, tuple[Any, Any]]
    terms = covariance.terms if isinstance(covariance, Covariance) else {"data": (covariance, None)}
    rows, cut_terms = np.flatnonzero(is_fitted), {}
    for name, (matrix, mock_count) in terms.items():
        if np.shape(matrix) != (is_fitted.size,) * 2:
            raise ValueError(
                f"the covariance has shape {np.shape(matrix)}, but {len(is_fitted)} multipoles in "
                f"{is_fitted.shape[1]} k bins have {is_fitted.size} entries"
            )
        cut_terms[name] = Term(as_covariance(np.asarray(matrix)[np.ix_(rows, rows)]), mock_count)
    total = Covariance(cut_terms).total(_PARAMETER_COUNT)
    compute_whitening_matrix(total)  # raises an error unless it is positive definite
    return total
