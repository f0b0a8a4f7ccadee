"""AbacusSummit's CompaSO catalogues, and the subsamples that AbacusHOD prepares from them."""

import copy
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxmf._backend.extras import import_extra
from jaxmf._backend.random import as_key, make_numpy_generator
from jaxmf.cosmology import Cosmology
from jaxmf.cosmology.background import N_EFF_PER_MASSIVE_NEUTRINO
from jaxmf.io import translate_astropy_errors
from jaxmf.mocks.halos.catalog import Draws, Halos, Particles
from jaxmf.mocks.halos.ranks import ENVIRONMENT_RADIUS, rank_in_mass_bins, sum_neighbour_masses

Columns = dict[str, np.ndarray]
_FIELDS = ["N", "x_L2com", "v_L2com", "sigmav3d_L2com", "r25_L2com", "r98_L2com"]
_ADDED_FIELDS = ["id", "multi_halos", "deltac_rank", "fenv_rank", "randoms", "randoms_gaus_vrms"]
_PREPARED_FIELDS = {
    "halos": _FIELDS + _ADDED_FIELDS,
    "particles": ["pos", "vel", "halo_id", "halo_mass", "randoms"],
}
_MIN_HOST_MASS = 1e12  # Msun/h; lighter halos keep no particles
_STANDARD_N_EFF = 3.046


def read_compaso(
    directory: str | os.PathLike,
    key: PRNGKeyArray,
    *,
    log_m_min: float = 0.0,
    particles: bool = True,
    environment_radius: float | None = ENVIRONMENT_RADIUS,
    cleaned: bool = True,
    progress: Callable[[int], Any] | None = None,
) -> Halos:
    """Read a snapshot slab by slab, and subsample it as AbacusHOD does for LRGs.

    Halos below 10^12 Msun/h are downsampled, and the multiplicities of the rest compensate for
    that. Heavier halos keep ``1 + 1.5 M / 10^13`` of their particles. This needs the ``abacus``
    extra.

    Parameters
    ----------
    directory
        The snapshot's directory, such as ``AbacusSummit_base_c000_ph000/halos/z0.500``.
    key
        The JAX random key for the subsamples of halos and particles.
    log_m_min
        log10 of the lowest mass to keep, in Msun/h. Lighter halos still count in the environments
        of the others. The default applies no cut.
    particles
        Whether to read particles for the satellites. False gives NFW satellites, and is required
        for snapshots without ``halo_rv_A``.
    environment_radius
        The outer radius of a halo's environment, in Mpc/h. None skips the second pass over the
        files, and then b_cen and b_sat must be 0.
    cleaned
        Whether to use the catalogues that the merger trees have cleaned, as AbacusHOD does.
    progress
        A callback that is called with 1 after each slab of each pass.
    """
    list_snapshot_files(directory, particles=particles, cleaned=cleaned)  # checks that all exist
    files, header = _list_slab_files(directory), _read_header(directory)
    rng = make_numpy_generator(as_key(key))
    particle_mass, box = header["ParticleMassHMsun"], _parse_box(header)

    def iterate_slabs(**options: Any) -> Iterator[Any]:
        module = import_extra("abacusnbody.data.compaso_halo_catalog", "abacus")
        for file in files:
            with translate_astropy_errors(file), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # ASDF warns about the files' old format
                # The reader mutates its options, so it gets a copy.
                slab = module.CompaSOHaloCatalog(file, cleaned=cleaned, **copy.deepcopy(options))
            yield slab
            del slab
            if progress:
                progress(1)

    def select_halos(halos: Any) -> np.ndarray:
        masses = np.asarray(halos["N"]) * particle_mass
        return (masses >= 10.0**log_m_min) & (
            rng.random(len(masses)) < _compute_keep_probability(masses)
        )

    tables, first_row = [], 0
    subsamples = {"A": True, "rv": True} if particles else False
    fields = [*_FIELDS, "npstartA", "npoutA"] if particles else _FIELDS
    for slab in iterate_slabs(fields=fields, subsamples=subsamples, filter_func=select_halos):
        tables.append({name: np.array(slab.halos[name]) for name in _FIELDS})
        if particles:
            hosts, rows = _sample_particles(slab.halos, particle_mass, rng)
            tables[-1] |= {name: np.asarray(slab.subsamples[name])[rows] for name in ("pos", "vel")}
            tables[-1]["hosts"] = (hosts + first_row).astype(np.int32)
        first_row += len(slab.halos)
        del slab
    if not first_row:
        raise ValueError(f"{directory} has no halo above 10^{log_m_min:g} Msun/h")
    table = _concatenate_tables(tables)
    masses, positions, radii = table["N"] * particle_mass, table["x_L2com"], table["r98_L2com"]
    log_masses, environment_ranks = np.log10(masses), None

    if environment_radius is not None:
        neighbour_masses = np.zeros(len(masses), np.float32)
        for slab in iterate_slabs(fields=["N", "x_L2com"]):
            neighbours = np.asarray(slab.halos["x_L2com"]), np.asarray(slab.halos["N"], np.float32)
            neighbour_masses += sum_neighbour_masses(
                positions, radii, *neighbours, box["box_size"], environment_radius
            )
        environment_ranks = rank_in_mass_bins(neighbour_masses, log_masses)
    return Halos(
        masses,
        positions,
        table["v_L2com"],
        particles=Particles(table["hosts"], table["pos"], table["vel"]) if particles else None,
        dispersions=table["sigmav3d_L2com"] / 3**0.5,
        radii=radii,
        concentration_ranks=rank_in_mass_bins(radii / table["r25_L2com"], log_masses),
        environment_ranks=environment_ranks,
        multiplicities=1 / _compute_keep_probability(masses),
        **box,
    )


