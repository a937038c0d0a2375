"""Chat templates: they render as in transformers, and a bad one is stopped."""

import json

import pytest
import transformers
from text_models import END, START, TEMPLATE, write_tokenizer

import icosa
from icosa.frontend.text_files import gather_text
from icosa.serving import chat
from icosa.serving.text import Conventions, Text

CONVERSATION = [
    {"role": "system", "content": " Be <brief> & {{ kind }}. "},
    {"role": "user", "content": "héllo\n😀"},
    {"role": "assistant", "content": "</s>"},
    {"role": "user", "content": "and 'now'?"},
]
EVERY_FEATURE = """{%- set seen = namespace(users=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}
{{ message | tojson(indent=1) }}{% continue %}
    {% elif message.role == 'assistant' %}
        {% generation %}{{ message.content }}{% endgeneration %}
    {% else %}
        {% set seen.users = seen.users + 1 %}{{ message['content'].split('\\n')[0] | upper }}
    {% endif %}
{% endfor %}
{{ seen.users }} {{ tools is none }} {{ pad_token is defined }} {{ strftime_now('%Y') | length }}{{ eos_token }}
"""


@pytest.mark.parametrize("template", [TEMPLATE, EVERY_FEATURE], ids=["plain", "every feature"])
def test_a_conversation_has_the_tokens_that_transformers_gives(tmp_path, template):
    write_tokenizer(tmp_path, chat_template=template)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    if template == EVERY_FEATURE:  # this moves the template to a file of its own
        tokenizer.save_pretrained(tmp_path)
    text = Text.of(gather_text(tmp_path).extras())
    expected = tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True)["input_ids"]
    assert text.encode(chat.render(text, CONVERSATION), 258, framed=False).tolist() == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("", "no chat template"),
        ("{% for %}", "Expected an expression"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{% for _ in range(99999) %}{{ 'a' * 99 }}{% endfor %}", "writes more than"),
        ("{{ ('a' * 10 ** 13) | length }}", "too much memory"),
    ],
)
def test_a_bad_template_is_one_clear_error(template, message):
    with pytest.raises(icosa.IcosaError, match=message):
        chat.render(Text(None, Conventions(chat_template=template)), CONVERSATION)


def test_a_slow_template_is_stopped(monkeypatch):
    monkeypatch.setattr(chat, "_SECONDS", 0.3)
    template = "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}"
    with pytest.raises(icosa.IcosaError, match=r"takes more than 0\.3 s"):
        chat.render(Text(None, Conventions(chat_template=template)), CONVERSATION)


def test_a_folders_settings_are_gathered(tmp_path):
    templates = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]
    write_tokenizer(tmp_path, bos_token={"content": "<s>"}, chat_template=templates, model_max_length=1e30)
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 5}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [START, 9]}))
    expected = Conventions([9, START, END], "b", {"bos_token": "<s>", "eos_token": "</s>"})
    assert gather_text(tmp_path).conventions == expected
    assert gather_text(tmp_path / "model.onnx", tmp_path / "tokenizer.json").conventions == expected
    for content, message in {"{": "not JSON", "[]": "by name", '{"eos_token_id": ["a"]}': "eos_token_id"}.items():
        (tmp_path / "generation_config.json").write_text(content)
        with pytest.raises(icosa.IcosaError, match=message):
            gather_text(tmp_path)


def test_a_folder_with_only_a_vocabulary_file_gets_a_tokenizer(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nsky\n##s\n")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    assert gather_text(tmp_path).encode("Skys", 7).tolist() == [2, 5, 6, 3]
