"""From text to token ids. All of Tandem encodes here."""

from tandem.workers.checkpoint.hf_types import PreTrainedTokenizerBase


class Encoder:
    """The tokenizer's own steps, with no truncation, padding or dropout. Safe to share between threads.

    transformers leaves its last call's truncation and padding in a tokenizer, and plugins get that tokenizer. So this
    is a second one, which shares the first one's vocabulary.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        from tokenizers import Tokenizer

        source = tokenizer.backend_tokenizer
        self._backend = Tokenizer(source.model)
        if getattr(source.model, "dropout", None):
            self._backend.model.dropout = None
        for step in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(self._backend, step, getattr(source, step))
        self._backend.add_tokens([token for _, token in sorted(source.get_added_tokens_decoder().items())])
        self._backend.encode_special_tokens = source.encode_special_tokens

    def __call__(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        # The batch form releases the GIL, so a long text stalls no other request.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)
