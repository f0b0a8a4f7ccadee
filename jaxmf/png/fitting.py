"""The joint posterior of several samples, its sampling, and its Fisher forecast."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from scipy.linalg import block_diag

from jaxmf._backend.arrays import AnyArray
from jaxmf._backend.random import as_key, make_numpy_generator
from jaxmf.inference import Chain, Posterior
from jaxmf.inference import sample as sample_posterior
from jaxmf.inference.posterior import Target, map_rows
from jaxmf.inference.sampling import build_chain
from jaxmf.png.b_phi_marginalization import MarginalLikelihood, estimate_support, sample_factors
from jaxmf.png.model import MultipoleModel, compute_universal_b_phi
from jaxmf.png.sample import Sample

Mode = Literal["bfnl", "bphi", "b-p"]
_NUISANCES = ("b1", "sigma_s", "sn0")
_MODE_PARAMETERS = {"bfnl": "b_phi_f_nl", "bphi": "b_phi", "b-p": "p"}
# The ESS of the chain in B = b_phi f_NL, and the number of draws from it, over the requested ESS.
_INITIAL_OVERSAMPLING, _MAX_OVERSAMPLING, _DRAWS_PER_SAMPLE = 2.0, 40.0, 4
# A b_phi prior's std over its mean, at which the Fisher error of f_NL is about 10% too small.
_MAX_FORECAST_WIDTH = 0.2


class _Prediction(eqx.Module):
    """The model of one sample's fitted entries, as a function of all named parameters."""

    model: MultipoleModel
    entries: Int[AnyArray, " entries"]
    mode: str = eqx.field(static=True)
    suffix: str = eqx.field(static=True)

    def __call__(self, values: Mapping[str, Any]) -> Float[Array, " entries"]:
        b1, sigma_s, sn0 = (values[name + self.suffix] for name in _NUISANCES)
        if self.mode == "bfnl":
            product = values["b_phi_f_nl" + self.suffix]
        elif self.mode == "bphi":
            product = values["f_nl"] * values["b_phi" + self.suffix]
        else:
            product = values["f_nl"] * compute_universal_b_phi(b1, values["p" + self.suffix])
        return self.model(b1, product, sigma_s, sn0).ravel()[self.entries]


def _validate_samples(
    samples: Sample | Sequence[Sample], mode: str | None, priors: Mapping[str, Any] | None
) -> tuple[dict[str, Sample], str]:
    """Return the samples by the suffixes of their parameters, and the mode or its default."""
    samples = [samples] if isinstance(samples, Sample) else list(samples)
    if not samples or not all(isinstance(sample, Sample) for sample in samples):
        types = [type(sample).__name__ for sample in samples]
        raise TypeError(f"samples must have one Sample for each redshift bin, got {types}")
    if mode is None:
        keys = [f"{name}_" for name in priors or ()]
        keys += ["b_phi_" for sample in samples if sample.b_phi_prior is not None]
        has_b_phi, has_p = (any(key.startswith(name) for key in keys) for name in ("b_phi_", "p_"))
        mode = "bphi" if has_b_phi and not has_p else "b-p"
    if mode not in get_args(Mode):
        raise ValueError(f"mode must be one of {', '.join(get_args(Mode))}, not {mode!r}")
    names = [
        sample.name or (str(index + 1) if len(samples) > 1 else "")
        for index, sample in enumerate(samples)
    ]
    if len(set(names)) < len(names):
        raise ValueError(f"the samples need different names, not {names}")
    return {name and f"_{name}": sample for name, sample in zip(names, samples, strict=True)}, mode


