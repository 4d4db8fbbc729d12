"""Removal of credentials from the command line, which every local user can read."""

import re
import shlex
import sys

from peakbox.extras import translate_import_errors
from peakbox.video.urls import redact_url


def redact_process_title() -> None:
    """Replace each URL in the arguments that `ps` shows with its redacted form."""
    arguments = [
        re.sub(r"\w+://.*", lambda match: redact_url(match[0]), argument)
        for argument in sys.orig_argv
    ]
    if arguments == sys.orig_argv:
        return
    with translate_import_errors("A camera or --events", "video"):
        from setproctitle import getthreadtitle, setproctitle, setthreadtitle

    process_name = getthreadtitle()  # `setproctitle` replaces it, and `killall` matches it
    setproctitle(shlex.join(arguments))
    setthreadtitle(process_name)
