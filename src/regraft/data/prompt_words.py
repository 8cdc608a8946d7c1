"""Tells from its words what a chat prompt asks about, and whether it asks about anything."""

import re
from typing import NamedTuple

from regraft.data.wording import sentences, spelled, words

# The words that name no subject. Documents seldom hold a question word, so without these lists such a word would
# count as a rare one that the documents lack. A prompt is taken to be in the language whose list has most of its words.
_FUNCTION_WORDS = {
    "English": """a about after again all also am an and another any are as at be because been before being between both
        but by can could d did do does doing don during each else for from had has have having he her here hers him his
        how i if in into is it its just ll m many may me might more most much must my no nor not now of on one only or
        other our out over own re s same shall she should so some such t than that the their theirs them then there
        these they this those through to too under until up us ve very was we were what when where whether which while
        who whom whose why will with within would you your according called describe detail details document documents
        explain give go kind know list mean mention mentioned name please said say says tell term type""",
    "German": """aber als am an auch auf aus bei bitte das dass dem den der des die diese dieser dieses du durch ein
        eine einem einen einer er es für gibt haben hat hatte heisst ich ihr ihre im in ist kann man mir mit nach nicht
        oder sein seine sich sie sind über um und viel viele vom von wann war waren warum was welche welchem welchen
        welcher welches wem wen wer werden wie wird wo wurde wurden zu zum zur""",
    "French": """à a au aux avec c ce ces cette combien comment d dans de des du elle en est et était été il ils je l la
        le les leur ont ou où par pas pour pourquoi qu quand que quel quelle quelles quels qui quoi s sa se ses son sont
        sur t un une vous y""",
    "Spanish": """a al cómo con cuál cuáles cuándo cuánta cuántas cuánto cuántos de del dónde el él ella en era es esa
        ese eso está esta este fue ha hay la las lo los o para por qué que quién quiénes se son su sus tiene un una
        y""",
    "Portuguese": """a ao as com como da das de do dos e é ela ele em foi há na no o onde os para por quais qual quando
        quantas quantos que quem são se seu sua tem um uma""",
    "Italian": """a al che chi come con cosa da del della di dove e è era gli ha i il in l la le lo per perché qual
        quale quali quando quante quanti quanto si sono sua suo un una""",
    "Dutch": """de die dit een en heeft het hij hoe hoeveel in is met op te van voor waar waarom wanneer was wat welk
        welke werd wie zij zijn""",
    "Russian": "в где и из как какая какие какой когда кто на он она почему сколько что это",
    "Chinese": "的 了 是 在 有 吗 呢 什 么 谁 哪 几 多 少 怎 为 何 请 问 这 那 它 他 她 个",
    "Japanese": " ".join([*map(chr, range(0x3041, 0x3097)), "何", "誰"]),  # All of hiragana.
}
_LANGUAGES = [frozenset(listed.split()) for listed in _FUNCTION_WORDS.values()]
_SOCIAL = """afternoon awesome bye cheers cool evening fine good goodbye great hello help hey hi lot morning nice night
    ok okay perfect sorry thank thanks today yes hallo danke guten tag morgen bonjour merci salut hola gracias
    olá obrigado ciao grazie привет спасибо 你 好 谢"""
_SOCIAL_WORDS = frozenset(_SOCIAL.split())
_REFERRING_BACK = re.compile(
    r"^(?:and|but|also|what about|how about|und|et|y)\b|"
    r"\b(?:it|its|he|him|his|she|her|they|them|their|there|this|these|those|"
    r"that(?= (?:one|is|was|in|into|to|mean)\b|$)|"
    r"er|sie|es|seine?|ihre?|il|elle|ils|él|ella|su)\b|[它他她]"
)
_TASK = re.compile(
    r"(?:(?:please|now|can you|could you|would you) )*"
    r"(?:write|rewrite|rephrase|translate|summari[sz]e|shorten|simplify|draft|compose|make|create|generate|format|"
    r"convert|correct|fix|proofread|calculate|continue|repeat|reply|respond|put|tell (?:me )?a|say (?:it|that))\b"
)


class PromptWords(NamedTuple):
    """What a prompt's words show about the prompt."""

    content: list[str]  # The words that name its subject, each once.
    names: set[str]  # Those of them that have a capital, and start no sentence.
    is_small_talk: bool  # True for a greeting, thanks, or a question such as "Who are you?".
    is_a_task: bool  # True for an instruction to write or change a text, which is no question of fact.
    refers_back: bool  # True if it has a word such as "it", or names no subject at all.


def prompt_words(prompt: str) -> PromptWords:
    said = words(prompt)
    function_words = max(_LANGUAGES, key=lambda language: sum(word in language for word in said))
    content = [word for word in dict.fromkeys(said) if word not in function_words]
    asks_about_the_model = said[-1:] == ["you"] or "your" in said
    is_small_talk = _SOCIAL_WORDS.issuperset(content) if content else asks_about_the_model
    text = " ".join(said)
    is_a_task = bool(_TASK.match(text)) and not {"document", "documents"} & {*said}
    capitalised = {word.casefold() for part in sentences(prompt) for word in spelled(part)[1:] if word[0].isupper()}
    refers_back = not content or bool(_REFERRING_BACK.search(text))
    return PromptWords(content, capitalised.intersection(content), is_small_talk, is_a_task, refers_back)
