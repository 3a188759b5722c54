"""`python -m hmmfix` is the command line."""

from hmmfix.cli import main

if __name__ == "__main__":
    main()
