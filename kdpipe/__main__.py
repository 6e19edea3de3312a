"""The command's entry point. It takes over signals before anything slow is imported."""

import gc
import io
import signal
import sys

from kdpipe.errors import Interrupted


def main() -> None:
    received = []
    gc.set_threshold(200_000)  # importing, and listing images, make many objects and no garbage

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        raise Interrupted

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        from kdpipe.cli import main as command

        code = command(sys.argv[1:])
    except BaseException:
        if not received:  # an interrupted import may surface as any exception
            raise
        print('{"status": "interrupted", "stages": []}' if "--json" in sys.argv else "Interrupted.")
        code = 130
    gc.freeze()  # or Python would search them all once more, as it ends
    sys.exit(128 + received[0] if received and code == 130 else code)


if __name__ == "__main__":
    main()
