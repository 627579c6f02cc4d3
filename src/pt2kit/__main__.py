"""`python -m pt2kit` is `pt2`."""

from pt2kit._cli import main

main()
