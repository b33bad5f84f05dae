"""Quoting of suggested shell commands."""

import shlex
import sys

import pytest

from sightword.runtime.errors import format_shell_command


def test_format_shell_command_on_posix_round_trips(monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    arguments = ["sightword", "my photos", "it's", "$HOME", "a;b", ""]
    assert shlex.split(format_shell_command(*arguments)) == arguments


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        (r"C:\photos\é.jpg", r"C:\photos\é.jpg"),
        ("my photos\\", r'"my photos\\"'),
        ("R&D", '"R&D"'),
        ("it's", '"it\'s"'),
        ("1,2,3,4", '"1,2,3,4"'),
        ('a"b', '"a""b"'),
        ("", '""'),
    ],
)
def test_format_shell_command_on_windows_uses_double_quotes(monkeypatch, argument, expected):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        line = format_shell_command("sightword", argument)
    assert line == f"sightword {expected}"
