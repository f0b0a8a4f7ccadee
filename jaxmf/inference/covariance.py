"""A data vector's covariance as a sum of terms estimated from mocks, and a Gaussianity test."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxmf._backend.arrays import ArrayLike, as_table
from jaxmf._backend.whitening import as_covariance, compute_whitening_matrix


class Term(NamedTuple):
    """One additive term of a `Covariance`.

    Parameters
    ----------
    matrix
        The symmetric covariance matrix of this term, of shape ``(entries, entries)``.
    mocks
        The number of mocks that `matrix` was estimated from, which sets its Percival factor. The
        default, None, marks a matrix without sampling noise, which is not corrected.
    """

    matrix: Float[np.ndarray, "entries entries"]
    mocks: int | None = None


def compute_percival_factor(mock_count: int, entry_count: int, parameter_count: int) -> float:
    """Return the factor on a sample covariance that gives credible intervals nominal coverage.

    The formula is from Percival et al. (2022), and includes the Hartlap correction.
    """
    if mock_count <= entry_count + 4:
        raise ValueError(
            f"{mock_count} mocks are too few for {entry_count} entries: more than "
            f"{entry_count + 4} are needed, and several times that for tight constraints; or "
            "select or compress the entries"
        )
    excess = mock_count - entry_count
    b = (excess - 2) / ((excess - 1) * (excess - 4))
    numerator = (mock_count - 1) * (1 + b * max(entry_count - parameter_count, 0))
    return numerator / (excess + parameter_count - 1)


@dataclasses.dataclass(frozen=True)
class Covariance:
    """A covariance that is a sum of named float64 terms, each with its own Percival factor.

    Build one with `from_mocks`. For a matrix that was already estimated from 1,000 mocks, use
    ``Covariance({"data": Term(matrix, 1000)})``.

    Parameters
    ----------
    terms
        One or more `Term` objects by name. Their matrices must have the same shape.
    """

    terms: Mapping[str, Term]

    def __post_init__(self) -> None:
        terms = {name: Term(as_covariance(t.matrix), t.mocks) for name, t in self.terms.items()}
        if len({term.matrix.shape for term in terms.values()}) != 1:
            sizes = {name: len(term.matrix) for name, term in terms.items()}
            raise ValueError(
                f"a covariance needs one or more terms with equal numbers of entries, got {sizes}"
            )
        object.__setattr__(self, "terms", terms)

    @classmethod
    def from_mocks(
        cls,
        data: ArrayLike | None = None,
        *,
        emulator: ArrayLike | None = None,
        small_boxes: ArrayLike | None = None,
        phases: ArrayLike | None = None,
    ) -> "Covariance":
        """Estimate the three covariance terms of arXiv:2501.01698 from mocks.

        Each argument is an array of shape ``(mocks, entries)``. The default, None, omits its term.

        Parameters
        ----------
        data
            Data vectors of mocks of the observations, such as the Patchy mocks. They give the
            term ``"data"``.
        emulator
            Held-out emulator errors, such as `Emulator.residuals`. The term ``"emulator"`` is
            their second moment about zero, because their mean is a model error too.
        small_boxes
            Data vectors of many independent simulations. They give the term ``"phase"``, the
            sample variance of the single phase that the emulator was trained on.
        phases
            Data vectors of a few simulations with the training set's volume and pipeline. They
            rescale the term ``"phase"`` by the ratio of variances, averaged over the entries. By
            default that term is not rescaled.
        """
        if phases is not None and small_boxes is None:
            raise ValueError("phases rescales the term from small_boxes, but small_boxes is None")
        vectors_by_term = {"data": data, "emulator": emulator, "phase": small_boxes}
        terms = {
            name: _estimate_term(vectors, name, include_mean=name == "emulator")
            for name, vectors in vectors_by_term.items()
            if vectors is not None
        }
        if phases is not None:
            matrix, mock_count = terms["phase"]
            reference = _estimate_term(phases, "phases").matrix
            if reference.shape != matrix.shape or not np.diag(matrix).all():
                raise ValueError(
                    "phases and small_boxes must have the same entries, which vary in small_boxes; "
                    f"got {len(reference)} and {len(matrix)} entries, of which "
                    f"{np.sum(np.diag(matrix) == 0)} are constant"
                )
            variance_ratio = np.mean(np.diag(reference) / np.diag(matrix))
            terms["phase"] = Term(matrix * variance_ratio, mock_count)
        return cls(terms)

    @property
    def entries(self) -> int:
        """The length of the data vector."""
        return len(next(iter(self.terms.values())).matrix)

    @property
    def matrix(self) -> Float[np.ndarray, "entries entries"]:
        """The sum of the terms without Percival factors. For a likelihood, use `total`."""
        return np.sum([term.matrix for term in self.terms.values()], axis=0)

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError("a Covariance is not an array; use its .matrix or .total(parameters)")

    def without(self, *names: str) -> "Covariance":
        """Return a copy without the named terms.

        Parameters
        ----------
        *names
            The keys of `terms` to omit.
        """
        if unknown := set(names) - set(self.terms):
            raise ValueError(f"there is no term {min(unknown)!r}, only {', '.join(self.terms)}")
        return Covariance({name: term for name, term in self.terms.items() if name not in names})

    def projected(self, matrix: Float[np.ndarray, "outputs entries"]) -> "Covariance":
        """Return the covariance of ``matrix @ data_vector``, with the same numbers of mocks.

        Parameters
        ----------
        matrix
            The linear map, with one column for each entry of the data vector.
        """
        terms = self.terms.items()
        return Covariance({name: Term(matrix @ t.matrix @ matrix.T, t.mocks) for name, t in terms})

    def corrected(self, parameters: int) -> dict[str, Float[np.ndarray, "entries entries"]]:
        """Return each term's matrix multiplied by its Percival factor, by name.

        Parameters
        ----------
        parameters
            The number of free parameters in the fit.
        """
        matrices = {}
        for name, (matrix, mocks) in self.terms.items():
            try:
                factor = compute_percival_factor(mocks, self.entries, parameters) if mocks else 1
            except ValueError as error:
                raise ValueError(f"in the {name} term, {error}") from error
            matrices[name] = matrix * factor
        return matrices

    def total(self, parameters: int) -> Float[np.ndarray, "entries entries"]:
        """Return the sum of the `corrected` terms, which is the matrix for a custom likelihood.

        Parameters
        ----------
        parameters
            The number of free parameters in the fit.
        """
        return np.sum(list(self.corrected(parameters).values()), axis=0)


def _estimate_term(vectors: ArrayLike, name: str, *, include_mean: bool = False) -> Term:
    """Estimate the covariance of `vectors`, or with `include_mean` their second moment."""
    rows = as_table(vectors, f"the {name} mocks")
    if len(rows) < 2:
        raise ValueError(f"the {name} term needs at least 2 mocks, got {len(rows)}")
    if include_mean:
        return Term(rows.T @ rows / len(rows), len(rows))
    return Term(np.atleast_2d(np.cov(rows, rowvar=False)), len(rows))


class Gaussianity(NamedTuple):
    """The chi-squares of mocks about their mean, and their distribution for Gaussian mocks."""

    chi_squared: Float[np.ndarray, " mocks"]
    law: Any  # The expected distribution, as a frozen SciPy distribution.
    p_value: float  # From the Kolmogorov-Smirnov test.


def gaussianity(mocks: ArrayLike) -> Gaussianity:
    """Test whether data vectors follow a multivariate Gaussian distribution.

    When the covariance is estimated from the same mocks, their chi-squares follow a scaled Beta
    distribution, which is narrower than the chi-square distribution.

    Parameters
    ----------
    mocks
        The data vectors, of shape ``(mocks, entries)``, with at least 5 more mocks than entries.

    Returns
    -------
    Gaussianity
        Each mock's ``chi_squared``, the expected SciPy distribution ``law``, and the ``p_value`` of
        the Kolmogorov-Smirnov test between them.
    """
    from scipy import stats

    vectors = as_table(mocks, "the mocks")
    mock_count, entry_count = vectors.shape
    compute_percival_factor(mock_count, entry_count, 0)  # This raises if there are too few mocks.
    whitening_matrix = compute_whitening_matrix(_estimate_term(vectors, "data").matrix)
    chi_squared = np.sum(((vectors - vectors.mean(axis=0)) @ whitening_matrix.T) ** 2, axis=1)
    distribution = stats.beta(
        entry_count / 2,
        (mock_count - entry_count - 1) / 2,
        scale=(mock_count - 1) ** 2 / mock_count,
    )
    p_value = float(stats.kstest(chi_squared, distribution.cdf).pvalue)
    return Gaussianity(chi_squared, distribution, p_value)
