"""Opens a secret URL in the user's browser, without showing the URL to the machine's other users."""

import contextlib
import html
import os
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def opened(url: str | None) -> Iterator[None]:
    """Opens `url` in a browser, unless `url` is None or this machine has no display.

    Every user can read a browser's command line. The browser is therefore given a private file that redirects
    to `url`. The file is deleted when the `with` block ends.
    """
    has_screen = sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys()
    if not url or not has_screen:
        yield
        return

    with tempfile.NamedTemporaryFile("w", prefix="clusterctl-", suffix=".html") as file:
        print(f'<meta http-equiv="refresh" content="0; url={html.escape(url)}">', file=file, flush=True)
        # Some browsers return only when they are closed.
        threading.Thread(target=webbrowser.open, args=[Path(file.name).as_uri()], daemon=True).start()
        yield
