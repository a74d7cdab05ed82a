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


def run(as_json: bool, github: bool, **given: Any) -> int:
    junit = given.get("junit")
    try:
        options = with_settings(given)
        junit = options.pop("junit", None)
        result = check(**options, progress=True)
    except Exception as error:
        # Left to Python, a crash would exit 1, which says that the labels failed.
        if not isinstance(error, BoxauditError | OSError):
            traceback.print_exc()
        result = Check("error", (str(error),))
    told = sys.stderr if as_json or result.batch is None else sys.stdout
    print(*outputs.as_lines(result), sep="\n", file=told)
    if as_json:
        print(json.dumps(outputs.as_json(result), indent=1))
    if junit:
        Path(junit).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(Path(junit), outputs.as_junit(result))
    if github:
        print(*outputs.as_annotations(result), sep="\n", file=told)
        if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
            with Path(summary).open("a", encoding="utf-8") as file:
                file.write(outputs.as_markdown(result))
    return EXIT_CODES[result.status]
