"""The entry point of `python -m molpath_platform`."""

from molpath_platform.cli.app import main

if __name__ == "__main__":
    main()
