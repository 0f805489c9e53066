from hypothesis import given
from hypothesis import strategies as st

from tandem.workers.frontend.detokenizer import Detokenizer

texts = st.text("ab é🦊", max_size=30)
stops = st.lists(st.text("ab é🦊", min_size=1, max_size=4), max_size=3)


def stream(detokenizer, tokens):
    sent = ""
    for token in tokens:
        if matched := detokenizer.push(token):
            return sent + detokenizer.take(final=True), matched
        sent += detokenizer.take()
    return sent + detokenizer.take(final=True), None


@given(texts, stops, st.integers(1, 7), st.integers(0, 30))
def test_the_text_ends_before_the_stop_that_ends_first_however_tokens_divide_it(text, stops, size, already_sent):
    found = sorted((text.index(stop) + len(stop), text.index(stop), stop) for stop in stops if stop in text)
    whole, matched = (text[: found[0][1]], found[0][2]) if found else (text, None)
    encoded = text.encode()
    tokens = [encoded[at : at + size] for at in range(0, len(encoded), size)]
    assert stream(Detokenizer(stops, already_sent=already_sent), tokens) == (whole[already_sent:], matched)


def test_only_the_tail_that_could_become_a_stop_is_held_back():
    detokenizer = Detokenizer(["aab"])
    detokenizer.push(b"abaaa")
    assert detokenizer.take() == "aba"
