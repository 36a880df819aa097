"""Finds a response's final answer: a number or a formula, an option's letter, or words."""

import re
from collections.abc import Collection, Iterator
from fractions import Fraction

from stepdiv.core.answers.modifiers import is_denied, modified_at
from stepdiv.core.answers.numerals import CURRENCIES, IN_WORDS, QUANTITY, as_number, plain
from stepdiv.core.answers.statements import Statement, all_statements, read_response

# The full stop of an initial, as in "J. K. Rowling" or "St. Louis", ends nothing.
_SENTENCE_END = (
    r"(?<!\b[SM]t)(?<!\b[DM]r)(?<!\bMrs)(?<!\b[A-Z]\. [A-Z])(?<!\b[ap]\.m)\.(?! [A-Z]\. )"
    r"\**(?:\s|$)|[。\n]|(?<=[a-z])[!?](?:\s|$)"
)
_CLAUSE_END = re.compile(
    rf"{_SENTENCE_END}|;(?! ?-?\d)|, (?!or\b|and\b|pi\b|sqrt)(?=[a-z]{{2}})"
    r"| \(?(?:because|since|which)\b"
)
_FORMULA = re.compile(
    r"\$\$(.+?)\$\$|\$([^$\s](?:[^$]*[^$\s])?|\s[^$]*[\\^=][^$]*)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]",
    re.DOTALL,
)
_FUNCTIONS = r"sqrt|pi|sin|cos|tan|log|ln|exp|infty|inf|or|and"
_PROSE = re.compile(
    rf"(?<![\\a-zA-Z])(?!(?:{_FUNCTIONS})(?![a-z]))[a-zA-Z]{{3}}|[\u0400-\u1fff\u3040-\ud7ff]"
    rf"|\d (?!(?:{_FUNCTIONS}|x)\b)[a-zA-Z]"
)
_OR = r",? \(?(?:or|and/or|to|oder|ou|o)(?: (?:maybe|perhaps|possibly))? | ?(?:或者?|–|-(?=\d)) ?"
_ASIDE = re.compile(
    r"\b(?:after|in|for|over|within|per|on|during|from|with|all|the|each|every|these|those|her|his"
    r"|their|out of|than|by|at)(?: the| a)? \$?\Z",
    re.IGNORECASE,
)
_COPULA = re.compile(r" (?:is|are|was|were|(?:would|will|must) be)(?: called| named)?:? |: |是")
_PRONOUN = r"(?:He|She|It|They|His|Her|Its|Their|This|These)\b"
_AFTER_THE_ANSWER = re.compile(
    rf"{_PRONOUN}\S*(?: \S+){{5}}"  # a shorter sentence may name it, as "It is Rome" does
    r"|(?i:(?:I )?hope|let me know|thanks|thank you|feel free|is there anything"
    r"|(?:would|do|if) you) "
)
_WORKING = re.compile(
    r"\s*\n[ *]*\d+[.)]|[\s*]*(?:Step \d|(?:[A-Za-z',]{2,} ){2,}\$?\d|(?:[A-Za-z',]{2,} ){5})"
)
_LIST_NUMBER = re.compile(r"^[ *#]{0,9}(\d\d?)[.)](?: |\s*\Z)", re.MULTILINE)
_TAIL = 300  # characters
_MARKUP = " \t\r\n*_`"


def _clause(statement: Statement) -> str:
    """The words that an announcement introduces."""
    if statement.marked:
        return statement.text
    text = statement.text.lstrip(_MARKUP)
    if display := re.match(r"\$\$.+?\$\$|\\\[.+?\\\]", text, re.DOTALL):
        return display[0]
    return _CLAUSE_END.split(text, maxsplit=1)[0].strip(_MARKUP)


def last_sentences(text: str) -> Iterator[str]:
    """The last first. Those of a text that loops are cut short, which bounds the time."""
    sentences = re.split(_SENTENCE_END, text[-20_000:])
    return (sentence[-2000:] for sentence in reversed(sentences) if sentence.strip())


def _tidy(quantity: str) -> str:
    return re.sub(f"[{CURRENCIES}]", "", quantity)


