"""Decides whether an expected answer is a number that `dataset.reward=number` reads rightly."""

import re

from rlexp.rewards.answers.numbers import ALGEBRA, CHANGING_WORDS, MARKER, NUMBER, locate_result

_SIMPLE = re.compile(r"(-?\d+(?:\.\d+)?)(?: [a-z]{3,})?")
_WORD, _UNIT_WORDS = re.compile(r"(?<![\\\w])[^\W\d_]{2,}"), 3  # A LaTeX command is no word.
_NOT_ONE_NUMBER = "is not one number written as 1,234.5 or 1234.5"
# Signs and words that make a number stand for another, or for many.
_CHANGED_BEFORE = re.compile(
    rf"""(?: [^\W\d_\u2e80-\uffff] \Z | (?: [/\#<>~\u2264\u2265\u2260] | [<>!]= | \d[:'\u2019.,]
      | \d\ ?[-+*x\u00d7\u00f7/]\ ? | \b[a-z]\ ?[-+*]\ ? | (?:{CHANGING_WORDS})\ ?
      | (?:^|\n)\ ?-\ | [<>\u2264\u2265\u2260]=?\ ) [$€£]? \Z )""",
    re.VERBOSE | re.IGNORECASE,
)
_CHANGED_AFTER = re.compile(
    r"""[-+](?![\w]) | [KMB]\b | \ ?(?i: k | bn | mn | pi | (?: hundred | thousand | [mb]illion
      | trillion | dozen | lakh | crore | half | halve | third | quarter | fourth | fifth | sixth
      | seventh | eighth | ninth | tenth | hundredth ) s? (?!\ grade) | squared | cubed | factorial
      | repeating | recurring | mod | sqrt | root | ln | log | sin | cos | tan | choose
      | (?: times\ )? [xyz] | and\ a\ (?: half | third | quarter ) | [ap]\.?m
      | or\ (?: more | less | fewer | one | two | three | four | five | six | seven | eight | nine )
      ) \b | \ ?[\u4e07\u5343\u767e\u4ebf\u5104\u842c\u2030] | \.\.\. | \u2026 | (?<=\d{3}0)s\b
      | \ (?: (?: Jan | Feb ) (?: r?uary )? | Mar(?:ch)? | Apr(?:il)? | May | June? | July?
      | Aug(?:ust)? | (?: Sept? | Oct | Nov | Dec ) (?: [eo]m?ber )? ) \b | -[A-Z][a-z]
      | \ ?[<>\u2264\u2265\u2260]=?\ ?\w | \ ?[-+*/]\ ?[xyzn]\b""",
    re.VERBOSE,
)
# Where an answer has only this before its number, it is a name, a choice or a function's argument.
_NAMING = re.compile(
    r"\(?[A-Za-z]+[),]?[ (]+|[A-Za-z]+-|(?:[A-Z][a-z]* )+(?:No\. )?|[|\[{]|\S+ o[fr] "
)
_NO_NAME = re.compile(
    r"\b(?:a|(?i:about|approx\w*|around|exactly|roughly|only|answer|result|total|is|usd?|rs)"
    r"|EUR|GBP|INR|CAD|AUD|JPY|CNY|RMB|CHF) \Z"
)
_RESULT_FOLLOWS = re.compile(r"(?i)(?:=|:|\b(?:is|are|be|was|equals|gives|makes|get))[\s$€£*]*\Z")
_SCALED_MONEY = re.compile(r"[$€£][\d.,]+ [MBT]\b")
_STATED = re.compile(r"(?i)\banswer(?: is|:)[\s$€£*]*(?=-?\d)")
# In these sentences the other numbers are the circumstances, and the last clause has the result.
_CONCLUSION = re.compile(
    r"(?i)\A\s*(?:after|if|when|since|because|once|in|with|for|at)\b"
    r"(?:[^,]|,\d)*, (?!and\b)[^\d,]*\Z"
    r"|\b(?:so|therefore|thus|hence)\b[^\d]*\Z"
)


def is_plain_number(answer: str) -> bool:
    """Says whether an answer is a number with at most its unit, or marks one as its result.

    Any other text that has a number, such as "He was born in 1952", may be wanted for its words.
    """
    if "\\boxed" in answer or "#### " in answer:
        return True
    lead, *rest = re.split(r"\d", answer, maxsplit=1)
    return bool(rest) and not _WORD.search(lead) and len(_WORD.findall(rest[0])) <= _UNIT_WORDS


def answer_fault(answer: str) -> str | None:
    """Says why `final_number` may misread this expected answer, or returns None."""
    simple = _SIMPLE.fullmatch(answer.rpartition("\n#### ")[2])
    if simple and "\\boxed" not in answer and not _CHANGED_AFTER.match(simple[0], simple.end(1)):
        return None
    answer = re.sub("<<[^<>]*>>", "", answer)  # These are GSM8K's calculator notes.
    if not re.search(r"\d", answer):
        return "has no number"
    if (found := locate_result(answer)) is None:
        return "is a formula, or has a word that changes its number"
    text, (start, end) = found.string, found.span()
    boxed = "\\boxed" in answer
    last_line = answer.rpartition("#### ")[2].strip().rpartition("\n")[2]
    if re.search(r"\d\^|\\(?!boxed|text)[a-z]+", last_line.rpartition("\\boxed")[2]):
        return "is a formula"
    bare = last_line.strip(" \t\n$€£%()").replace("\u2212", "-").lstrip("+-")
    if re.fullmatch(r"\d[\d\s.,'\u2019/:-]*\d", bare) and not NUMBER.fullmatch(bare):
        return _NOT_ONE_NUMBER
    if re.fullmatch(r"\s*[$€£]?\([$€£]?[\d.,]+\)\s*", text):
        return "is in parentheses, which may mean a negative number"
    sentence = re.split(r"[.!?] |\n|#### ", text[:start])[-1]
    changed = _CHANGED_BEFORE.search(sentence) or _CHANGED_AFTER.match(text, end)
    if changed or _SCALED_MONEY.match(text, max(start - 1, 0)):
        return "has a sign or a word that changes its number"
    if ALGEBRA.match(text, end - 1) and (text[end] != "!" or not sentence.strip()):
        return "is a formula"
    if boxed or MARKER.search(text):
        return None
    if _NAMING.fullmatch(lead := text[:start].lstrip()) and not _NO_NAME.search(lead):
        return "is more than a number"
    return _doubt_among_numbers(found, sentence)


def _doubt_among_numbers(last: re.Match[str], sentence: str) -> str | None:
    """Says why the last number may not be the result. `sentence` is its sentence up to it."""
    stated = [NUMBER.match(last.string, each.end()) for each in _STATED.finditer(last.string)]
    if stated and stated[-1] and stated[-1][0] != last[0] and "=" not in sentence:
        return "states a result, and then ends with another number"
    if not NUMBER.search(sentence) or _CONCLUSION.search(sentence):
        return None
    listed = re.search(r"=\s*-?[\d.]+(?:,|;| or| and) +[a-z]\s*=\s*\Z", sentence)
    if listed or not _RESULT_FOLLOWS.search(sentence):
        return "ends with several numbers, of which the last may not be the result"
    return None
