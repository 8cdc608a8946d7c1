import pytest

from regraft.core.masking import (
    is_surely_a_secret_option,
    masked,
    masked_words,
    may_hold_credentials,
    may_name_a_secret,
    secret_values,
)


@pytest.mark.parametrize(
    "name",
    ["HF_TOKEN", "HF_TOKEN_WRITE", "OPENAI_APIKEY", "DB_PASS", "WANDB_API_KEY", "PGPASSWORD", "API_KEY_2", "MYSQL_PWD"],
)
def test_a_variable_that_is_named_like_a_secret_is_masked(monkeypatch, name):
    monkeypatch.setenv(name, "0123456789")
    assert masked("is 0123456789.") == "is ***."


@pytest.mark.parametrize("name", ["TRAIN_TOKENS", "TOKENIZER_TYPE", "PWD", "HF_TOKEN_PATH", "BYPASS", "KEYBOARD"])
def test_other_variables_are_not(monkeypatch, name):
    monkeypatch.setenv(name, "0123456789")
    assert "0123456789" not in secret_values()


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("--wandb_key X --lr 1", "--wandb_key *** --lr 1"),
        ("--db-pass=X hub.api_key=X backend_token=X", "--db-pass=*** hub.api_key=*** backend_token=***"),
        ("--db postgresql://me:p@ss@host/db", "--db postgresql://me:***@host/db"),
        ("curl https://host/stop?pod=1&api_key=XYZ", "curl https://host/stop?pod=1&api_key=***"),
        ('--tracker {"project":"a","token":"XYZ"}', '--tracker {"project":"a","token":"***"}'),
        ("--text_key content --eos_token </s> --use_auth_token true --max_tokens 99999999", None),
        ("--second_pass --lr 1 http://host:80/a@b", None),
    ],
)
def test_a_commands_secrets_are_masked_and_its_other_words_are_not(words, shown):
    assert " ".join(masked_words(words.split())) == (shown or words)


def test_a_header_in_a_commands_word_is_masked_there_and_in_its_output():
    words = ["curl", "-H", "Authorization: Bearer hunter22", "-H", "Accept: text/plain"]
    assert masked_words(words) == ["curl", "-H", "Authorization: Bearer ***", "-H", "Accept: text/plain"]
    assert masked("> Bearer hunter22", secret_values(words)) == "> Bearer ***"


@pytest.mark.parametrize("option", ["--token", "--hub_token", "--db-password", "--client_secret", "--apikey"])
def test_an_option_that_is_refused_is_also_masked_and_left_out_of_records(option):
    assert is_surely_a_secret_option(option)
    assert masked_words([option, "hunter22"]) == [option, "***"]
    assert may_name_a_secret(option)


@pytest.mark.parametrize("option", ["--eos_token", "--wandb_key", "--max_tokens", "--token_file"])
def test_other_options_are_not_refused(option):
    assert not is_surely_a_secret_option(option)


def test_any_hint_in_a_variables_name_counts_where_leaving_it_out_costs_nothing():
    hinting = ["NCCL_IB_PKEY", "TORCH_AUTH", "CUDA_PASSFILE", "NCCL_TOKENS", "UCX_CREDENTIALS_DIR"]
    assert [name for name in [*hinting, "NCCL_DEBUG", "PATH"] if may_name_a_secret(name)] == hinting


def test_an_address_with_a_password_or_a_query_may_hold_credentials():
    holding = ["s3://me:pw@bucket", "s3://me:p/w@bucket", "az://box/run?sig=1"]
    assert list(filter(may_hold_credentials, [*holding, "s3://bucket/run", "sftp://me@host:22/run"])) == holding