def _with_alternatives(text: str, found: list[re.Match[str]], at: int) -> str:
    """ "8 or 9" commits to neither. "2 hours or 120 minutes" and "1/2 or 0.5" say one thing."""

    def alternatives(a: re.Match[str], b: re.Match[str]) -> bool:
        link = re.fullmatch(rf"\$?( [a-z]+)?(?:{_OR})\$?", text[a.end() : b.start()])
        if not link or (link[1] and not text.startswith(link[1], b.end())):
            return False
        x, y = as_number(a[0]), as_number(b[0])
        changes = re.search(r"\bfrom \$?\Z", text[: a.start()])
        if x is None or y is None or changes:
            return not changes
        rounded = "/" in a[0] + b[0] and abs(x - y) < 0.01
        return not (x == y or rounded or ("%" in a[0]) != ("%" in b[0]))

    if at and alternatives(found[at - 1], found[at]):
        at -= 1
    elif not (found[at + 1 :] and alternatives(found[at], found[at + 1])):
        return _tidy(found[at][0])
    return f"{_tidy(found[at][0])} or {_tidy(found[at + 1][0])}"


def _number_in(sentence: str, announced: bool) -> str | None:
    """
    The one in bold, or after the last equals sign, or that opens an announcement. Else the last
    that is no aside, as 3 is in "She earns $18 in 3 days".
    """
    text = plain(re.sub(r"<<[^<>]*>>|^(?:\s*\d+[.)]|\W*Step \d+\W*) (?=\D)", "", sentence))
    found = list(QUANTITY.finditer(text))
    if not found:
        return None
    found = [number for number in found if not is_denied(text, number.start())] or found
    bold = [m.span() for m in re.finditer(r"\*\*[^*]+(?:\*\*|$)", text)]
    equals = max(text.rfind("="), text.rfind("≈"))
    places = range(len(found))
    ranked = (
        [i for i in places if any(a < found[i].start() < b for a, b in bold)][-1:]
        if equals < max(bold, default=(0, 0))[0]
        else [],
        [i for i in places if found[i].start() > equals >= 0][:1],
        [0] if announced and not re.search(r"\w{2}", text[: found[0].start()]) else [],
        [i for i in places if not _is_aside(text, found[i])][-1:],
        [len(found) - 1],
    )
    at = next(some[0] for some in ranked if some)
    if modified := modified_at(text, found[at].start()):
        return modified
    if announced and found[1:] and not (ranked[0] or ranked[1]):
        link = text[found[0].end() : found[1].start()]
        if re.fullmatch(r"(?: [a-z]+){0,3},? and \$?", link):  # as in "4 blue and 6 red"
            return f"{_tidy(found[0][0])}, {_tidy(found[1][0])}"
    return _with_alternatives(text, found, at)


def _is_aside(text: str, number: re.Match[str]) -> bool:
    before = text[max(0, number.start() - 100) : number.start()]
    in_brackets = re.search(r"[a-z] \([^()]*\Z", before)
    return bool(in_brackets or _ASIDE.search(before) or re.match(r"-[a-z]", text[number.end() :]))


def _mathematics(formula: str) -> str | None:
    """A number without its unit, or the formula. Of "x = 2 + 2 = 4", the 4."""
    formula = formula.strip(_MARKUP).removesuffix(".")
    if not re.search(r"\w|[√π∞∅]", formula):
        return None
    left, _, right = re.sub(r"\\approx|≈", "=", formula).rpartition("=")
    subject = re.sub(r"\\text\{[^{}]*\}|\\[a-z]+|[A-Za-z]{3,}", "", left.partition("=")[0]).strip()
    solved = re.fullmatch(r"[^a-zA-Z]*|[a-zA-Z]{1,2}(?:_\{?\w+\}?)?(?:\(\d+\))?", subject)
    if left and (not solved or re.search(r",|\bor\b|\band\b|[<>]", left)):
        return formula
    number = re.fullmatch(
        rf"\s*[{CURRENCIES}]?({QUANTITY.pattern})(?:°\w?|\^\{{?\\circ\}}?)?(?:\s+[^\W\d]+\.?)*\s*",
        plain(right),
    )
    unit = right[-1:] == "}" or not number or _PROSE.search(right) or as_number(right) is not None
    if number and unit and not re.search(rf"\b(?:{_FUNCTIONS})\b", right):
        return modified_at(number.string, number.start(1)) or _tidy(number[1])
    return formula if re.search(r"(?<![\\a-z])[a-z](?![a-z])", right) and left else right.strip()


