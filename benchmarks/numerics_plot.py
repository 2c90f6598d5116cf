"""Draw the SNR of each layer from the JSON of `jaxaudio verify --report FILE.html --json`.

python benchmarks/numerics_plot.py benchmarks/results/numerics-starter-cpu.json docs/images/numerics-starter.png
"""

import sys

from jaxaudio.files import read_json
from jaxaudio.study.numerics.plots import layer_figure


def main(source: str, image: str) -> None:
    studies = read_json(source)["precision"]
    lines = {study["weights"]: study["layers"] for study in studies}
    figure = layer_figure(lines, {})
    weights = "random weights" if studies[0]["synthetic"] else "trained weights"
    figure.suptitle(f"{studies[0]['model']} ({weights}) on {studies[0]['device']}", fontsize=10)
    figure.savefig(image, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
