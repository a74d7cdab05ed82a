"""`boxaudit check`: whatever happens, it reports in every form asked for, and only a pass exits 0."""

import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from boxaudit.checking import outputs
from boxaudit.checking.gate import check
from boxaudit.checking.settings import with_settings
from boxaudit.checking.verdict import EXIT_CODES, Check
from boxaudit_core.errors import BoxauditError
from boxaudit_core.runtime.storage import write_atomically


def run(as_json: bool, github: bool, **command_line: Any) -> int:
    """Run the check, and return the exit code.

    `command_line` holds `junit` and the arguments of `check`. None stands for an option that was not given.
    """
    # Taken now, so that a fault in pyproject.toml is reported in the JUnit file too.
    junit = command_line.get("junit")
    try:
        options = with_settings(command_line)
        junit = options.pop("junit", None)
        result = check(**options, progress=True)
    except Exception as error:
        # An uncaught exception would exit 1, which means that the labels failed.
        if not isinstance(error, BoxauditError | OSError):
            traceback.print_exc()
        result = Check("error", reasons=(str(error),))
    _write_outputs(result, as_json=as_json, github=github, junit=junit)
    return EXIT_CODES[result.status]


def _write_outputs(result: Check, *, as_json: bool, github: bool, junit: str | Path | None) -> None:
    could_not_run = result.batch is None
    stream = sys.stderr if as_json or could_not_run else sys.stdout
    print(*outputs.as_lines(result), sep="\n", file=stream)
    if as_json:
        print(json.dumps(outputs.as_json(result), indent=1))
    if junit:
        Path(junit).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(Path(junit), outputs.as_junit(result))
    if github:
        print(*outputs.as_annotations(result), sep="\n", file=stream)
        step_summary = os.environ.get("GITHUB_STEP_SUMMARY")
        if step_summary:
            with Path(step_summary).open("a", encoding="utf-8") as file:
                file.write(outputs.as_markdown(result))
