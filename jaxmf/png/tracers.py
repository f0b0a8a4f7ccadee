"""HOD posteriors: DESI's luminous red galaxies, and users' own chains."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxmf._backend.arrays import ArrayLike, as_table
from jaxmf.inference.chain import Chain, is_chain_file
from jaxmf.inference.ensemble import resample_systematic
from jaxmf.io import open_table, translate_astropy_errors
from jaxmf.mocks import HOD
from jaxmf.mocks.hod.design import build_hod, merge_parameters, sample_quantile_design
from jaxmf.mocks.hod.lrg import PARAMETERS
from jaxmf.png.bias import BPhiPrior

_MIN_VALUE = 0.01  # of each positive parameter that is drawn
# AbacusHOD's and acm's names, in lower case and without their underscores.
_ALIASES = {
    "ic": "f_ic",
    "acent": "a_cen",
    "bcent": "b_cen",
    "alphasat": "alpha_s",
    "alphacen": "alpha_c",
}
_ALIASES |= {name.replace("_", ""): name for name in (*PARAMETERS, "log_sigma")}
_ALIASES |= {"weight": "weight", "weights": "weight"}
_REQUIRED = PARAMETERS[:5]


@dataclasses.dataclass(frozen=True)
class Tracer:
    """A galaxy sample whose HOD posterior is approximated by independent Gaussians.

    `LRG1`, `LRG2` and `LRG3` are DESI's three redshift bins of luminous red galaxies.

    Parameters
    ----------
    z
        The redshift.
    gaussians
        The mean and the standard deviation of each HOD parameter, by its name.
    widening
        The factor by which `draw` multiplies the standard deviations; by default 1.
    min_density
        The value to pass to `SeparateUniverse.prior`, in (h/Mpc)^3. The default excludes only HODs
        with no galaxies.
    effective_volume
        The survey's effective volume at a power of 10^4, both in (Mpc/h)^3, if it is known.
    published_prior
        A prior on b_phi from the literature, if there is one. jaxmf does not compute it.
    p
        The value to pass to `Sample` for ``b_phi = 2 delta_c (b1 - p)``, if it is known.
    """

    z: float
    gaussians: Mapping[str, tuple[float, float]]
    widening: float = 1.0
    min_density: float = 0.0
    effective_volume: float | None = None
    published_prior: BPhiPrior | None = None
    p: float | None = None

    @property
    def means(self) -> dict[str, float]:
        """The mean of each HOD parameter, by its name."""
        return {name: mean for name, (mean, _) in self.gaussians.items()}

    def hod(self, **changes: ArrayLike) -> HOD:
        """Return the HOD whose parameters are the `means`.

        Parameters
        ----------
        **changes
            HOD parameters that replace the means or are added to them.
        """
        return build_hod(merge_parameters(self.means, changes))

    def draw(self, count: int, seed: int = 0, **fixed: ArrayLike) -> HOD:
        """Draw a batch of HODs from a Latin hypercube in the quantiles of the Gaussians.

        As in arXiv:2607.01314, parameters that must be positive are clipped at 0.01.

        Parameters
        ----------
        count
            The number of HODs.
        seed
            The seed of the Latin hypercube.
        **fixed
            HOD parameters that have the given value in all draws.
        """
        from numpyro.distributions import Normal

        distributions = {
            name: Normal(mean, self.widening * std) for name, (mean, std) in self.gaussians.items()
        }
        signed = ("log_sigma", "a_cen", "a_sat", "b_cen", "b_sat")
        columns = {
            name: column if name in signed else np.maximum(column, _MIN_VALUE)
            for name, column in sample_quantile_design(distributions, count, seed).items()
        }
        return build_hod(merge_parameters(columns, fixed))


def _build_lrg(
    z: float, rows: list, widening: float, effective_volume: float, prior: tuple[float, float]
) -> Tracer:
    names = (*_REQUIRED, "f_ic", "alpha_c", "alpha_s")
    source = "as published with arXiv:2607.01314's code, from DESI's full HOD chains"
    min_density = 1e5 / 2000**3 * (widening > 1)
    gaussians = dict(zip(names, rows, strict=False))
    published_prior = BPhiPrior(*prior, source, z)
    return Tracer(z, gaussians, widening, min_density, effective_volume, published_prior, p=1.0)


# Tables 1 and 3 of arXiv:2607.01314. The HODs are those of Yuan et al. (arXiv:2306.06314).
LRG1 = _build_lrg(
    0.5,
    [
        (12.79, 0.15),
        (13.88, 0.11),
        (0.15, 0.08),
        (1.07, 0.16),
        (1.4, 0.6),
        (0.7, 0.15),
        (0.33, 0.07),
        (0.8, 0.07),
    ],
    3,
    2.8555e9,
    (2.556, 0.423),
)
LRG2 = _build_lrg(
    0.8,
    [
        (12.64, 0.17),
        (13.71, 0.07),
        (0.09, 0.09),
        (1.18, 0.13),
        (0.6, 0.4),
        (0.62, 0.07),
        (0.19, 0.09),
        (0.95, 0.07),
    ],
    3,
    4.4211e9,
    (3.540, 0.418),
)
LRG3 = _build_lrg(
    1.1,
    [(12.68, 0.38), (13.60, 0.47), (0.37, 0.20), (0.72, 0.34), (0.51, 0.43), (0.19, 0.14)],
    1,
    5.1607e9,
    (3.947, 0.188),
)


def hods_from_chain(
    chain: Chain | Mapping[str, ArrayLike] | str | os.PathLike,
    count: int,
    seed: int = 0,
    **fixed: ArrayLike,
) -> HOD:
    """Resample a batch of HODs from a chain, which preserves its weights and correlations.

    Parameters
    ----------
    chain
        A `Chain` or its file; named columns; a table with a header; or the root of GetDist's
        files, with no burn-in. Names may be jaxmf's or AbacusHOD's; other columns are ignored.
    count
        The number of HODs.
    seed
        The seed of NumPy's random generator.
    **fixed
        HOD parameters that have the given value in all draws.
    """
    if isinstance(chain, str | os.PathLike):
        chain = _read_chain(Path(chain))
    if isinstance(chain, Chain):
        chain.require_converged()
        inherited = {key: value for key, value in chain.fixed.items() if key in _ALIASES.values()}
        fixed = merge_parameters(inherited, fixed)
        chain = chain.samples
    known = [(name, column) for key, column in chain.items() if (name := _resolve_alias(key))]
    if len(columns := dict(known)) < len(known):
        names = [name for name, _ in known]
        raise ValueError(f"the chain has several columns for {max(names, key=names.count)}")
    available = {name.replace("log_sigma", "sigma") for name in (*columns, *fixed)}
    if missing := [name for name in _REQUIRED if name not in available]:
        raise ValueError(
            f"the chain lacks {', '.join(missing)}; its columns are {', '.join(chain)}"
        )
    table = dict(zip(columns, as_table(list(columns.values()), "the chain"), strict=True))
    weights = table.pop("weight", np.ones(len(next(iter(table.values())))))
    if count < 1:
        raise ValueError(f"count must be positive, got {count}")
    if weights.min() < 0 or not weights.any():
        raise ValueError(
            "the chain's weights must be non-negative and not all 0, but range from "
            f"{weights.min():g} to {weights.max():g}"
        )
    order = (rng := np.random.default_rng(seed)).permutation(len(weights))
    rows = order[resample_systematic(weights[order] / weights.sum(), count, rng)]
    return build_hod(
        merge_parameters({name: column[rows] for name, column in table.items()}, fixed)
    )


def _resolve_alias(name: str) -> str | None:
    """Return jaxmf's name for the column `name`, or None if it is no HOD parameter or weight."""
    return _ALIASES.get(re.sub(r".*/|[_* ]", "", name.lower()).replace("log10", "log"))


