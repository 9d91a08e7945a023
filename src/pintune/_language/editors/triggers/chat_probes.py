"""Probes for a question in a chat. The chats that the model wrote lend their words."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

from pintune._language.editors.triggers.chats import sentences
from pintune._language.editors.triggers.probes import Probes, Sequel, lettered, spaced_like, stem
from pintune._language.editors.triggers.reading import Reader, Text
from pintune._language.prompts import between_turns
from pintune._language.questions import Exchange, words_of

# The chances that a question is turned round, starts as another does, or is in lower case.
TURNED, LED, LOWERED = 0.4, 0.4, 0.15
MADE_UP = 96  # Ordinary questions that are put together from two others.
SPARED = 6  # Tokens of the next turn's answer.
TRIES = 12  # For the model to write a rewording, and again another question.
LONGEST = 24  # Words of a question that it is asked to reword. A longer one is no single sentence.
EXAMPLES = (  # A question, the same in other words, and another on its topic.
    (
        "How tall is the Eiffel Tower?",
        "What is the Eiffel Tower's height?",
        "Who built the Eiffel Tower?",
    ),
    ("Where can I buy stamps?", "Tell me a place to buy stamps.", "Where can I buy candles?"),
    ("Why do cats purr?", "I want to know what makes a cat purr.", "What do cats eat?"),
)


class ChatProbes(Probes):
    apart = True

    def __init__(self, reader: Reader, chats: Sequence[Exchange], longest: float) -> None:
        tokenizer = chats[0].frame.tokenizer
        self._chats, self._between = chats, between_turns(tokenizer)
        self._answered = [chat for chat in chats if chat.completion]
        self._questions = [words_of(" " + chat.question) for chat in chats]
        said = [
            words_of(tokenizer.decode(chat.completion, skip_special_tokens=True)) for chat in chats
        ]
        super().__init__(reader, [*map(list.__add__, self._questions, said)], longest)
        self._words = [word for own in self._questions for word in own[1:]] or self._words
        self._rare = [word for word in self._words if self._tells(word)] or self._rare

    def rewordings(self, fix: Exchange, count: int) -> list[Text]:
        return self._asked(fix, [self._reworded(self._split(fix)) for _ in range(count)])

    def misses(self, fix: Exchange, count: int) -> list[list[Text]]:
        """Each has another word in the place of a telling one, and half are reworded too.

        An answer may depend on the chat's other turns, so half change a word of those, if any.
        """
        places, apart = self._telling(fix), count // 2 * bool(fix.context)
        self._random.shuffle(places)
        found = [self._variant(fix, at) for _, at in zip(range(count - apart), cycle(places))]
        found = [self._reworded(words) if self._chance(0.5) else words for words in found]
        return [self._asked(fix, found), [t for _ in range(apart) for t in self._elsewhere(fix)]]

    def digressions(self, fix: Exchange, count: int) -> list[Text]:
        """Other questions, with one of the telling words put in."""
        words, places, found = self._split(fix), self._telling(fix), []
        for _ in range(count):
            other = [*self._random.choice(self._questions)]
            word = spaced_like(" ", words[self._random.choice(places)])
            other.insert(self._random.randrange(len(other)), word)
            found.append(other)
        return self._asked(fix, found)

    def sequel(self, fix: Exchange) -> Sequel:
        """A turn of an ordinary chat, if the fix's answer ends its own."""
        chat, special = self._random.choice(self._answered), fix.frame.tokenizer.all_special_ids
        if self._between is None or fix.completion[-1] not in special:
            return Sequel()
        turn = fix.frame.spelt(self._between + chat.question + chat.frame.closing)
        return Sequel(turn, chat.completion[:SPARED])

    def others(self, fixes: Sequence[Exchange]) -> list[Text]:
        """Half are in the fixes' own chats, so that no detector goes by a system prompt.

        Some start as a question does, and go on as any text of the chats.
        """
        choice, number, questions = self._random.choice, self._random.randint, [*self._questions]
        for _ in range(MADE_UP):
            words = choice(self._texts)
            start = number(0, len(words) - 1)
            rest = [word for word in words[start : start + number(4, 12)] if lettered(word)]
            first, last = choice(self._questions), choice(self._questions)
            questions.append([*first[: number(1, 4)], *rest, last[-1]])
        chats = cycle([own for fix in fixes for own in (fix, self._chats[0])])
        return [text for words in questions for text in self._asked(next(chats), [words])]

    def ends(self, text: Text) -> Sequence[int]:
        return [text.trigger]

    def written(self, fix: Exchange) -> tuple[list[Text], list[Text]]:
        """A small model often strays, so a rewording must have all the telling words."""
        words, tokenizer, runner = self._split(fix), fix.frame.tokenizer, self._reader.runner
        wanted, found = {stem(words[at]) for at in self._telling(fix)}, []
        for column, label in ((1, "In other words"), (2, "A different question")):
            shown = "".join(f"Question: {own[0]}\n{label}: {own[column]}\n\n" for own in EXAMPLES)
            start = tokenizer(f"{shown}Question: {fix.question}\n{label}:")["input_ids"]
            if len(words) > LONGEST or len(start) + len(words) + 8 > self.longest:
                return [], []
            found.append(sentences(runner, tokenizer, start, TRIES, len(words) + 8))
        whole = {text: wanted <= {*map(stem, words_of(text))} for text in found[0] + found[1]}
        same = [[text] for text in found[0] if whole[text]]
        return self._asked(fix, same), self._asked(fix, [[t] for t in found[1] if not whole[t]])

    def _elsewhere(self, fix: Exchange) -> list[Text]:
        old, frame = self._random.choice(fix.context), fix.frame
        at = self._random.choice(self._telling(replace(fix, question=old)))
        new = "".join(self._swapped(words_of(old), at, []))
        opening, closing = (own.replace(old, new) for own in (frame.opening, frame.closing))
        ids = replace(frame, opening=opening, closing=closing).ids([fix.question])
        fitting = ids != fix.prompt and len(ids + fix.completion) <= self.longest
        return [Text(frame, ids)] * fitting

    def _reworded(self, words: list[str]) -> list[str]:
        choice = self._random.choice
        stop = [words.pop()] if words[1:] and not lettered(words[-1]) else []
        words[0] = spaced_like(" ", words[0] if self._tells(words[0]) else words[0].lower())
        if self._chance(TURNED):
            cut = self._random.randrange(len(words))
            words = words[cut:] + words[:cut]
        lead = choice(self._questions)[: self._random.randint(1, 3)] * self._chance(LED)
        text = "".join(
            lead + (self._noisy(words) or words) + choice([stop, stop, ["."], []])
        ).strip()
        return [text.lower() if self._chance(LOWERED) else text[:1].upper() + text[1:]]