def _build_priors(
    samples: dict[str, Sample], overrides: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return the priors of all modes. The defaults are desilike's, as in arXiv:2607.01314."""
    from numpyro.distributions import Normal, Uniform

    overrides = overrides or {}
    defaults = {
        "b1": Uniform(0.1, 10.0),
        "sigma_s": Uniform(0.0, 10.0),
        "b_phi": Uniform(-10.0, 10.0),
        "sn0": Normal(0.0, 1e3),
    }
    priors = {"f_nl": overrides.get("f_nl", Uniform(-300.0, 300.0))}
    for suffix, sample in samples.items():
        sample_priors = defaults | {"p": sample.p}
        if sample.b_phi_prior is not None:
            sample_priors["b_phi"] = sample.b_phi_prior
        for name, prior in sample_priors.items():
            priors[name + suffix] = overrides.get(name + suffix, overrides.get(name, prior))
        max_f_nl = np.abs(estimate_support(priors["f_nl"])).max()
        max_b_phi = np.abs(estimate_support(priors["b_phi" + suffix])).max()
        bound = max(max_f_nl * max_b_phi, 3e3)
        priors["b_phi_f_nl" + suffix] = Uniform(np.array(-bound), np.array(bound))
    known = {*defaults, "p", *(name for name in priors if not name.startswith("b_phi_f_nl"))}
    if unknown := set(overrides) - known:
        raise ValueError(
            f"priors has the unknown key {min(unknown)!r}; choose from {', '.join(sorted(known))}"
        )
    return priors


def posterior(
    samples: Sample | Sequence[Sample],
    *,
    mode: str | None = None,
    priors: Mapping[str, Any] | None = None,
) -> Posterior:
    """Build the joint `Posterior` of independent samples.

    Parameters
    ----------
    samples
        One `Sample`, or one for each independent redshift bin.
    mode
        The parameterisation of b_phi f_NL: ``"b-p"``, ``"bphi"`` or ``"bfnl"``. `fit` describes
        them and the default.
    priors
        NumPyro distributions or fixed numbers that replace the default priors, as in `fit`.
    """
    by_suffix, mode = _validate_samples(samples, mode, priors)
    all_priors = _build_priors(by_suffix, priors)
    names = [
        name + suffix for suffix in by_suffix for name in (_MODE_PARAMETERS[mode], *_NUISANCES)
    ]
    if mode == "b-p" and (missing := [name for name in names if all_priors[name] is None]):
        raise ValueError(
            f"the mode 'b-p' needs {missing[0]}, as f_NL scales with 1 / (b1 - p); give the Sample "
            "its p (1 for LRGs, about 1.6 for quasars) or a b_phi_prior, or set p in priors"
        )
    result = Posterior(
        [
            _Prediction(sample.model, np.flatnonzero(sample.fitted), mode, suffix)
            for suffix, sample in by_suffix.items()
        ],
        np.concatenate([sample.poles[sample.fitted] for sample in by_suffix.values()]),
        block_diag(*(sample.covariance for sample in by_suffix.values())),
        {name: all_priors[name] for name in ["f_nl"] * (mode != "bfnl") + names},
    )
    result.approximate = any(
        sample.approximate or (sample.prior_is_approximate and mode != "b-p")
        for sample in by_suffix.values()
    )
    return result


def fit(
    samples: Sample | Sequence[Sample],
    key: PRNGKeyArray,
    *,
    mode: str | None = None,
    priors: Mapping[str, Any] | None = None,
    effective_size: int = 4000,
    **options: Any,
) -> Chain:
    """Sample the joint posterior of f_NL and of each sample's b1, sigma_s and sn0.

    Parameters
    ----------
    samples
        One `Sample`, or one for each independent redshift bin.
    key
        A JAX random key.
    mode
        The parameterisation of b_phi f_NL. ``"b-p"`` sets ``b_phi = 2 delta_c (b1 - p)``, with
        ``p`` from `priors` or else from each sample. ``"bphi"`` samples each b_phi under its prior.
        ``"bfnl"`` samples each ``b_phi_f_nl`` under a uniform prior; its ``f_nl`` has the same
        distribution as in ``"bphi"``, but is not paired with the other columns. The default is
        ``"bphi"`` if any b_phi has a prior and `priors` sets no ``p``, and otherwise ``"b-p"``.
    priors
        NumPyro distributions or fixed numbers that replace the default priors. A key such as ``b1``
        applies to all samples, and ``b1_LRG3`` to one. By default ``f_nl`` is uniform from -300 to
        300, ``b1`` from 0.1 to 10 and ``sigma_s`` from 0 to 10 Mpc/h, and ``sn0`` is a Gaussian
        with a standard deviation of 1000.
    effective_size
        The minimum effective sample size (ESS) of each free parameter.
    **options
        Further arguments of `inference.sample`, such as `sampler` or `chains`.

    Returns
    -------
    Chain
        The draws of ``f_nl`` and of each sample's parameters, whose suffix is the sample's name.

    Raises
    ------
    ConvergenceError
        If the chain does not converge, or does not reach `effective_size`.
    """
    (by_suffix, mode), key = _validate_samples(samples, mode, priors), as_key(key)
    if mode == "b-p":
        joint = posterior(samples, mode=mode, priors=priors)
        return sample_posterior(joint, key, effective_size=effective_size, **options)
    all_priors = _build_priors(by_suffix, priors)
    product_posterior = posterior(samples, mode="bfnl", priors=priors)
    rng, oversampling = make_numpy_generator(key).spawn(2)[1], _INITIAL_OVERSAMPLING
    while True:
        chain = sample_posterior(
            product_posterior, key, effective_size=int(oversampling * effective_size), **options
        )
        chain_count = len(chain.draws)
        draws_per_chain = -(-_DRAWS_PER_SAMPLE * effective_size // chain_count)
        count = max(chain_count * draws_per_chain, chain.log_density.size)
        columns, efficiency = _factorise_chain(
            product_posterior, chain, list(by_suffix), all_priors, count, rng
        )
        ess = 1 / (1 / count + 1 / (efficiency * chain.effective_sizes.min()))
        if ess >= effective_size or oversampling == _MAX_OVERSAMPLING:
            break
        oversampling = min(max(1.6 / efficiency, 1.5 * oversampling), _MAX_OVERSAMPLING)

    if mode == "bfnl":
        f_nl = columns["f_nl"][: chain.log_density.size].reshape(chain.log_density.shape)
        result = dataclasses.replace(
            chain,
            names=(*chain.names, "f_nl"),
            draws=np.dstack([chain.draws, f_nl]),
            effective_sizes=np.minimum(chain.effective_sizes, ess),
            requested_size=effective_size,
        )
    else:
        joint = posterior(samples, mode="bphi", priors=priors)
        draws = np.column_stack([columns[name] for name in joint.names])
        draws = draws.reshape(chain_count, -1, len(joint.names))
        result = build_chain(
            joint,
            draws=draws,
            log_density=map_rows(Target.compute_uncut_log_density, joint.target, draws),
            effective_sizes=np.full(len(joint.names), ess),
            requested_size=effective_size,
            **{name: getattr(chain, name) for name in ("sampler", "divergences", "evaluations")},
        )
    result.require_converged()
    return result


def _factorise_chain(
    product_posterior: Posterior,
    chain: Chain,
    suffixes: list[str],
    priors: dict,
    count: int,
    rng: np.random.Generator,
) -> tuple[dict[str, np.ndarray], float]:
    """Convert `chain` to draws in f_NL and b_phi. Also return the lowest resampling efficiency."""
    likelihoods = [
        MarginalLikelihood(product_posterior, chain, index, "b_phi_f_nl" + suffix)
        for index, suffix in enumerate(suffixes)
    ]
    b_phi_priors = [priors["b_phi" + suffix] for suffix in suffixes]
    f_nl, b_phis = sample_factors(likelihoods, priors["f_nl"], b_phi_priors, count, rng)
    columns, min_efficiency, draws = {"f_nl": f_nl}, 1.0, chain.samples
    for suffix, likelihood, b_phi in zip(suffixes, likelihoods, b_phis, strict=True):
        rows, efficiency = likelihood.resample_rows(b_phi * f_nl, rng)
        nuisances = (name + suffix for name in _NUISANCES)
        columns |= {name: draws[name][rows] for name in nuisances if name in draws}
        columns["b_phi" + suffix], min_efficiency = b_phi, min(min_efficiency, efficiency)
    return columns, min_efficiency


class FnlForecast(NamedTuple):
    """The `names` of the free parameters, and their `covariance` from the Fisher matrix."""

    names: tuple[str, ...]
    covariance: Float[np.ndarray, "free free"]

    @property
    def errors(self) -> dict[str, float]:
        """The standard deviation of each parameter, marginalised over the others."""
        return dict(zip(self.names, np.sqrt(np.diag(self.covariance)).tolist(), strict=True))


def forecast(
    samples: Sample | Sequence[Sample],
    *,
    mode: str | None = None,
    priors: Mapping[str, Any] | None = None,
) -> FnlForecast:
    """Compute Fisher errors at the samples' best-fitting parameters.

    Each prior is approximated by a Gaussian of the same variance.

    Parameters
    ----------
    samples
        One `Sample`, or one for each independent redshift bin, usually from `Sample.simulated`.
    mode
        The parameterisation of b_phi f_NL: ``"b-p"``, ``"bphi"`` or ``"bfnl"``. `fit` describes
        them and the default.
    priors
        NumPyro distributions or fixed numbers that replace the default priors, as in `fit`.

    Returns
    -------
    FnlForecast
        The parameters' ``names``, their ``covariance``, and a dictionary of ``errors``.

    Raises
    ------
    ValueError
        In ``"bphi"``, if a prior on b_phi is wider than a fifth of its mean. The posterior then has
        heavy tails, so call `fit` instead.
    """
    by_suffix, mode = _validate_samples(samples, mode, priors)
    joint = posterior(samples, mode=mode, priors=priors)
    joint_prior = joint.target.priors
    keys = jax.random.split(jax.random.key(0), len(joint_prior.names))
    draws = np.asarray(joint_prior.draw(keys, 2**16), float)
    point, pairs = joint_prior.to_dict(draws.mean(axis=0)), []
    stds = draws.std(axis=0)
    for name, std in zip(joint_prior.names, stds, strict=True):
        is_b_phi = mode == "bphi" and name.startswith("b_phi")
        if is_b_phi and std > _MAX_FORECAST_WIDTH * abs(point[name]):
            raise ValueError(
                f"the prior of {name}, {point[name]:.2f} +- {std:.2f}, is wider than "
                f"{_MAX_FORECAST_WIDTH:.0%} of its mean, so the posterior of f_NL has heavy tails "
                "that a Fisher matrix omits; call fit on the same samples"
            )
    for suffix, sample in by_suffix.items():
        b1, product, sigma_s, sn0 = sample.best_fit()
        best_fit = {"b1": b1, "sigma_s": sigma_s, "sn0": sn0, "b_phi_f_nl": product}
        point |= {name + suffix: value for name, value in best_fit.items()}
        p: Any = point.get("p" + suffix, 1.0)
        b_phi: Any = point.get("b_phi" + suffix, compute_universal_b_phi(b1, p))
        if mode == "bphi" and abs(b_phi) < 0.1:
            raise ValueError(
                f"a forecast in 'bphi' needs |b_phi{suffix}| >= 0.1, but it is {b_phi:.2g}; "
                "centre its prior away from 0"
            )
        pairs.append([product, b_phi])
    products, b_phis = np.array(pairs, float).T
    point["f_nl"] = products @ b_phis / (b_phis @ b_phis)
    information = joint.fisher(point) * np.outer(stds, stds) + np.eye(len(stds))
    return FnlForecast(joint.names, np.linalg.inv(information) * np.outer(stds, stds))
