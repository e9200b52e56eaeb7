import os
import subprocess
import sys
from pathlib import Path

import pytest
from native_build import FLAGS, NATIVE
from programs import require

HERE = Path(__file__).parent


@pytest.mark.skipif(sys.platform != "linux", reason="it preloads GCC's libasan")
def test_the_kernel_tests_pass_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    gcc, kernels = require("gcc"), tmp_path / "kernels.so"
    sanitize = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-DUNROLL="]
    subprocess.run([gcc, *sanitize, *FLAGS, "-shared", "-fPIC", *NATIVE.rglob("*.c"), "-lm", "-o", kernels], check=True)
    # libstdc++ must be there when the sanitizer starts, or the first C++ exception in any library aborts.
    runtimes = [subprocess.getoutput(f"{gcc} -print-file-name={name}") for name in ("libasan.so", "libstdc++.so.6")]
    environment = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "SANITIZED_KERNELS": str(kernels),
    }
    tests = [HERE / "test_ops.py", HERE / "test_extremes.py", HERE.parent / "test_sampler.py"]
    run = subprocess.run(
        [sys.executable, "-P", "-m", "pytest", "-qxs", "-p", "native_build", "-p", "no:cacheprovider", *tests],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]
