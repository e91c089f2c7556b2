"""The command line, run in this process."""

import json

from studio.cli.main import main


def whetstone(capsys, *arguments):
    """The exit code, and all that was printed."""
    capsys.readouterr()
    code = main([str(argument) for argument in arguments])
    return code, "".join(capsys.readouterr())


def as_json(capsys, *arguments):
    capsys.readouterr()
    code = main([*map(str, arguments), "--json"])
    out, err = capsys.readouterr()
    assert code == 0, out + err
    return json.loads(out)
