"""The work of ``jaxmf measure``: its output files and its summary."""

import os
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from jaxmf.cli.arguments import parse_settings
from jaxmf.cli.progress import show_progress
from jaxmf.io import write_atomically
from jaxmf.pipeline import Measurement, measure_files

_FIGURE_DPI = 130


def measure_and_save(catalogs: list[Path], out: Path, **arguments: Any) -> None:
    """Measure `catalogs` with the command's `arguments`, and write `out` and its figure."""
    start_time = time.perf_counter()
    settings = parse_settings(arguments)
    figure_path = out.with_suffix(".png")
    other_inputs = [*filter(None, (settings.mask, settings.randoms)), *settings.veto]
    _validate_paths([*catalogs, *map(Path, other_inputs)], out, figure_path)

    with show_progress() as update_bar:
        step_counts: list[int] = []

        def advance(count: int) -> None:
            step_counts.append(count)
            update_bar("measuring", sum(step_counts), len(catalogs))

        advance(0)
        result = measure_files(catalogs, settings, progress=advance)

    # Neither file replaces an earlier one until both are written.
    with write_atomically(figure_path) as temporary:
        result.plot().savefig(temporary, dpi=_FIGURE_DPI, metadata={"Software": "jaxmf measure"})
        _require_replaceable(out, figure_path)  # either may have appeared during the measurement
        result.save(out)
    print(_format_summary(result))
    print(f"wrote {out} and {figure_path} in {time.perf_counter() - start_time:.1f} s")


def _validate_paths(inputs: list[Path], out: Path, figure: Path) -> None:
    """Raise `ValueError` now, and not after the measurement, for a path that cannot be used."""
    for path in inputs:
        if not path.is_file():
            raise ValueError(f"cannot read {path}: there is no such file")
    if out.suffix.lower() == ".png":
        raise ValueError("--out names the HDF5 file, such as result.h5; the figure goes beside it")
    for target in (out, figure):
        if target.exists() and not target.is_file():
            raise ValueError(f"cannot write {target}: it is not a regular file")
        if target.exists() and any(map(target.samefile, inputs)):
            raise ValueError(f"{target} is an input; choose another --out")
    _require_replaceable(out, figure)
    out.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(out.parent, os.W_OK):
        raise ValueError(f"cannot write in {out.parent}")


def _require_replaceable(out: Path, figure: Path) -> None:
    """Raise `ValueError` unless each path is absent, empty, or this command's earlier output."""
    is_measurement = Measurement.is_stored_in(out)
    if _has_content(out) and not is_measurement:
        raise ValueError(
            f"{out} holds other data than a readable jaxmf measurement, and would be lost; "
            "remove it, or choose another --out"
        )
    if _has_content(figure) and not _is_measure_figure(figure, is_measurement):
        raise ValueError(
            f"{figure} was not written by jaxmf measure, and the figure would replace it; "
            "move it, or choose another --out"
        )


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _is_measure_figure(path: Path, beside_measurement: bool) -> bool:
    """Recognise the figure by its PNG header: the text chunk "Software", and the width."""
    with open(path, "rb") as file:
        header = file.read(128)
    if b"tEXtSoftware\0jaxmf measure" in header:
        return True
    # Figures up to version 0.5.1 name Matplotlib, and are 9 inches wide.
    is_matplotlib = b"tEXtSoftware\0Matplotlib" in header
    return beside_measurement and is_matplotlib and int.from_bytes(header[16:20]) == 9 * _FIGURE_DPI


def _format_summary(result: Measurement) -> str:
    settings, suffix = result.settings, " on average" if len(result.catalogs) > 1 else ""
    rows = {
        "catalogues": f"{len(result.catalogs)}",
        "galaxies": f"{result.galaxies.mean():,.0f}{suffix}",
        "mean weight": f"{result.total_weights.sum() / result.galaxies.sum():.4g}",
    }
    if settings["approximate"]:
        rows["halos"] = "approximate, and not from an N-body run"
    if "area" in settings:
        rows["area"] = f"{settings['area']:,.6g} deg^2"
    if result.functionals is not None and result.sigma0 is not None:
        grid, mean = settings["grid"], result.functionals.mean(axis=0)
        cells = " x ".join(dict.fromkeys(f"{side:.4g}" for side in grid["cell_size"]))
        ranges = np.atleast_2d(settings["thresholds"])
        spans = ", ".join(dict.fromkeys(f"from {first:g} to {last:g}" for first, last, _ in ranges))
        radii = ", ".join(f"{radius:g}" for radius in np.ravel(settings["radius"]))
        sigmas = ", ".join(f"{sigma:.4g}" for sigma in np.ravel(result.sigma0.mean(axis=0)))
        estimator = f"softness {settings['softness']:g}" if settings["softness"] else "hard"
        rows |= {
            "grid": "{} x {} x {}".format(*grid["shape"]) + f" cells of {cells} Mpc/h",
            "volume": f"{settings['volume']:.4g} (Mpc/h)^3",
            "smoothing": f"{radii} Mpc/h; sigma = {sigmas}{suffix}",
            "thresholds": f"{ranges[0, 2]:g} in {settings['unit']}, {spans}, {estimator}",
            "peaks": "  ".join(f"W{k} {np.abs(mean[..., k]).max():.4g}" for k in (1, 2, 3)),
        }
    if (xi := result.correlation) is not None:
        bins = f"{len(xi.s)} bins from {xi.s_edges[0]:g} to {xi.s_edges[-1]:g} Mpc/h"
        rows["correlation"] = f"{', '.join(f'xi{ell}' for ell in xi.ells)} in {bins}; {xi.method}"
    if "randoms_count" in settings:
        source = settings["randoms"] or "the mask, at a constant density"
        rows["randoms"] = f"{settings['randoms_count']:,} from {source}"
    if counts := Counter(result.statistics or ()):
        rows["data vector"] = ", ".join(f"{count} of {name}" for name, count in counts.items())
    return "\n".join(f"{name:<12} {value}" for name, value in rows.items())
