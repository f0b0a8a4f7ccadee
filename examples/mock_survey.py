"""Write a lognormal mock survey and its HEALPix mask, as input for `jaxmf measure`."""

import healpy
import numpy as np
from astropy.table import Table

import jaxmf

rng = np.random.default_rng(1)
grid = jaxmf.Grid(160, 640.0, origin=-320.0)  # the observer is at the centre
field = np.asarray(jaxmf.smooth(rng.normal(size=grid.shape), grid, 8.0))
counts = rng.poisson(0.2 * np.exp(0.7 * field / field.std()))
nodes = np.repeat(np.argwhere(counts), counts[counts > 0], axis=0)
positions = grid.origin + (nodes + rng.uniform(-0.5, 0.5, nodes.shape)) * grid.cell_size

ra, dec = healpy.pix2ang(64, np.arange(12 * 64**2), lonlat=True)
completeness = (0.9 + 0.1 * np.sin(np.deg2rad(8 * ra))) * (dec > 0) * (abs(ra - 180) < 70)
healpy.write_map("mock_mask.fits", completeness, dtype=np.float32, overwrite=True)

ra, dec = healpy.vec2ang(positions, lonlat=True)
z = np.asarray(jaxmf.cosmology.abacus("c000").redshift_at(np.linalg.norm(positions, axis=1)))
is_observed = rng.random(len(z)) < jaxmf.survey.read_mask("mock_mask.fits").completeness(ra, dec)
Table({"RA": ra, "DEC": dec, "Z": z})[is_observed].write("mock_galaxies.fits", overwrite=True)
print(f"wrote {is_observed.sum():,} galaxies to mock_galaxies.fits, and mock_mask.fits")
