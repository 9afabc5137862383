"""The `tc` command for a checkout: `.venv/bin/python cli.py --help`."""

from teachercache.__main__ import main

if __name__ == "__main__":
    main()
