"""The tokenizer that goes with a model."""

import json

import pytest
import transformers
from tokenizers import Tokenizer

from tests.helpers.huggingface import save_tokenizer
from tracemark.huggingface.companions import companions
from tracemark.huggingface.repository import Repository

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", "Hello", "world"]


@pytest.fixture
def files(tmp_path):
    (config := transformers.BertConfig()).save_pretrained(tmp_path)
    return lambda: companions(Repository.find(str(tmp_path)), config)


def assert_as_transformers(path, folder):
    expected = transformers.AutoTokenizer.from_pretrained(folder)("Hello world").input_ids
    assert Tokenizer.from_file(str(path)).encode("Hello world").ids == expected


def test_one_is_made_from_an_older_vocabulary(files, tmp_path):
    assert list(files()) == ["config"]
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS))
    found = files()
    assert list(found) == ["config", "wordpiece", "tokenizer"]
    assert_as_transformers(found["tokenizer"], tmp_path)


def test_the_stored_one_is_replaced_only_if_transformers_overrides_it(files, tmp_path):
    transformers.BertTokenizer({word: number for number, word in enumerate(WORDS)}).save_pretrained(tmp_path)
    assert files()["tokenizer"] == tmp_path / "tokenizer.json"
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"do_lower_case": False}))
    effective = files()["tokenizer"]
    assert effective != tmp_path / "tokenizer.json"
    assert_as_transformers(effective, tmp_path)


def test_one_of_another_kind_than_the_models_usual_one_is_kept(files, tmp_path):
    save_tokenizer(tmp_path)
    assert files()["tokenizer"] == tmp_path / "tokenizer.json"
