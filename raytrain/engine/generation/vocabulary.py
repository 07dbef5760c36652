"""What a rank needs of the tokenizer to generate: where a completion stops, and its text."""

from collections.abc import Sequence
from dataclasses import dataclass

from raytrain.config.plan import Plan
from raytrain.data.cache import local_folder
from raytrain.data.text.chat import Chat
from raytrain.data.text.tokenizers import FastTokenizer, Tokenizer, read_tokenizer
from raytrain.storage.location import Location


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    stops: frozenset[int]

    @classmethod
    def of(cls, plan: Plan) -> "Vocabulary":
        assert plan.data.tokenizer_entry
        tokenizer = read_tokenizer(Location(str(local_folder(plan.data.tokenizer_entry))))
        assert tokenizer
        stated = plan.description.get("generation_config", {}).get("eos_token_id")
        taught = Chat(tokenizer).stop_tokens() if plan.data.is_chat and isinstance(tokenizer, FastTokenizer) else []
        stops = [tokenizer.end, *taught, *(stated if isinstance(stated, list) else [stated])]
        return cls(tokenizer, frozenset(token for token in stops if token is not None))

    def text(self, tokens: Sequence[int]) -> str:
        """Without special tokens, and without any of the model's that the tokenizer lacks."""
        known = [token for token in tokens if token < self.tokenizer.vocab_size]
        return (
            self.tokenizer.backend.decode(known)
            if isinstance(self.tokenizer, FastTokenizer)
            else self.tokenizer.decode(known)
        )
