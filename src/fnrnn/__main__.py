"""`python -m fnrnn`."""

from fnrnn._cli import main

raise SystemExit(main())
