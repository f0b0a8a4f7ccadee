"""Posterior samples, with their convergence diagnostics and file formats."""

import dataclasses
import functools
import glob
import json
import os
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxmf.inference.diagnostics import compute_r_hat
from jaxmf.io import read_attributes, read_hdf5, write_atomically, write_hdf5

MAX_R_HAT, MAX_DIVERGENT_FRACTION = 1.01, 1e-3
_MIN_DISTINCT_VALUES = 100
_FILE_KIND, _FORMAT_VERSION = "jaxmf chain", 1
_ARRAY_FIELDS = ("draws", "log_density", "ranges", "effective_sizes")


def choose_number_format(error: float) -> str:
    """Return the format specification that shows two significant digits of `error`."""
    decimals = 1 - int(np.floor(np.log10(np.nan_to_num(error) or 1)))
    return f".{max(decimals, 0)}f" if decimals < 8 else ".3e"


def is_chain_file(path: str | os.PathLike) -> bool:
    """Return whether `Chain.save` wrote `path`. A newer format version raises `ValueError`."""
    return bool(read_attributes(path, _FILE_KIND, _FORMAT_VERSION))


class ConvergenceError(RuntimeError):
    """The error raised when a chain fails its convergence checks.

    Parameters
    ----------
    chain
        The unconverged chain. It is kept as the attribute `chain`, for diagnosis.
    """

    def __init__(self, chain: "Chain"):
        super().__init__(chain)
        self.chain = chain

    def __str__(self) -> str:
        return f"the run has not converged: {'; '.join(self.chain.problems)}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chain:
    """Equally weighted posterior samples, as `sample` returns them.

    Printing a chain shows a table of summary statistics and diagnostics.

    Parameters
    ----------
    names
        The names of the free parameters, followed by those of the derived parameters.
    draws
        The samples, of shape ``(chains, draws, names)``. `samples` gives them by name.
    log_density
        The unnormalised log posterior density at each draw.
    ranges
        The lower bounds (row 0) and upper bounds (row 1) of the free parameters' priors.
    effective_sizes
        The effective sample size (ESS) of each free parameter.
    requested_size
        The minimum ESS that was requested, which the convergence check uses.
    sampler
        The name of the algorithm that produced the draws.
    divergences
        The number of divergent transitions among the draws.
    evaluations
        The number of likelihood evaluations, warm-up included. Nested sampling leaves it at 0.
    log_evidence, log_evidence_error
        The natural logarithm of the evidence and its standard error. They are None unless the
        chain comes from nested sampling.
    fixed
        The values of the parameters that were not sampled.
    approximate
        Whether the model was trained on mocks of approximate halos.
    """

    names: tuple[str, ...]
    draws: Float[np.ndarray, "chains draws names"]
    log_density: Float[np.ndarray, "chains draws"]
    ranges: Float[np.ndarray, "2 free"]
    effective_sizes: Float[np.ndarray, " free"]
    requested_size: int
    sampler: str
    divergences: int = 0
    evaluations: int = 0
    log_evidence: float | None = None
    log_evidence_error: float | None = None
    fixed: dict[str, float] = dataclasses.field(default_factory=dict)
    approximate: bool = False

    @property
    def free(self) -> tuple[str, ...]:
        """The names of the sampled parameters."""
        return self.names[: len(self.effective_sizes)]

    @property
    def samples(self) -> dict[str, Float[np.ndarray, " samples"]]:
        """The draws of each parameter by name, concatenated over the chains."""
        return dict(zip(self.names, self.draws.reshape(-1, len(self.names)).T, strict=True))

    @property
    def effective_size(self) -> dict[str, float]:
        """The effective sample size of each free parameter, by name."""
        return dict(zip(self.free, self.effective_sizes.tolist(), strict=True))

    @functools.cached_property
    def r_hat(self) -> dict[str, float]:
        """The R-hat of each free parameter, by name. Above 1.01, the chains have not mixed."""
        r_hats = compute_r_hat(self.draws[..., : len(self.free)])
        return dict(zip(self.free, r_hats.tolist(), strict=True))

    @property
    def problems(self) -> list[str]:
        """A message for each failed convergence check. The list is empty after convergence."""
        problems, min_ess_name = [], self.free[self.effective_sizes.argmin()]
        if (ess := self.effective_size[min_ess_name]) < self.requested_size:
            problems.append(
                f"{min_ess_name} has {ess:,.0f} effective samples of {self.requested_size:,}"
            )
        if (r_hat := max(self.r_hat.values())) > MAX_R_HAT:
            name = max(self.free, key=self.r_hat.__getitem__)
            problems.append(
                f"{name} has an R-hat of {r_hat:.3f}, above {MAX_R_HAT}; the posterior may be "
                "multimodal or discontinuous"
            )
        for name, values in zip(self.free, self.draws.T, strict=False):
            if (count := len(np.unique(values))) < min(_MIN_DISTINCT_VALUES, values.size / 10):
                problems.append(
                    f"{name} has only {count} distinct values; narrow its prior, or use float64"
                )
        if self.divergences > MAX_DIVERGENT_FRACTION * self.log_density.size:
            problems.append(f"{self.divergences:,} of {self.log_density.size:,} steps diverged")
        return problems

    @property
    def converged(self) -> bool:
        """Whether the ESS, R-hat, distinct-value and divergence checks all pass."""
        return not self.problems

    def require_converged(self) -> None:
        """Raise `ConvergenceError` if any convergence check fails."""
        if self.problems:
            raise ConvergenceError(self)

    def diagnostics(self) -> dict[str, Any]:
        """Return the convergence diagnostics as a JSON-serialisable dictionary.

        The keys are ``problems``, the minimum ``effective_size``, the maximum ``r_hat``, and the
        numbers of ``divergences`` and ``draws``.
        """
        return {
            "problems": self.problems,
            "effective_size": float(self.effective_sizes.min()),
            "r_hat": min(max(self.r_hat.values()), 1e6),  # JSON cannot represent infinity.
            "divergences": self.divergences,
            "draws": self.log_density.size,
        }

    def statistics(self) -> dict[str, dict[str, float]]:
        """Return each parameter's ``mean``, ``std``, ``lower``, ``median`` and ``upper``.

        ``lower`` and ``upper`` are the limits of the central 68% interval.
        """
        keys, table = ("mean", "std", "lower", "median", "upper"), {}
        for name, values in self.samples.items():
            row = values.mean(), values.std(), *np.percentile(values, [15.87, 50, 84.13])
            table[name] = dict(zip(keys, map(float, row), strict=True))
        return table

    def __str__(self) -> str:
        lines = [f"NOT CONVERGED: {problem}" for problem in self.problems]
        lines += ["from approximate halos"] * self.approximate
        width = max(map(len, self.names))
        columns = ("mean", "std", "16%", "median", "84%", "eff. size", "R-hat")
        lines.append(" " * width + "".join(f"{column:>11}" for column in columns))
        for name, row in self.statistics().items():
            spec = choose_number_format(row["std"])
            line = f"{name:<{width}}" + "".join(f" {value:10{spec}}" for value in row.values())
            if name in self.free:
                line += f"{self.effective_size[name]:11,.0f}{self.r_hat[name]:11.3f}"
            lines.append(line)
        chain_count, draw_count = self.log_density.shape
        lines.append(
            f"{self.sampler}: {chain_count} x {draw_count:,} draws, {self.divergences} divergent"
        )
        if self.log_evidence is not None:
            lines.append(f"ln evidence {self.log_evidence:.2f} +- {self.log_evidence_error:.2f}")
        return "\n".join(lines)

    def save(self, path: str | os.PathLike) -> None:
        """Write the chain to an HDF5 file, atomically.

        Parameters
        ----------
        path
            The output file. An existing file is replaced.
        """
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        with write_hdf5(path, _FILE_KIND, _FORMAT_VERSION) as file:
            for name in _ARRAY_FIELDS:
                file[name] = fields.pop(name)
            file["run"], file.attrs["converged"] = json.dumps(fields, indent=1), self.converged

    @classmethod
    def load(cls, path: str | os.PathLike) -> "Chain":
        """Read a chain from an HDF5 file.

        Parameters
        ----------
        path
            A file that `save` wrote.
        """
        with read_hdf5(path, _FILE_KIND, _FORMAT_VERSION) as file:
            fields = json.loads(file["run"][()])
            arrays = {name: file[name][()] for name in _ARRAY_FIELDS}
            return cls(**fields | {"names": tuple(fields["names"])}, **arrays)

    def _build_getdist_metadata(self) -> tuple[list[str], dict[str, list]]:
        """Return GetDist's parameter names, with ``*`` after derived ones, and the prior ranges."""
        self.require_converged()  # GetDist's formats cannot carry a convergence warning.
        for name in self.names:
            if name.split() != [name] or set(name) & set("*?"):
                raise ValueError(
                    f"GetDist does not accept the parameter name {name!r}; a name must be "
                    "non-empty and contain no whitespace, '*' or '?'"
                )
        bounds = [
            [float(bound) if np.isfinite(bound) else None for bound in pair]
            for pair in self.ranges.T
        ]
        names = [name + "*" * (name not in self.free) for name in self.names]
        return names, dict(zip(self.free, bounds, strict=True))

    def to_getdist(self, label: str | None = None) -> Any:
        """Convert a converged chain to a ``getdist.MCSamples``.

        Parameters
        ----------
        label
            The label in GetDist's legends; none by default. "(approximate)" is appended if the
            chain is `approximate`.
        """
        from getdist import MCSamples

        names, ranges = self._build_getdist_metadata()
        with redirect_stdout(None):  # GetDist prints that it removed no burn-in.
            return MCSamples(
                samples=self.draws.reshape(-1, len(names)),
                loglikes=-self.log_density.ravel(),
                names=names,
                ranges=ranges,
                label=" ".join([label or "", "(approximate)" * self.approximate]).strip() or None,
            )

    def save_getdist(self, root: str | os.PathLike) -> None:
        """Write a converged chain in GetDist's text format.

        Parameters
        ----------
        root
            The path prefix of the files ``root.txt``, ``root.paramnames`` and ``root.ranges``.
        """
        names, ranges = self._build_getdist_metadata()
        pattern = f"{glob.escape(Path(root).name)}[_.][0-9]*.txt"
        if conflicts := sorted(Path(root).parent.glob(pattern)):
            raise ValueError(
                f"GetDist would read {conflicts[0]} as part of the chain with "
                f"root={os.fspath(root)!r}; use another root"
            )
        table = np.column_stack(
            [np.ones(self.log_density.size), -self.log_density.ravel(), *self.samples.values()]
        )
        range_lines = [
            " ".join([name, *("N" if bound is None else repr(bound) for bound in bounds)])
            for name, bounds in ranges.items()
        ]
        with ExitStack() as stack:
            table_path, *metadata_paths = (
                stack.enter_context(write_atomically(f"{root}.{suffix}"))
                for suffix in ("txt", "paramnames", "ranges")
            )
            header = "from approximate halos" * self.approximate
            np.savetxt(table_path, table, "%.9g", header=header)
            for path, lines in zip(metadata_paths, (names, range_lines), strict=True):
                path.write_text("\n".join(lines) + "\n", encoding="utf-8")
