import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"

# The scripts import their neighbours, which Python finds by itself when it runs one of them.
sys.path.insert(0, str(EXAMPLES))
