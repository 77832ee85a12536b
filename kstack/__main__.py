"""``python -m kstack``, for where the command is not on the PATH."""

from kstack.cli import main

if __name__ == "__main__":
    main()
