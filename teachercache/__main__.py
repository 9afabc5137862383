"""Starts `tc`. It imports nothing until Ctrl-C is taken care of, since that may come in the first moment."""

import sys

INTERRUPTED = 130


def main() -> None:
    try:
        from teachercache.runtime.signals import stop_politely
        from teachercache.runtime.terminal import fill_closed_streams

        fill_closed_streams()
        with stop_politely():
            from teachercache.app import run

            run()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


if __name__ == "__main__":
    main()
