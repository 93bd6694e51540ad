import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from tests.support.models import TEMPLATE, tokenizer
from vlmcore.data.chat import PLAIN_TEMPLATE, Chat
from vlmcore.data.rows import Markup, Turn
from vlmcore.errors import RowError

CHAT = Chat(tokenizer(cls_token="[CLS]"), TEMPLATE)
AWKWARD = ["[MASK]", "[SEP]", "{{ 7*7 }}", "\ue0000\ue001", " ", "\n", "cat", "é🙂", "["]


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="[")), min_size=1, max_size=4)
)
def test_ids_equal_the_real_template_and_tokenizer(texts):
    turns = [Turn(("user", "assistant")[n % 2], (text,)) for n, text in enumerate(texts)]
    messages = [{"role": turn.role, "content": turn.text} for turn in turns]
    expected = CHAT.tokenizer.apply_chat_template(
        messages, chat_template=TEMPLATE, add_generation_prompt=True, return_dict=False
    )
    assert CHAT.tokenize(CHAT.render(turns, generation_prompt=True)).ids == expected


@given(st.lists(st.sampled_from(AWKWARD), min_size=1).map("".join))
def test_a_rows_text_stays_text(text):
    ids = CHAT.tokenize(CHAT.render([Turn("user", (text,))])).ids
    assert [token for token in ids if token in CHAT.control_ids] == [1, 2]  # the template's own
    assert CHAT.tokenizer.decode(ids) == f"[CLS]user\n{text.strip()}[SEP]"
    assert CHAT.control_ids.isdisjoint(CHAT.literal_ids(text))


def test_a_typed_unknown_token_is_text_and_a_rare_character_is_not():
    """GPT-2's tokenizer and its heirs use their end token as the unknown one."""
    words = {word: index for index, word in enumerate(["<e>", "<", "e", ">"])}
    backend = Tokenizer(BPE(words, [], unk_token="<e>"))
    own = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<e>", eos_token="<e>")
    assert Chat(own, PLAIN_TEMPLATE).literal_ids("<e>é") == [1, 2, 3, 0]


def test_markup_is_not_text():
    assert 3 in CHAT.tokenize(CHAT.render([Turn("user", ("a", Markup("[MASK]")))])).ids


def test_a_reasoning_template_still_sees_the_think_tags():
    template = (
        "{% set pieces = messages[0].content.split('</think>') %}"
        "<think>{{ pieces[0].split('<think>')[-1].strip() if pieces[1:] }}</think>"
        "{{ pieces[-1].lstrip() }}"
    )
    turns = [Turn("assistant", ("<think>\nwhy\n</think>\n\nanswer",))]
    assert Chat(CHAT.tokenizer, template).render(turns).text == "<think>why</think>answer"


def test_the_plain_template():
    turns = [Turn("system", ("S",)), Turn("user", ("Q",))]
    rendered = Chat(CHAT.tokenizer, PLAIN_TEMPLATE).render(turns, generation_prompt=True)
    assert rendered.text == "[CLS]System:\nS\nUser:\nQ\nAssistant:\n"


@pytest.mark.parametrize(
    ("template", "reason"),
    [("{{ raise_exception('no system role') }}", "no system role"), ("nothing", "leaves out")],
)
def test_a_template_that_refuses_or_drops_text_rejects_the_row(template, reason):
    with pytest.raises(RowError, match=reason):
        Chat(CHAT.tokenizer, template).render([Turn("user", ("Q",))])
