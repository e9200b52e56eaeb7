"""How models write their thoughts and their calls. docs/conventions.md says how to add a convention."""

from tokend.models.text.conventions.base.convention import Convention
from tokend.models.text.conventions.base.parser import ReplyParser
from tokend.models.text.conventions.base.reply import CallPiece, Delta, Opening, Reply
from tokend.models.text.conventions.plain import Plain
from tokend.models.text.conventions.qwen_json import QwenJson
from tokend.models.text.tokenizer import Tokenizer

__all__ = ["CallPiece", "Convention", "Delta", "Opening", "Reply", "ReplyParser", "choose_convention"]

# The first that fits is chosen.
CONVENTIONS: tuple[type[Convention], ...] = (QwenJson, Plain)


def choose_convention(tokenizer: Tokenizer, template: str) -> Convention:
    """`template` is the source of the model's chat template: the one for tools, where there are two."""
    return next(each for each in CONVENTIONS if each.fits(template, tokenizer.vocabulary))(tokenizer, template)
