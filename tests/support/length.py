"""ENDURANCE=1 runs the scenarios that take minutes at their full length."""

import os

IS_FULL = os.environ.get("ENDURANCE") == "1"

CYCLES, STEPS = (200, 20_000) if IS_FULL else (16, 2400)
RESTARTS = 10 if IS_FULL else 2
IDLE_SECONDS = 60 if IS_FULL else 3
