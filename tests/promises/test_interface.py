"""Every name, parameter, flag and route that the last release documented is still there."""

import inspect
import json
import re

import pytest

import jaxaudio
from tests.promises.support import ROOT, STORED
from tests.support import run_command

RELEASED = json.loads((STORED / "interface.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name_is_still_exported(name):
    assert name in jaxaudio.__all__ and callable(getattr(jaxaudio, name))


@pytest.mark.parametrize("owner", RELEASED["signatures"])
def test_every_call_that_was_valid_still_is(owner, request):
    found = jaxaudio if owner == "jaxaudio" else request.getfixturevalue(owner)
    for name, released in RELEASED["signatures"][owner].items():
        now = inspect.signature(getattr(found, name))
        positional = [each for each in released if each["kind"] == "POSITIONAL_OR_KEYWORD"]
        assert list(now.parameters)[: len(positional)] == [each["name"] for each in positional], name
        named = [each for each in released if not each["kind"].startswith("VAR_")]
        now.bind(*positional, **{each["name"]: None for each in named if each not in positional})
        now.bind(**{each["name"]: None for each in named if "default" not in each})
        for each in named:
            assert "default" not in each or repr(now.parameters[each["name"]].default) == each["default"], (name, each)


@pytest.mark.parametrize(("command", "flags"), RELEASED["flags"].items(), ids=list(RELEASED["flags"]))
def test_a_command_takes_every_flag_that_it_did(command, flags, capsys):
    """The line is parsed, and then --help ends the command before any value is used."""
    words = [word for flag in flags.split() for word in ([flag[:-1], "1"] if flag.endswith("=") else [flag])]
    assert run_command(*command.split(), "--help", *words) == 0, capsys.readouterr().err
    assert run_command(*command.split(), "--help", "--no-such-flag") == 2


def test_every_route_is_still_answered(server):
    def is_answered(route):
        method, path = re.sub("{.*}", "none", route).split()
        reply = server.request(method, path)
        return reply.status_code != 405 and not (reply.status_code == 404 and "_not_found" not in reply.text)

    assert [route for route in RELEASED["routes"] if not is_answered(route)] == []
    assert not is_answered("GET /v1/nothing") and not is_answered("DELETE /health")


def test_the_version_is_the_changelogs_newest(capsys):
    assert run_command("--version") == 0
    assert capsys.readouterr().out == f"jaxaudio {jaxaudio.__version__}\n"
    assert re.search("^## (.*)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.M)[1] == jaxaudio.__version__
