"""What pyproject.toml cannot say: the folders' import names, the C kernels, and the files beside the packages."""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import Any

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError, PlatformError

FOLDERS = ("daemon", "models", "kernels")
NATIVE = Path("kernels/cpu/native")
NO_COMPILER = (
    "tokend needs a C compiler, and found none that works. Install one with `apt install build-essential` "
    "(Debian, Ubuntu), `dnf install gcc` (Fedora) or `xcode-select --install` (macOS), or set CC to gcc or clang."
)

# Older compilers and assemblers lack these. Each file is built only if its target and its instruction are known.
VNNI_PROBE = """#if defined(__x86_64__)
#include <immintrin.h>
__attribute__((target("{0}"))) void probe({1} *x) {{ *x = {2}(x[0], x[1], x[2]); }}
#endif
"""
OPTIONAL = {
    "avx_vnni": VNNI_PROBE.format("avx2,avxvnni", "__m256i", "_mm256_dpbusd_avx_epi32"),
    "avx512_vnni": VNNI_PROBE.format("avx512f,avx512vnni", "__m512i", "_mm512_dpbusd_epi32"),
}


class BuildKernels(build_ext):
    def build_extensions(self) -> None:
        """Try a trivial file first, to tell a missing compiler or C library from a fault in the kernels."""
        compile_files = self.compiler.compile

        def compiles(code: str) -> bool:
            with tempfile.TemporaryDirectory() as scratch:
                probe = Path(scratch, "probe.c")
                probe.write_text(code)
                try:
                    compile_files([str(probe)], output_dir=scratch)
                except (CompileError, OSError):
                    return False
            return True

        if not compiles("#include <pthread.h>\n"):
            raise PlatformError(NO_COMPILER)

        def compile_if_known(source: str, options: dict[str, Any]) -> list[str]:
            name = Path(source).stem
            if name in OPTIONAL and not compiles(OPTIONAL[name]):
                self.warn(f"leaving out the {name} kernels, whose instructions this compiler does not know")
                return []
            return list(compile_files([source], **options))

        def compile_side_by_side(sources: list[str], **options: Any) -> list[str]:
            """Each instruction set's file takes many seconds, and setuptools would take them in turn."""
            with ThreadPoolExecutor() as pool:
                return [path for paths in pool.map(compile_if_known, sources, repeat(options)) for path in paths]

        self.compiler.compile = compile_side_by_side
        super().build_extensions()


class BuildPackages(build_py):
    def run(self) -> None:
        """These lie beside the packages, as in a checkout, so `tokend path` finds them in both."""
        super().run()
        root = Path(self.build_lib, "tokend")
        shutil.copytree("editors", root / "editors", ignore=shutil.ignore_patterns("node_modules"), dirs_exist_ok=True)
        shutil.copy("protocol.md", root)


setup(
    cmdclass={"build_ext": BuildKernels, "build_py": BuildPackages},
    include_package_data=False,
    package_dir={f"tokend.{folder}": folder for folder in FOLDERS},
    packages=[f"tokend.{name}" for name in find_packages(include=[f"{folder}*" for folder in FOLDERS])],
    ext_modules=[
        Extension(
            "tokend.kernels.cpu._native",
            sources=sorted(map(str, NATIVE.rglob("*.c"))),
            depends=sorted(map(str, NATIVE.rglob("*.h"))),
            extra_compile_args=[
                *["-O3", "-g0", "-std=gnu11", "-fno-math-errno", "-pthread"],
                "-ffp-contract=off",  # or the compiler may fuse a loop's body and not its tail
                "-falign-functions=64",  # or a change to one kernel moves the others' speed by a few percent
            ],
            extra_link_args=["-pthread"],
            libraries=["m"],
        )
    ],
)