def _value_in(sentence: str, announced: bool) -> str | None:
    formulas = list(_FORMULA.finditer(sentence))
    outside = _FORMULA.sub("\0", sentence)
    before = outside[: outside.find("\0")] if announced and "\0 =" not in outside else outside
    if formulas and not re.search(r"\d", before):
        parts = [next(filter(None, formula.groups())) for formula in formulas]
        if re.search(r"\0(?:,|,? (?:and|or)) \0", outside):
            return ", ".join(dict.fromkeys(filter(None, map(_mathematics, parts)))) or None
        return _mathematics(parts[0 if announced else -1])
    bare = sentence.strip(_MARKUP)
    if not announced:  # what follows "is" or "=" may be a formula too
        bare = _COPULA.split(bare)[-1] if re.search(r"sqrt|[√π^\\]|\bpi\b", bare) else ""
    if bare and not _PROSE.search(bare) and not re.search(r" or |\d\s*\(.*[\d%]\)$", bare):
        return _mathematics(bare)
    if root := re.search(r"[-\d./(]* ?(?:√|sqrt|π|\bpi\b)[\d\s./()]*", bare):
        return root[0].strip(" .")
    return _number_in(sentence, announced)


def _spelled_out(words: re.Match[str]) -> str:
    return modified_at(words.string, words.start()) or str(as_number(words[0]))


def _stated_value(statement: Statement) -> str | None:
    if statement.marked:
        prose = _PROSE.search(
            re.sub(r"\\(?:text\w*|math\w*|begin|end)\{[^{}]*\}", "", statement.text)
        )
        found = _value_in(statement.text, True) if prose or "$" in statement.text else None
        return found or _mathematics(statement.text)
    lines = statement.text.strip().splitlines()
    if lines[0].removesuffix(".").isdecimal() and lines[0].isascii():  # as most are
        return lines[0].removesuffix(".")
    if lines[1:] and re.match(r"[\s*#]*(?:\d+[.)] +\D|Step \d)", lines[0]):
        return None  # a heading, with the working under it
    clause = _clause(statement)
    if words := IN_WORDS.match(clause[:300]):
        return None if re.match(r"(?i)one (?:of|that)\b", clause) else _spelled_out(words)
    rest = statement.text.lstrip(_MARKUP)[len(clause) :]
    if _PROSE.match(clause) and rest.startswith(", ") and not re.search(r"[=$]", clause):
        clause += re.split(_SENTENCE_END, rest, maxsplit=1)[0]  # "After 3 days, she has 19"
    return _value_in(clause, True)


def final_expression(text: str) -> str | None:
    """The number or formula that is stated last; else that of the last sentence with one."""
    text, statements = read_response(text)
    if stated := next(filter(None, map(_stated_value, statements)), None):
        return stated
    items = list(_LIST_NUMBER.finditer(text))
    if items[1:] and int(items[-1][1]) == int(items[-2][1]) + 1:
        if items[-1].end() == len(text):  # the list breaks off at an item's number
            return None
        text = _LIST_NUMBER.sub("", text)
    if value := next(filter(None, (_value_in(x, False) for x in last_sentences(text))), None):
        return value
    words = [*IN_WORDS.finditer(next(last_sentences(text), "")[-300:])]
    affirmed = [number for number in words if not is_denied(number.string, number.start())]
    return _spelled_out((affirmed or words)[-1]) if words else None


