"""The commands and their options."""

import time
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import jaxmf
from jaxmf.cli.progress import show_progress

_Out = Annotated[Path, typer.Option(help="The directory for the report and the stored work.")]
_Workers = Annotated[
    int | None, typer.Option(help="Dask workers: on this machine, or the file's SLURM jobs.")
]
_Scheduler = Annotated[str | None, typer.Option(help="The address of a Dask scheduler.")]


def run(
    config: Annotated[Path, typer.Argument(help="The analysis, in TOML.")],
    out: _Out,
    stage: Annotated[
        str,
        typer.Option(
            help="Run only this stage and its dependencies: design, thresholds, measurements, "
            "covariance, mocks, emulators, validation, fit or report."
        ),
    ] = "report",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the file, and estimate the work that is left.")
    ] = False,
    workers: _Workers = None,
    scheduler: _Scheduler = None,
) -> None:
    """Run an analysis, from halos to constraints. Run it again to resume or to retry."""
    analysis = jaxmf.pipeline.Analysis(config, out)
    if dry_run:
        print(analysis.estimate(stage.lower()))
    else:
        _run_analysis(analysis, stage.lower(), workers=workers, scheduler=scheduler)


def demo(
    out: _Out,
    seed: Annotated[int, typer.Option(min=0, help="The seed of every simulation and mock.")] = 0,
) -> None:
    """Run a small analysis from nothing: halos, mocks, emulators, a fit and its report."""
    _run_analysis(jaxmf.pipeline.Analysis.demo(out, seed), "report")


def fnl(
    config: Annotated[Path, typer.Argument(help="The samples, priors and fits, in TOML.")],
    out: _Out,
    workers: _Workers = None,
    scheduler: _Scheduler = None,
) -> None:
    """Fit local f_NL to power-spectrum multipoles, with priors on b_phi from HODs."""
    start_time, analysis = time.perf_counter(), jaxmf.pipeline.FnlAnalysis(config, out)
    with show_progress(log=True) as update_bar:
        analysis.run(workers=workers, scheduler=scheduler, progress=update_bar)
    print(analysis.table())
    print(f"wrote {out / 'report.html'} in {time.perf_counter() - start_time:,.0f} s")


def _run_analysis(analysis: Any, stage: str, **cluster: Any) -> None:
    start_time = time.perf_counter()
    with show_progress(log=True) as update_bar:
        analysis.run(stage, progress=update_bar, **cluster)
    if stage in ("fit", "report"):
        print(analysis.chain())
    message = f"wrote {analysis.out / 'report.html'}" if stage == "report" else f"finished {stage}"
    print(f"{message} in {time.perf_counter() - start_time:,.0f} s")


def _make_option_factory(panel: str) -> Any:
    return lambda help, *flags, **options: typer.Option(
        *flags, help=help, rich_help_panel=panel, **options
    )


_field_option, _survey_option, _threshold_option, _file_option = map(
    _make_option_factory, ("Field", "Surveys", "Thresholds", "Files")
)
_two_point_option = _make_option_factory("Two-point statistics")


