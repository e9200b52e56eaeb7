"""How models write their thoughts and their calls. docs/conventions.md says how to add a convention."""

from tokend.models.text.conventions.base.convention import Convention
from tokend.models.text.conventions.base.parser import ReplyParser
from tokend.models.text.conventions.base.reply import CallPiece, Delta, Opening, Reply
from tokend.models.text.conventions.deepseek import DeepSeek
from tokend.models.text.conventions.dsml import Dsml, Dsml4
from tokend.models.text.conventions.gemma4 import Gemma4
from tokend.models.text.conventions.glm import Glm
from tokend.models.text.conventions.gpt_oss import GptOss
from tokend.models.text.conventions.granite3 import Granite3
from tokend.models.text.conventions.kimi import Kimi
from tokend.models.text.conventions.lfm import Lfm
from tokend.models.text.conventions.llama3 import Llama3
from tokend.models.text.conventions.mistral import Mistral, MistralList
from tokend.models.text.conventions.nemotron import Nemotron
from tokend.models.text.conventions.plain import Plain
from tokend.models.text.conventions.qwen_json import QwenJson
from tokend.models.text.conventions.qwen_xml import QwenXml
from tokend.models.text.tokenizer import Tokenizer

__all__ = ["CallPiece", "Convention", "Delta", "Opening", "Reply", "ReplyParser", "choose_convention"]

# The first that fits is chosen.
CONVENTIONS: tuple[type[Convention], ...] = (
    Dsml,
    Dsml4,
    Kimi,
    Gemma4,
    Glm,
    QwenXml,
    QwenJson,
    Granite3,
    Nemotron,
    Mistral,
    MistralList,
    DeepSeek,
    Lfm,
    GptOss,
    Llama3,
    Plain,
)


def choose_convention(tokenizer: Tokenizer, template: str) -> Convention:
    """`template` is the source of the model's chat template: the one for tools, where there are two."""
    return next(each for each in CONVENTIONS if each.fits(template, tokenizer.vocabulary))(tokenizer, template)
