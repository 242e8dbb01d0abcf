"""`python -m capsjax`."""

from capsjax.cli import main

main()
