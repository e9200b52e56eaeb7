"""A copy of a GGUF file with changes to its header, as another program might have written it."""

import gguf
import numpy as np
from vocabularies import finish

from tokend.models.gguf_file import open_gguf
from tokend.models.string_table import StringTable


def rewrite(source, target, *, metadata=None, tensors=None, renamed=None, **options):
    """`metadata` and `tensors` replace or add entries, and None removes one. `renamed` replaces parts of all names."""

    def rename(name):
        for old, new in (renamed or {}).items():
            name = name.replace(old, new)
        return name

    file = open_gguf(source)
    keys = {rename(key): value for key, value in file.metadata.items()} | (metadata or {})
    arrays = {rename(name): file.floats(name) for name in file.tensors} | (tensors or {})
    target.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(target, keys.pop("general.architecture"), **options)
    for key, value in keys.items():
        if value is not None:
            value = list(value) if isinstance(value, StringTable) else value
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, array in arrays.items():
        if array is not None:
            writer.add_tensor(name, np.asarray(array))
    finish(writer)
    return target
