"""Text to token numbers and back: by character, by written number, or by byte-pair encoding."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hmmfix.extras import import_extra


@dataclass(frozen=True)
class Characters:
    """Each character of the alphabet is a token."""

    alphabet: str

    def encode(self, text: str) -> list[int]:
        numbers = {character: number for number, character in enumerate(self.alphabet)}
        if unknown := set(text) - numbers.keys():
            position = min(map(text.index, unknown))
            raise ValueError(f"{text[position]!r} at position {position} is not in the model's alphabet")
        return [numbers[character] for character in text]

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.alphabet[token] for token in tokens)


@dataclass(frozen=True)
class Numbers:
    """Tokens are written as their numbers, with spaces between."""

    def encode(self, text: str) -> list[int]:
        words = text.split()
        for position, word in enumerate(words):
            if not word.isdecimal():
                raise ValueError(
                    f"this model reads numbers, like '0 2 1', not {word!r} at position {position}"
                )
        return [int(word) for word in words]

    def decode(self, tokens: Sequence[int]) -> str:
        return " ".join(map(str, tokens))


@dataclass(frozen=True, repr=False)
class BytePairs:
    """A Hugging Face tokenizer, given as the text of its `tokenizer.json`."""

    definition: str

    @cached_property
    def _tokenizer(self) -> Any:
        library = import_extra("tokenizers")
        try:
            # A tokenizer saved after fine-tuning may cut or pad every text to its training length.
            settings = json.loads(self.definition) | {"truncation": None, "padding": None}
            parsed = library.Tokenizer.from_str(json.dumps(settings))
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"the model's tokenizer.json is damaged ({error})") from error
        return parsed.compile() if hasattr(parsed, "compile") else parsed  # A step that version 1.0 added.

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=False)


Tokenizer = Characters | Numbers | BytePairs
TOKENIZERS = {kind.__name__: kind for kind in (Characters, Numbers, BytePairs)}
