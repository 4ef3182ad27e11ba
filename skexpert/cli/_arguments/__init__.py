"""Each command's arguments. Nothing here imports anything heavy, so that ``--help`` is fast."""
