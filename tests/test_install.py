import os
import shutil
import subprocess
import sys
from pathlib import Path

import mcqr_dist
from tests.support import draw, run, write_store


def test_only_the_first_run_says_that_it_compiles(tmp_path):
    store, environment = write_store(tmp_path / "d.zarr", *draw(500)[:2]), os.environ | {"NUMBA_CACHE_DIR": tmp_path}
    said = ["compiling" in run("fit", store, env=environment, check=True).stderr for _ in range(2)]
    assert said == [True, False]


def test_an_install_with_nowhere_to_cache_kernels_still_fits(tmp_path):
    """Files stand where Numba would make its folders, which stops root too."""
    package = shutil.copytree(
        Path(mcqr_dist.__file__).parent, tmp_path / "mcqr_dist", ignore=shutil.ignore_patterns("__pycache__")
    )
    for path in [tmp_path / "home", *(file.with_name("__pycache__") for file in package.rglob("__init__.py"))]:
        path.touch()
    store = write_store(tmp_path / "d.zarr", *draw(500)[:2])
    kept = {name: value for name, value in os.environ.items() if name not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
    script = "import mcqr_dist; print(mcqr_dist.__file__, mcqr_dist.fit('d.zarr').loss)"
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=kept | {"HOME": tmp_path / "home"}, text=True, timeout=300
    )
    assert printed.split() == [str(package / "__init__.py"), str(mcqr_dist.fit(store).loss)]
    assert not list(tmp_path.rglob("*.nbi"))