def other_numbers(text: str) -> list[Fraction | None]:
    """Those that may be the answer too, where it had to be picked out of prose."""
    text, statements = read_response(text)
    if statements:
        prose = _clause(statements[0])
        if statements[0].marked or not prose[:2].isalpha() or "=" in prose:
            return []
    elif "=" in text:  # working ends in its answer, unless every number there sets the scene
        prose = plain(next(last_sentences(text), ""))
        if not all(_is_aside(prose, number) for number in QUANTITY.finditer(prose)):
            return []
    else:
        prose = text[-20_000:]
    numbers = [*QUANTITY.finditer(plain(prose)), *IN_WORDS.finditer(prose)]
    return [as_number(x[0]) for x in numbers if not is_denied(x.string, x.start())]


def _unwrapped(text: str) -> str:
    text = re.sub(r"\\(?:text\w*|math\w*|boxed)\{([^{}]*)\}", r"\1", text)
    return text.replace("**", "").strip(_MARKUP + '"“”$').removesuffix(".").strip(_MARKUP + '"“”$')


def _letter(letters: str) -> str:
    """ "A" and "I" are also words, which the next word gives away."""
    word = r"(?<=[AI]) (?!(?:is|as|and|or|given|based|for|in|with|due|seems|but|because)\b)[a-z]"
    before = r"(?<![A-Za-z0-9\\'-])(?<![Vv]itamin )(?<![Hh]epatitis )"
    return rf"{before}([{letters}])(?![A-Za-z0-9'-])(?!{word})"


def _letters_in(clause: str, letters: str) -> str | None:
    """The letters that a clause names, as "A" or "A, C"."""
    clause = _unwrapped(clause)
    if sorted(clause) == sorted({*clause} & {*letters}):  # as in "BD"
        return ", ".join(sorted(clause)) or None
    lower = rf"^(?:(?i:option|choice) )?\(?([{letters.lower()}])(?:\)|\.? ?$|[.:] )"
    clause = re.sub(rf"{lower}|\(([{letters.lower()}])\)", lambda m: m[0].upper(), clause)
    found = re.search(_letter(letters), clause)
    if not found or re.search(r"\bnot \(?$", clause[: found.start()]):
        return None
    link = r"\)?(?:[.:]? [^,()]{1,30}?)??(?: ?[,/&、和或] ?|,? (?:and|or)(?: maybe| possibly)? )"
    more = re.compile(rf"{link}(?:option )?\(?{_letter(letters)}")
    named, at = [found[0]], found.end()
    while following := more.match(clause, at):
        listed = following[0].endswith(f"({following[1]}") or len(following[0]) < 20
        if not listed or re.match(r"\)? (?:is|are)\b", clause[following.end() :]):
            break
        named, at = [*named, following[1]], following.end()
    return ", ".join(sorted(set(named)))


def letters_left(text: str, letters: Collection[str]) -> set[str]:
    """Those that a response names, and does not reject in the same breath."""
    rejected = r"[^\n,;，。A-Z]{0,40}(?:\b(?:not|wrong|incorrect)\b|不|错)"
    pattern = rf"(?<!not )(?<!not \(){_letter(''.join(letters))}(?!{rejected})"
    return set(re.findall(pattern, text))


def final_option(text: str, letters: Collection[str]) -> str | None:
    """The letter that is chosen; several, as "A, C", if the response names several."""
    (text, statements), known = read_response(text), "".join(letters)
    for statement in statements:
        line = statement.text.strip(_MARKUP).partition("\n")[0]
        opens = re.match(rf"\W*[{known}][.):]", line)
        if found := _letters_in(line if opens and " or " in line else _clause(statement), known):
            return found
    if len(text.strip()) < 12:
        return _letters_in(text, known)
    chooses = r"(?i:(?:go with|choose|pick|select|opt for|it's|it is|must be|选择?) ?(?:option )?)"
    verdict = rf"{_letter(known)}[)*]* (?:is|seems) (?:the )?(?:correct|right|best|most)"
    for sentence in last_sentences(text):
        chosen = re.search(rf"{chooses}\**(?=\(?{_letter(known)})", sentence)
        if chosen and not re.search(r"\bnot\b|n't", sentence[: chosen.end()]):
            return _letters_in(sentence[chosen.end() :], known)
        if len(praised := re.findall(verdict, sentence)) == 1:
            return praised[0]
    # With no such words, only one letter may be left, and it must look like an option's.
    left = letters_left(text, known)
    opening = set(re.findall(rf"(?m)^[^\w\n]{{0,9}}([{known}])(?:[.):]|[^\w\n]{{0,9}}$)", text))
    if len(opening) == 1 and opening <= left:
        return opening.pop()
    marked = rf"(?:(?i:option |choice )|选项|(?<!\w)\(|\bis \**(?=.\**[,.]))[{''.join(left)}]"
    return left.pop() if len(left) == 1 and re.search(marked, text) else None


