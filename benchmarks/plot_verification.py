"""Plot the figures of `verification.py`. Needs the `plot` extra.

python benchmarks/plot_verification.py results.json verification.png
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

COLOURS = {
    "specframe": "tab:blue",
    "FlashInfer sampler": "tab:orange",
    "FlashInfer chain": "tab:red",
    "PyTorch": "tab:gray",
}
LINES = {"gaussian": "-", "peaked": ":"}


def plot(source: Path, destination: Path) -> None:
    results = json.loads(source.read_text())
    rows = [row for row in results["rows"] if row["pipeline"] in COLOURS]
    settings = list(dict.fromkeys(row["setting"] for row in rows if row["pipeline"] != "specframe"))
    figure, panels = pyplot.subplots(1, len(settings), figsize=(13, 4), sharey=True, layout="tight")
    for panel, setting in zip(panels, settings, strict=True):
        for row in (row for row in rows if row["setting"] == setting):
            label = row["pipeline"] if row["logits"] == "gaussian" else None
            style = {"color": COLOURS[row["pipeline"]], "linestyle": LINES[row["logits"]]}
            panel.loglog(results["batches"], row["microseconds"], marker=".", label=label, **style)
        panel.set(title=setting, xlabel="batch")
        panel.set_xticks(results["batches"], results["batches"])
        panel.tick_params(axis="x", which="minor", bottom=False)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("microseconds")
    panels[1].legend()
    figure.suptitle(f"Verification on an {results['device']} (solid: Gaussian; dotted: peaked)")
    figure.savefig(destination, dpi=90)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    plot(Path(sys.argv[1]), Path(sys.argv[2]))
