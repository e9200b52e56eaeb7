"""How `--device` is written. It stands alone so that the configuration file can be checked without loading numpy."""

import re

from tokend.kernels.errors import BadRequest


def is_auto(spec: str) -> bool:
    return spec.strip() == "auto"


def device_names(spec: str) -> list[str]:
    names = [name.strip() for name in spec.split(",")]
    for name in names:
        if not is_auto(spec) and not re.fullmatch(r"cpu|reference|cuda(:[0-9]{1,4})?", name):
            raise BadRequest(
                f"--device: {name!r} is not a device; use auto alone, or cpu, cuda, cuda:N or reference, "
                "or a list of those such as cuda:0,cpu"
            )
    return names
