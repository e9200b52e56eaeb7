"""What pyproject.toml cannot say: the folders' import names, and the C kernels."""

from pathlib import Path

from setuptools import Extension, find_packages, setup

FOLDERS = ("daemon", "models", "kernels")
NATIVE = Path("kernels/cpu/native")

setup(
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
