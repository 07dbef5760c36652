"""From text to token ids: tokenizers, chat templates, and the work that is shared out to tokenize a corpus."""