def stated_words(text: str) -> str | None:
    statements = read_response(text)[1]
    return next(filter(None, (_unwrapped(_clause(each)) for each in statements)), None)


def answer_span(text: str) -> tuple[int, int] | None:
    """Where the answer is stated, near the end of a text. A few words alone are all answer."""
    start = max(0, len(text) - _TAIL)
    for statement in reversed(all_statements(text[start:])):
        if (clause := _clause(statement)) and (
            at := text.find(clause, start + statement.start)
        ) >= 0:
            return at, at + len(clause)
    few_words = not start and 0 < len(text.split()) <= 8 and not any(map(str.isdecimal, text))
    return (0, len(text)) if few_words else None


def final_words(text: str) -> str | None:
    """
    The stated words; else, of a last sentence "X is Y", the side that looks like the answer.

    More words about the answer, and a courteous close, are passed over. Different answers may
    share those, and would then vote as one.
    """
    if stated := stated_words(text):
        return stated
    sentences = [*map(_unwrapped, last_sentences(read_response(text)[0]))] or [""]
    sentence = next((x for x in sentences if not _AFTER_THE_ANSWER.match(x)), sentences[0])
    clause = re.split(r", (?:which|who|whose|where)\b| \(?because\b", sentence, maxsplit=1)[0]
    sides = _COPULA.split(re.sub(r"^(?:So|Thus|Therefore|Hence)\b,? ", "", clause))
    is_described = re.match(r"(?:the|an?) [a-z]", sides[-1])
    is_named_first = is_described and not re.match(rf"Th|{_PRONOUN}", sides[0])
    return _unwrapped(sides[0 if is_named_first else -1]) or None


def repeats(text: str, reference: str) -> bool:
    """Whether the response, or its last statement, is the reference to the letter."""
    text, statements = read_response(text)
    for said in (text, *(statement.text for statement in statements[:1])):
        for opening in (said.strip(), said.strip(_MARKUP)):
            rest = opening.removeprefix(reference)
            if rest != opening and re.match(r"\**\.?\**\s*\Z", rest):
                return True
    return False


def complete_statement(text: str) -> str:
    """Of a response that was cut off: the last statement of an answer that ends before the cut."""
    text, statements = read_response(text)
    for statement in statements:
        clause = _clause(statement)
        start = text.find(statement.text, statement.start)
        if statement.marked:
            if start < 0 or text[start + len(clause) :].strip(" "):
                return f"<answer>{clause}</answer>"
            continue
        end = text.find(clause, start) + len(clause)
        cue = text[statement.start : start]
        # "Answer:" may also head the working, and the numbers in that are no answer.
        working = not re.search(r"\bis\b|\bbe\b|是", cue) and _WORKING.match(statement.text)
        if clause and not working and _CLAUSE_END.match(text[end:].lstrip("*_`")):
            return text[statement.start : end]
    return ""


def final_answer(text: str, *, cut_off: bool = False) -> str | None:
    """
    For a response whose kind of answer is not known: a letter, a value, or stated words.

    One that was `cut_off` has an answer only if it states one completely.
    """
    if cut_off:
        text = complete_statement(text)
    stated = stated_words(text) or ""
    if option := re.match(r"(?i:option )?\(?([A-J])(?:\)|[.:] |$)", stated):
        return final_option(text, "ABCDEFGHIJ") or option[1]
    in_words = _PROSE.search(stated) and not re.search(r"[\d\\√π]|\bpi\b", stated)
    if in_words and len(stated.split()) <= 4 and not IN_WORDS.match(stated):
        return stated
    return final_expression(text) or stated or None