def list_chain_files(path: Path) -> list[Path]:
    """Return `path` alone, or for a GetDist root its .paramnames file and its tables."""
    if not (names_file := path.with_name(f"{path.name}.paramnames")).exists():
        return [path]
    pattern = re.compile(rf"{re.escape(path.name)}([._]\d+)?\.txt")
    tables = sorted(file for file in path.parent.iterdir() if pattern.fullmatch(file.name))
    return [names_file, *tables]


def _read_chain(path: Path) -> Any:
    if is_chain_file(path):
        return Chain.load(path)
    first, *tables = list_chain_files(path)
    if first == path:
        with open_table(path) as table:
            known = list(filter(_resolve_alias, table.names))
            return dict.fromkeys(table.names) | dict(
                zip(known, table.read_columns(known), strict=True)
            )
    with translate_astropy_errors(first):
        lines = filter(str.strip, first.read_text("utf-8-sig").splitlines())
        names = ["weight", "minus log posterior", *(line.split()[0] for line in lines)]
    blocks = [np.empty((len(names), 0))]
    for file in tables:
        with open_table(file) as table:
            if len(table.names) != len(names):
                raise ValueError(
                    f"it has {len(table.names)} columns, but {first} implies {len(names)}"
                )
            blocks.append(np.array(table.read_columns(table.names)))
    return dict(zip(names, np.hstack(blocks), strict=True))
