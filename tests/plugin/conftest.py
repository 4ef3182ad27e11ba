"""``test_window.py`` runs ``window/`` in a process of its own; so can ``xvfb-run pytest``."""

collect_ignore = ["window"]