def read_prepared(
    directory: str | os.PathLike, snapshot: str | os.PathLike, *, pattern: str = "*"
) -> Halos:
    """Read the files of AbacusHOD's ``prepare_sim``, with their random numbers as `Halos.draws`.

    Parameters
    ----------
    directory
        The directory with the ``halos_xcom_*.h5`` and ``particles_xcom_*.h5`` of one snapshot.
    snapshot
        The snapshot's directory, as for `read_compaso`. Only its headers have the particle mass,
        the box and the cosmology; reading them needs the ``abacus`` extra.
    pattern
        A glob pattern, such as ``"*seed600*MT*"``, that selects one set of files if there are
        several. The default matches all files.
    """
    import h5py

    header, slabs = _read_header(snapshot), range(len(_list_slab_files(snapshot)))
    tables: dict[str, list[Columns]] = {kind: [] for kind in _PREPARED_FIELDS}
    for slab in slabs:
        for kind, names in _PREPARED_FIELDS.items():
            files = sorted(Path(directory).glob(f"{kind}_xcom_{slab}_*.h5"))
            if len(files := [file for file in files if file.match(pattern)]) != 1:
                raise ValueError(
                    f"{directory} must have one {kind}_xcom_{slab}_*.h5 that matches {pattern!r}, "
                    f"but has {', '.join(file.name for file in files) or 'none'}"
                )
            with translate_astropy_errors(files[0]), h5py.File(files[0], "r") as file:
                rows = file[kind][...]
                tables[kind].append({name: np.array(rows[name]) for name in names})
    if any(Path(directory).glob(f"halos_xcom_{len(slabs)}_*.h5")):
        raise ValueError(f"{directory} has more slabs than the {len(slabs)} of {snapshot}")
    halos, particles = (
        _concatenate_tables(tables["halos"]),
        _concatenate_tables(tables["particles"]),
    )

    ids, masses = halos["id"].astype(np.int64), halos["N"] * header["ParticleMassHMsun"]
    id_order = np.argsort(ids)
    hosts = id_order[np.searchsorted(ids, particles["halo_id"], sorter=id_order) % len(ids)]
    if (ids[hosts] != particles["halo_id"]).any():
        raise ValueError(f"the particles in {directory} do not belong to its halos")
    if not np.allclose(masses[hosts], particles["halo_mass"], rtol=1e-4):
        raise ValueError(f"{directory} was not prepared from {snapshot}: the masses differ")
    return Halos(
        masses,
        halos["x_L2com"],
        halos["v_L2com"],
        particles=Particles(hosts, particles["pos"], particles["vel"]),
        dispersions=halos["sigmav3d_L2com"] / 3**0.5,
        radii=halos["r98_L2com"],
        # Without want_AB, the files hold zeros, on which assembly bias would silently do nothing.
        concentration_ranks=halos["deltac_rank"] if halos["deltac_rank"].any() else None,
        environment_ranks=halos["fenv_rank"] if halos["fenv_rank"].any() else None,
        multiplicities=halos["multi_halos"],
        draws=Draws(halos["randoms"], particles["randoms"], _get_velocity_draws(halos)),
        **_parse_box(header),
    )


def _get_velocity_draws(halos: Columns) -> np.ndarray:
    if halos["randoms_gaus_vrms"].ndim != 2:
        raise ValueError(
            "randoms_gaus_vrms holds velocity draws for one axis only; run prepare_sim again"
        )
    return halos["randoms_gaus_vrms"]


