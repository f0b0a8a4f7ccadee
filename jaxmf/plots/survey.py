"""Figures of a survey's footprint, its n(z), and its placement in a remapped box."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxmf.fields import Snapshot
from jaxmf.fields.catalog import CatalogLike
from jaxmf.survey import AbstractMask, Cuboid, RedshiftShells, Survey

_PLOTTED_GALAXY_COUNT = 20_000  # per cap, to within a factor of 2


def plot_footprint(*masks: AbstractMask) -> Any:
    """Plot the completeness in an equal-area projection, and return the Matplotlib figure.

    Parameters
    ----------
    *masks
        One or more masks. Where they overlap, the highest completeness is shown.
    """
    from matplotlib.figure import Figure

    longitudes, latitudes = np.linspace(-180, 180, 1441), np.linspace(-90, 90, 721)
    x, dec = ((edges[1:] + edges[:-1]) / 2 for edges in (longitudes, latitudes))
    # East is to the left, and RA = 120 is at the centre, so that neither galactic cap is split.
    values = np.max([mask.completeness(120 - x[None], dec[:, None]) for mask in masks], axis=0)
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    panel = figure.add_subplot(projection="mollweide")
    image = panel.pcolormesh(
        np.deg2rad(longitudes),
        np.deg2rad(latitudes),
        np.ma.masked_equal(values, 0),
        rasterized=True,
    )
    ticks = np.arange(-120, 121, 60)
    panel.set_xticks(np.deg2rad(ticks), [f"{ra}°" for ra in (120 - ticks) % 360])
    panel.grid(linewidth=0.4)
    panel.set_title(" + ".join(f"{mask.area():,.0f}" for mask in masks) + " deg$^2$")
    figure.colorbar(image, label="completeness", shrink=0.7)
    return figure


def plot_densities(
    shells: RedshiftShells, catalogs: Sequence[CatalogLike], labels: Sequence[str] = ()
) -> Any:
    """Plot the weighted n(z) of catalogues, and return the Matplotlib figure.

    Parameters
    ----------
    shells
        The redshift shells in which the densities are measured.
    catalogs
        Cartesian catalogues inside the footprint, such as one before and one after downsampling.
    labels
        One legend entry for each catalogue. The default draws no legend.
    """
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    panel = figure.subplots()
    for catalog in catalogs:
        panel.stairs(shells.densities(catalog), shells.z_edges, baseline=None)
    if labels:
        panel.legend(labels, frameon=False)
    panel.set(xlabel="$z$", ylabel="$n$  [$(h$/Mpc$)^3$]", ylim=(0, 1.1 * panel.get_ylim()[1]))
    panel.ticklabel_format(axis="y", scilimits=(-2, 3), useMathText=True)
    return figure


def plot_placement(survey: Survey, box: Snapshot, *, rotation: int = 0) -> Any:
    """Plot three projections of each cap's mock in the cuboid, and return the Matplotlib figure.

    Parameters
    ----------
    survey
        The forward model, each of whose caps gets one row of panels.
    box
        The periodic box of galaxies from which the mocks are cut.
    rotation
        The index of the box's rotation, from 0 to 2, as for `Survey.observe`.
    """
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle

    figure = Figure(figsize=(11, 3.4 * len(survey.regions)), layout="constrained")
    rows = figure.subplots(len(survey.regions), 3, squeeze=False)
    for cap, (panels, transform) in enumerate(zip(rows, survey.observers, strict=True)):
        galaxies = survey.observe(box, cap=cap, rotation=rotation)
        positions = np.asarray(galaxies.positions)[np.asarray(galaxies.weights) != 0]
        positions = positions[:: max(len(positions) // _PLOTTED_GALAXY_COUNT, 1)]
        distances = np.linalg.norm(positions, axis=1)
        redshifts = survey.regions[cap].cosmology.redshift_at(distances)
        positions *= np.asarray(box.cosmology.comoving_distance(redshifts) / distances)[:, None]
        cuboid = Cuboid(box.box_size, transform.lattice, rotation)
        observer = np.asarray(transform.compute_observer_position(box.cosmology, cuboid)[0])
        positions = positions @ np.asarray(transform.placement.rotation).T + observer
        sides = np.asarray(cuboid.sides)
        for panel, (i, j) in zip(panels, ((0, 1), (0, 2), (1, 2)), strict=True):
            panel.plot(positions[:, i], positions[:, j], ",", rasterized=True)
            panel.plot(observer[i], observer[j], "k+")
            panel.add_patch(Rectangle((0, 0), sides[i], sides[j], fill=False, edgecolor="C3"))
            panel.set(aspect="equal", xlabel=f"{'xyz'[i]}  [Mpc/$h$]", ylabel="xyz"[j])
        panels[0].set_title(f"cap {cap}; + is the observer", loc="left")
    if getattr(box, "approximate", False):
        figure.suptitle("Approximate halos")
    return figure
