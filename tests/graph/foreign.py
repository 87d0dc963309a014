"""Folders that another user made, or changed."""

import json
import sys
from contextlib import contextmanager

import pytest

KEY = "sk-of-this-user"


@contextmanager
def as_another_user(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path / "their state"))
        patch.setenv("OPENAI_API_KEY", "sk-of-another")
        yield patch


@contextmanager
def editing(path):
    data = json.loads(path.read_text())
    yield data
    path.write_text(json.dumps(data))


def store(path, **settings):
    with editing(path) as data:
        data["settings"] |= settings


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def marking_python(tmp_path):
    """An interpreter, and the file that it makes when it is run."""
    python, mark = tmp_path / "their-python", tmp_path / "it-ran"
    python.write_text(f'#!/bin/sh\n: > "{mark}"\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    return python, mark


def assert_stops(toy, command, *words):
    """With exit code 2, and with nothing judged or changed."""
    before = contents(toy.out)
    toy.work.clear()
    ended = command()
    assert (ended.status, toy.work) == (2, []), ended.stderr
    assert contents(toy.out) == before
    for word in words:
        assert str(word) in ended.json["error"]
    return ended.json["error"]
