"""Decides whether an expected answer is a number that `dataset.reward=number` reads rightly."""

import re

from rlexp.rewards.numbers import ALGEBRA, MARKER, NUMBER, locate_result

_SIMPLE = re.compile(r"-?\d+(?:\.\d+)?")
_NOT_ONE_NUMBER = "is not one number written as 1,234.5 or 1234.5"
# Signs and words that make a number stand for another, or for many.
_CHANGED_BEFORE = re.compile(
    r"""(?: [^\W\d_] | [/\#<>~\u2264\u2265\u2260] | [<>!]= | \d[:'\u2019.,]
      | \d\ ?[-+*x\u00d7\u00f7/]\ ?
      | \b(?: negative | minus | root\ of | half\ of | twice | than | least | most | not | under
            | over | up\ to ) \ ? | (?:^|\n)\ ?-\ | [<>\u2264\u2265\u2260]=?\ ) [$€£]? \Z""",
    re.VERBOSE | re.IGNORECASE,
)
_CHANGED_AFTER = re.compile(
    r"""[-+](?![\w]) | [KMB]\b | \ ?(?i: k | bn | mn | pi | (?: hundred | thousand | [mb]illion
      | trillion | dozen | lakh | crore | half | halve | third | quarter | fourth | fifth | tenth
      | hundredth ) s? | squared | cubed | factorial | and\ a\ half | or\ (?: more | less | fewer )
      ) \b | \ ?[\u4e07\u5343\u767e\u4ebf\u5104\u842c\u2030]""",
    re.VERBOSE,
)
_RESULT_FOLLOWS = re.compile(r"(?i)(?:=|:|\b(?:is|are|be|was|equals|gives|makes|get))[\s$€£*]*\Z")


def answer_fault(answer: str) -> str | None:
    """Why `final_number` cannot be trusted with this expected answer, or None if it can."""
    if _SIMPLE.fullmatch(answer.rpartition("\n#### ")[2]) and "\\boxed" not in answer:
        return None
    answer = re.sub("<<[^<>]*>>", "", answer)  # These are GSM8K's calculator notes.
    if not re.search(r"\d", answer):
        return "has no number"
    if (found := locate_result(answer)) is None:
        return "is a formula"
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
    if _CHANGED_BEFORE.search(sentence) or _CHANGED_AFTER.match(text, end):
        return "has a sign or a word that changes its number"
    if ALGEBRA.match(text, end - 1) and (text[end] != "!" or not sentence.strip()):
        return "is a formula"
    if boxed or MARKER.search(text) or not NUMBER.search(sentence):
        return None
    listed = re.search(r"=\s*-?[\d.]+(?:,|;| or| and) +[a-z]\s*=\s*\Z", sentence)
    if listed or not _RESULT_FOLLOWS.search(sentence):
        return "ends with several numbers, of which the last may not be the result"
    return None
