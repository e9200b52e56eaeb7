"""What pyproject.toml cannot say: the folders' import names, and the C kernels."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError

FOLDERS = ("daemon", "models", "kernels")
NATIVE = Path("kernels/cpu/native")
NO_COMPILER = (
    "tokend needs a C compiler, and found none that works. Install one with `apt install build-essential` "
    "(Debian, Ubuntu), `dnf install gcc` (Fedora) or `xcode-select --install` (macOS), or set CC to gcc or clang."
)


class BuildKernels(build_ext):
    def build_extensions(self) -> None:
        """Try a trivial file first, to tell a missing compiler or C library from a fault in the kernels."""
        with tempfile.TemporaryDirectory() as scratch:
            probe = Path(scratch, "probe.c")
            probe.write_text("#include <pthread.h>\n")
            try:
                self.compiler.compile([str(probe)], output_dir=scratch)
            except (CompileError, OSError):
                raise PlatformError(NO_COMPILER) from None
        compile_files = self.compiler.compile

        def compile_side_by_side(sources: list[str], **options: Any) -> list[str]:
            """Each instruction set's file takes many seconds, and setuptools would take them in turn."""
            with ThreadPoolExecutor() as pool:
                return list(pool.map(lambda source: compile_files([source], **options)[0], sources))

        self.compiler.compile = compile_side_by_side
        super().build_extensions()


setup(
    cmdclass={"build_ext": BuildKernels},
    include_package_data=False,
    package_dir={f"tokend.{folder}": folder for folder in FOLDERS},
    packages=[f"tokend.{name}" for name in find_packages(include=[f"{folder}*" for folder in FOLDERS])],
    ext_modules=[
        Extension(
            "tokend.kernels.cpu._native",
            sources=sorted(map(str, NATIVE.rglob("*.c"))),
            depends=sorted(map(str, NATIVE.rglob("*.h"))),
            # Without -ffp-contract=off the compiler may fuse a loop's body and not its tail.
            extra_compile_args=["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-pthread"],
            extra_link_args=["-pthread"],
            libraries=["m"],
        )
    ],
)
