"""Cases of `speed.py`: complete commands. Each first call has an empty compilation cache."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import minkowski
import numpy as np
from timing import Case, bind_eager


def commands_cases(scale: float) -> Iterator[Case]:
    def run_command(arguments: str, cache_name: str) -> None:
        command = [sys.executable, "-m", "jaxmf", *arguments.split()]
        environment = os.environ | {"XDG_CACHE_HOME": str(Path(working_directory, cache_name))}
        subprocess.run(
            command, cwd=working_directory, env=environment, check=True, capture_output=True
        )

    with tempfile.TemporaryDirectory() as working_directory:
        yield Case("`jaxmf --help`", bind_eager(run_command, "--help", "help"))
        for name, grid, count in (
            ("large", minkowski.make_grid(scale), 1),
            ("small", minkowski.make_grid(1, (64, 64, 64)), round(200 * scale**3)),
        ):
            files = [f"{name}{index}.npy" for index in range(count)]
            for seed, file in enumerate(files):
                galaxies = minkowski.make_clustered_galaxies(grid, np.random.default_rng(seed))
                np.save(Path(working_directory, file), galaxies)
            options = f"--box-size {grid.box_size[0]} --cell-size {minkowski.CELL_SIZE} --radius 15"
            calls = bind_eager(
                run_command, f"measure {' '.join(files)} {options} --out {name}.h5", name
            )
            yield Case(f"`jaxmf measure`, {count} at {minkowski.format_shape(grid)}", calls)
        if scale >= 1:
            yield Case("`jaxmf demo`", bind_eager(run_command, "demo --out demo", "demo"))
