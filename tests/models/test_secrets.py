import pytest

from models.secrets import without_secrets


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://host/w.pth?token=SECRET&b=2", "https://host/w.pth"),
        ("https://host/w.pth?token=SECRET.", "https://host/w.pth"),
        ("https://host/w.pth?token=SECRET#model_ema", "https://host/w.pth#model_ema"),
        ("https://host/w.pth?name=UTF-8''w.pth&key=SECRET", "https://host/w.pth"),
        ("https://host:80?mail=me@SECRET", "https://host:80"),
        ("https://me:SECRET@host:8080/w.pth", "https://host:8080/w.pth"),
        ("HTTPS://SECRET@host/w.pth", "HTTPS://host/w.pth"),
        ("sftp://me:SEC@RET@host/run", "sftp://me@host/run"),
        ("ftp://me@mail.org:SECRET@host/run", "ftp://me@mail.org@host/run"),
        ("s3://KEY:SEC/RET@bucket/run", "s3://KEY@bucket/run"),
        ("zip://w.pth::https://me:SECRET@host/a.zip?SECRET", "zip://w.pth::https://host/a.zip"),
        (
            "cannot read http://a/b?SECRET: 403, url='http://c/d?SECRET'",
            "cannot read http://a/b: 403, url='http://c/d'",
        ),
        ('{"a":"http://a/b?SECRET","c":1}', '{"a":"http://a/b","c":1}'),
        ("Max retries exceeded with url: /w.pth?SECRET (refused)", "Max retries exceeded with url: /w.pth (refused)"),
    ],
)
def test_passwords_and_queries_are_removed(text, shown):
    assert without_secrets(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "photos/a.jpg?w=200",
        "owner/model@main",
        "http://host:8080/model@2/w.pth",
        "http://[::1]:8080/model@2/w.pth",
        "abfs://container@account/run",
        'Did you mean "s3://bucket/run"?',
    ],
)
def test_other_text_stays(text):
    assert without_secrets(text) == text