def measure(
    catalogs: Annotated[
        list[Path], typer.Argument(help="FITS, HDF5, ECSV, CSV, text, npy or npz.")
    ],
    out: Annotated[Path, _file_option("The HDF5 result. A PNG figure is written beside it.")],
    statistic: Annotated[
        str,
        typer.Option(
            help="Any of minkowski, correlation, power and your own MODULE:NAME, separated by "
            "commas; or both, for the first two."
        ),
    ] = "minkowski",
    radius: Annotated[
        str | None,
        _field_option("The functionals' Gaussian smoothing radius in Mpc/h, or R1,R2,..."),
    ] = None,
    cell_size: Annotated[
        float | None, _field_option("In Mpc/h; by default the smallest radius over 2.7.")
    ] = None,
    box_size: Annotated[
        str | None,
        _field_option("For periodic boxes: L or LX,LY,LZ in Mpc/h. A saved mock gives its own."),
    ] = None,
    grid_shape: Annotated[
        str | None, _field_option("N or NX,NY,NZ cells in a box, in place of those of --cell-size.")
    ] = None,
    scheme: Annotated[
        str | None,
        _field_option("Mass assignment: ngp, cic, tsc or pcs. By default cic; tsc for P(k)."),
    ] = None,
    number_density: Annotated[
        float | None, _field_option("Downsample to this density in (h/Mpc)^3, as jaxmf run does.")
    ] = None,
    z_range: Annotated[tuple[float, float] | None, _survey_option("The redshifts to keep.")] = None,
    mask: Annotated[
        str | None, _survey_option("Mangle polygons, or a HEALPix completeness map.")
    ] = None,
    veto: Annotated[
        list[str] | None, _survey_option("A mask of sky to leave out. Repeat it for each file.")
    ] = None,
    ra_range: Annotated[
        tuple[float, float] | None,
        _survey_option("Keep this sky, in degrees; 300 60 passes through 0.", metavar="WEST EAST"),
    ] = None,
    dec_range: Annotated[
        tuple[float, float] | None,
        _survey_option("Keep these declinations, in degrees.", metavar="SOUTH NORTH"),
    ] = None,
    randoms: Annotated[str | None, _survey_option("Randoms that sample the selection.")] = None,
    cosmology: Annotated[str, _survey_option("An AbacusSummit name, for distances.")] = "c000",
    min_completeness: Annotated[
        float, _survey_option("Drop the sky where the completeness is not above this.")
    ] = 0.0,
    cut: Annotated[
        float,
        _survey_option("Keep nodes whose smoothed selection is above this fraction of its median."),
    ] = 0.9,
    absolute_cut: Annotated[
        bool, _survey_option("Compare with --cut itself, not a fraction.", "--absolute-cut")
    ] = False,
    divide: Annotated[bool, _survey_option("Divide by the smoothed selection.")] = True,
    thresholds: Annotated[
        tuple[float, float, int] | None,
        _threshold_option(
            "Evenly spaced; by default they span the curves.", metavar="FIRST LAST COUNT"
        ),
    ] = None,
    unit: Annotated[
        Literal["delta", "sigma", "volume"],
        _threshold_option("Density contrast, standard deviations, or volume fraction."),
    ] = "delta",
    softness: Annotated[
        float, _threshold_option("The width of a smooth threshold in density contrast; 0 is hard.")
    ] = 0.0,
    s_edges: Annotated[
        str | None,
        _two_point_option("In Mpc/h: A,B,C,... or FIRST:LAST:STEP. By default 36 bins, 1 to 151."),
    ] = None,
    k_edges: Annotated[
        str | None, _two_point_option("In h/Mpc, like --s-edges. By default 0.02:0.2:0.02.")
    ] = None,
    ells: Annotated[str, _two_point_option("The multipoles.")] = "0,2",
    mu_bins: Annotated[
        int | None, _two_point_option("Between mu = -1 and 1; by default 241, pooled if sparse.")
    ] = None,
    los: Annotated[
        str | None, _two_point_option("In a box: x, y or z. By default a saved mock's own, or z.")
    ] = None,
    xi_method: Annotated[
        Literal["exact", "fast"] | None,
        _two_point_option(
            "Count all pairs, or use FFTs for far ones. By default fast, where it applies."
        ),
    ] = None,
    option: Annotated[
        list[str] | None,
        typer.Option(help="A key of a statistic's table in jaxmf run.", metavar="NAME.KEY=VALUE"),
    ] = None,
    scale_cut: Annotated[
        list[str] | None,
        typer.Option(help="Scales to keep, such as s=20:150 or k=:0.1.", metavar="NAME=LOW:HIGH"),
    ] = None,
    columns: Annotated[
        tuple[str, str, str] | None,
        _file_option(
            "Names for x y z, or ra dec z. Unnamed columns are col1, col2, ...", metavar="A B C"
        ),
    ] = None,
    weight: Annotated[str | None, _file_option("The weight column, or 'none'.")] = None,
    randoms_weight: Annotated[
        str | None, _file_option("The randoms' weight column, or 'none'.")
    ] = None,
    checks: Annotated[
        bool, _file_option("Reject a catalogue that does not fill its box or survey.")
    ] = True,
) -> None:
    """Measure Minkowski functionals, xi, P(k) or your own statistics, and plot them."""
    options = dict(locals())
    from jaxmf.cli.measure import measure_and_save

    measure_and_save(**options)
