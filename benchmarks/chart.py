"""`python -m benchmarks.chart` draws docs/speed.svg from the median of the last three runs of each workload."""

from __future__ import annotations

import json
import statistics

import matplotlib
from matplotlib.figure import Figure

from .environments import ROOT
from .harness import DATA, Result
from .tfrecord.workloads import MAIN

entries = list(map(json.loads, (DATA / "results.jsonl").read_text().splitlines()))
runs = [[entry for entry in entries if entry["title"] == name][-3:] for name in MAIN]
ratios = [statistics.median(Result(**e["batches"]).rate / Result(**e["tf.data"]).rate for e in own) for own in runs]

matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed", "font.family": "sans-serif"})
figure = Figure((7, 2.3), layout="constrained")
axes = figure.subplots()
bars = axes.barh(list(MAIN), ratios, 0.65, color="#d9531e", label="torchrec_io, shuffled")
axes.barh(list(MAIN), 1, 0.65, color="#8a929c", label="tf.data's best setup, unshuffled")
axes.bar_label(bars, [f"{int(10 * ratio + 0.05) / 10}x" for ratio in ratios], padding=4)
axes.set(xticks=[], xlim=(0, 1.1 * max(ratios)), title="Records a second into padded batches, with CRCs checked")
axes.invert_yaxis()
axes.tick_params(length=0)
axes.spines[:].set_visible(False)
figure.legend(loc="outside lower center", ncols=2, frameon=False)
figure.savefig(ROOT / "docs" / "speed.svg", metadata={"Date": None, "Creator": None})
