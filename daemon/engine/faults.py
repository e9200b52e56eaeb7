"""What becomes of an exception that no one expected."""

from tokend.kernels.errors import OutOfMemory, TokendError


def report(error: Exception) -> None:
    import traceback  # slow to import, and needed only when there is a bug

    traceback.print_exception(error)


def explain(error: Exception) -> TokendError:
    if isinstance(error, TokendError):
        return error
    if isinstance(error, MemoryError):
        return OutOfMemory("the machine ran out of memory; lower --cache-bytes, or use a smaller model")
    report(error)
    return TokendError(f"a bug in tokend stopped this command: {error!r}; stderr has the details, please report them")
