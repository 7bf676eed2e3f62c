"""Charts, as the bytes of PNG files. Matplotlib loads on first use."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from deploy_rcnn.errors import require


class _Chart:
    def __init__(self, x_label: str, y_label: str) -> None:
        self.figure = require("matplotlib.figure", "Plotting", "pip install matplotlib").Figure((8, 5), layout="tight")
        self.axes = self.figure.add_subplot(xlabel=x_label, ylabel=y_label)
        self.axes.grid(alpha=0.3, which="both")

    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.figure.savefig(buffer, dpi=120)
        return buffer.getvalue()


def speed_and_accuracy(trials: Sequence[Any], allowed: float) -> bytes:
    chart = _Chart("milliseconds an image", "change of AP, in points")
    axes = chart.axes
    for precision in dict.fromkeys(trial.precision for trial in trials):
        own = [trial for trial in trials if trial.precision == precision]
        axes.scatter([x.milliseconds for x in own], [-x.ap_drop for x in own], label=precision)
    for trial in trials:
        point = (trial.milliseconds, -trial.ap_drop)
        if trial.chosen:
            axes.scatter(*point, s=250, facecolors="none", edgecolors="black", label=f"chosen: {trial}")
        text = "{}x{}, {}".format(*trial.input_size, trial.proposals)
        axes.annotate(text, point, xytext=(5, 5), textcoords="offset points", size=7)
    axes.axhline(-allowed, color="firebrick", linestyle="--", label="allowed")
    axes.set_xlim(left=0)
    axes.legend()
    return chart.png()


def lines(x_label: str, y_label: str, points: Mapping[str, Sequence[tuple[float, float]]]) -> bytes:
    chart = _Chart(x_label, y_label)
    for name, own in points.items():
        chart.axes.plot([x for x, _ in own], [y for _, y in own], marker="." if len(own) < 20 else "", label=name)
    chart.axes.set(xlim=(0, None), ylim=(0, None))
    chart.axes.legend()
    return chart.png()
