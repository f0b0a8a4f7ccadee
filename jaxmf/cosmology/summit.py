"""The AbacusSummit cosmologies (Maksimova et al. 2021)."""

from jaxmf.cosmology.background import Cosmology

# omega_b, omega_cdm, h, n_ur, w0, wa. All have one neutrino of 0.06 eV.
_BACKGROUNDS = {
    "c000": (0.02237, 0.1200, 0.6736, 2.0328, -1.0, 0.0),
    "c001": (0.02242, 0.1134, 0.7030, 2.0328, -1.0, 0.0),
    "c002": (0.02237, 0.1200, 0.6278, 2.0328, -0.7, -0.5),
    "c003": (0.02260, 0.1291, 0.7160, 2.6868, -1.0, 0.0),
    "c004": (0.02237, 0.1200, 0.6736, 2.0328, -1.0, 0.0),
}


def abacus(name: str = "c000") -> Cosmology:
    """An AbacusSummit cosmology, ``"c000"`` to ``"c004"``. The first, Planck 2018, is fiducial."""
    if name.lower() not in _BACKGROUNDS:
        raise ValueError(f"unknown cosmology {name!r}; choose from {', '.join(_BACKGROUNDS)}")
    omega_b, omega_cdm, h, n_ur, w0, wa = _BACKGROUNDS[name.lower()]
    return Cosmology(omega_b=omega_b, omega_cdm=omega_cdm, h=h, n_ur=n_ur, w0=w0, wa=wa)
