import os
import subprocess
import sys
from pathlib import Path

import pytest
from native_build import FLAGS, NATIVE, SANITIZE
from programs import require

HERE = Path(__file__).parent


@pytest.mark.skipif(sys.platform != "linux", reason="it preloads GCC's libasan")
def test_the_kernel_tests_pass_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    gcc, kernels = require("gcc"), tmp_path / "kernels.so"
    # AVX-VNNI has AVX2's tiles and AVX-512's streams. The tests build AVX-512's kernels themselves, emulated.
    sources = [path for path in NATIVE.rglob("*.c") if "vnni" not in path.name]
    subprocess.run([gcc, *SANITIZE, *FLAGS, "-shared", "-fPIC", *sources, "-lm", "-o", kernels], check=True)
    # libstdc++ must be there when the sanitizer starts, or the first C++ exception in any library aborts.
    runtimes = [subprocess.getoutput(f"{gcc} -print-file-name={name}") for name in ("libasan.so", "libstdc++.so.6")]
    environment = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "SANITIZED_KERNELS": str(kernels),
    }
    files = [HERE / f"test_{name}.py" for name in ("ops", "extremes", "streams", "screen")]
    tests = [*files, HERE.parent / "test_sampler.py", "-k", "not avx_vnni"]
    run = subprocess.run(
        [sys.executable, "-P", "-m", "pytest", "-qxs", "-p", "native_build", "-p", "no:cacheprovider", *tests],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]
