"""``python -m embtime``."""

from embtime.cli import main

if __name__ == "__main__":
    main(prog_name="embtime")
