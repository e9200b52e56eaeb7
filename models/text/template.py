"""Renders chat templates, in worker processes."""

from collections.abc import Mapping

import msgspec

from tokend.kernels.errors import BadRequest, Unsupported
from tokend.models.sandbox.pool import WorkerDied, WorkerPool

RENDERS_AT_ONCE = 4


class Rendering(msgspec.Struct):
    text: str = ""
    omitted: list[str] = []  # the fields that it leaves out
    images: list[int] = []  # for each of its image markers, the image's place among those of the messages


class _Answer(Rendering):
    refusal: str | None = None  # of these messages
    fault: str | None = None  # of the template


class TemplateRenderer:
    def __init__(self) -> None:
        self._workers = WorkerPool("tokend.models.text.template_worker", most_lent=RENDERS_AT_ONCE)

    def render(
        self, source: str, variables: Mapping[str, object], masks: Mapping[str, str], image_marker: str = ""
    ) -> Rendering:
        """`masks` hide characters in the variables. They come through unchanged in the text, and not in errors."""
        try:
            request = msgspec.json.encode(
                {"source": source, "variables": variables, "masks": masks, "image_marker": image_marker}
            )
        except UnicodeEncodeError:
            raise _broken("it is not UTF-8") from None
        worker = self._workers.take()
        try:
            worker.send(request)
            answer = msgspec.json.decode(worker.wait(), type=_Answer)
        except WorkerDied:
            raise _broken("it took too long, or too much memory") from None
        finally:
            self._workers.give_back(worker)
        if answer.fault is not None:
            raise _broken(answer.fault)
        if answer.refusal is not None:
            raise BadRequest(f"The model's chat template refuses these `messages`: {unmask(answer.refusal, masks)}")
        return answer


def unmask(text: str, masks: Mapping[str, str]) -> str:
    for character, mask in masks.items():
        text = text.replace(mask, character)
    return text


def _broken(cause: str) -> Unsupported:
    return Unsupported(f"The model's chat template is broken ({cause}). Send `text` or `tokens` instead of `messages`.")