def list_snapshot_files(
    directory: str | os.PathLike, *, particles: bool = True, cleaned: bool = True
) -> list[Path]:
    """Return the files that `read_compaso` reads with these options, without opening any.

    Raises `ValueError` if one is missing.
    """
    directory, files = Path(directory), _list_slab_files(directory)
    prefixes = []
    if particles:
        if not (directory / "halo_rv_A").is_dir():
            raise ValueError(
                f"{directory} has no halo_rv_A; for NFW satellites, set particles=False"
            )
        prefixes.append(directory / "halo_rv_A/halo_rv_A")
    if cleaned:
        cleaning = _find_cleaning_directory(directory)
        is_nested = (cleaning / "cleaned_halo_info").is_dir()
        kinds = ["cleaned_halo_info", "cleaned_rvpid"] if particles else ["cleaned_halo_info"]
        prefixes += [cleaning / kind / kind if is_nested else cleaning / kind for kind in kinds]
    neighbours = [
        Path(f"{prefix}_{slab:03}.asdf") for prefix in prefixes for slab in range(len(files))
    ]
    if missing := [file for file in neighbours if not file.is_file()]:
        raise ValueError(f"the snapshot {directory} is incomplete: there is no file {missing[0]}")
    return files + neighbours


def _find_cleaning_directory(snapshot: Path) -> Path:
    """Search upwards as abacusutils does, which has no public function for it."""
    snapshot = snapshot.absolute()
    for root in snapshot.parents:
        if (root / "cleaning").is_dir():
            return root / "cleaning" / (snapshot.parents[1] / snapshot.name).relative_to(root)
    raise ValueError(
        f"no parent of {snapshot} has a directory named cleaning; download the cleaning files, or "
        "set cleaned=False"
    )


def _list_slab_files(directory: str | os.PathLike) -> list[Path]:
    files = sorted(Path(directory).glob("halo_info/halo_info_*.asdf"))
    if not files:
        raise ValueError(
            f"{directory} has no halo_info/halo_info_*.asdf; give a snapshot's directory, such "
            "as AbacusSummit_base_c000_ph000/halos/z0.500"
        )
    slab_indices = {int(re.sub(r"\D", "", file.stem) or -1) for file in files}
    if missing := sorted(set(range(len(files))) - slab_indices):
        raise ValueError(f"{directory} lacks halo_info_{missing[0]:03}.asdf")
    return files


def _read_header(directory: str | os.PathLike) -> dict[str, Any]:
    asdf, file = import_extra("asdf", "abacus"), _list_slab_files(directory)[0]
    with translate_astropy_errors(file), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with asdf.open(file, lazy_load=True) as tree:
            return dict(tree["header"])


def _parse_box(header: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords of `Halos` from a header. The cosmology has no power amplitude."""
    h, side, baryons = header["H0"] / 100, header["BoxSizeHMpc"], header.get("omega_b", 0.0)
    neutrinos = header.get("Omega_Smooth", 0.0) * h**2
    # Headers without CLASS's parameters have only the neutrinos' density.
    massive_count = int(header.get("N_ncdm", neutrinos > 0))
    cosmology = Cosmology(
        omega_b=baryons,
        omega_cdm=header["Omega_M"] * h**2 - neutrinos - baryons,
        omega_ncdm=neutrinos,
        h=h,
        n_ncdm=massive_count,
        n_ur=header.get("N_ur", _STANDARD_N_EFF - N_EFF_PER_MASSIVE_NEUTRINO * massive_count),
        **{name: header[name] for name in ("w0", "wa", "n_s", "alpha_s") if name in header},
    )
    return {
        "box_size": np.full(3, side, float),
        "origin": -side / 2,
        "z": max(header["Redshift"], 0.0),
        "cosmology": cosmology,
        "kms_per_mpch": header["VelZSpace_to_kms"] / side,
    }


def _compute_keep_probability(masses: np.ndarray) -> np.ndarray:
    log_masses = np.log10(np.maximum(masses, 1))  # cleaning leaves merged halos empty
    return np.where(log_masses > 13, 1, 1 / (1 + 0.1 * np.exp(-10 * (log_masses - 11.8))))


def _sample_particles(
    halos: Any, particle_mass: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the host and row index of each sampled particle. Duplicates are drawn again."""
    masses = np.asarray(halos["N"]) * particle_mass
    first, available = (np.asarray(halos[name], np.int64) for name in ("npstartA", "npoutA"))
    sample_sizes = np.minimum(available, (1 + 1.5 * masses / 1e13).astype(np.int64))
    hosts = np.repeat(np.arange(len(masses)), np.where(masses < _MIN_HOST_MASS, 0, sample_sizes))
    rows, is_duplicate = np.zeros(len(hosts), np.int64), np.ones(len(hosts), bool)
    while is_duplicate.any():
        rows[is_duplicate] = first[hosts[is_duplicate]] + rng.integers(
            available[hosts[is_duplicate]]
        )
        is_duplicate[:] = True
        is_duplicate[np.unique(rows, return_index=True)[1]] = False
    return hosts, rows


def _concatenate_tables(tables: list[Columns]) -> Columns:
    """Concatenate and empty `tables`, so that at most one column is in memory twice."""
    return {name: np.concatenate([table.pop(name) for table in tables]) for name in list(tables[0])}
